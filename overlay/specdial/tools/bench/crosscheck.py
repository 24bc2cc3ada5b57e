"""Times one point with SGLang's own load generator, beside our figure for it."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from specdial.tools.bench.plan import TAKING_PART
from specdial.tools.bench.records import CrossCheck
from specdial.tools.bench.rounds import Rounds
from specdial.tools.bench.targets import Target
from specdial.tools.server import CPU_ENVIRONMENT

# The newest name first. A release keeps the one before for a while, as a deprecated alias.
GENERATORS = ("sglang.benchmark.server_traffic", "sglang.benchmark.serving", "sglang.bench_serving")


def _generator() -> str | None:
    package = importlib.util.find_spec("sglang")
    if package is None or not package.submodule_search_locations:
        return None
    site = Path(package.submodule_search_locations[0]).parent
    found = (name for name in GENERATORS if (site / f"{name.replace('.', '/')}.py").exists())
    return next(found, None)


def _their_tpot(module: str, rounds: Rounds, target: Target, texts: list[str]) -> float | None:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.json")
        output = Path(folder, "output.jsonl")
        turns = [[{"from": "human", "value": t}, {"from": "gpt", "value": t}] for t in texts]
        prompts.write_text(json.dumps([{"conversations": pair} for pair in turns]))
        options = {
            "backend": "sglang",
            "base-url": target.client.url,
            "model": rounds.tokenizer,
            "dataset-name": "sharegpt",
            "dataset-path": prompts,
            "num-prompts": len(texts),
            "sharegpt-output-len": rounds.plan.tokens,
            "warmup-requests": 0,
            "output-file": output,
        }
        words = [f"--{name}={value}" for name, value in options.items()]
        variables = {**os.environ, "OPENAI_API_KEY": target.client.key or ""}
        if target.info.get("device") == "cpu":
            variables.update(CPU_ENVIRONMENT)
        if not importlib.util.find_spec("datasets"):  # it imports that, for other data only
            Path(folder, "datasets.py").write_text("load_dataset = None\n")
            paths = [folder, os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        command = [sys.executable, "-m", module, *words, "--apply-chat-template"]
        subprocess.run(command, env=variables, capture_output=True)
        figures = json.loads(output.read_text()) if output.exists() else {}
    return float(figures["median_tpot_ms"]) if figures.get("completed") == len(texts) else None


def run(rounds: Rounds, targets: list[Target]) -> CrossCheck | None:
    """Ours runs before and after theirs, to the answers' end as theirs does."""
    target = next(t for name in TAKING_PART["cross-check"] for t in targets if t.name == name)
    load = statistics.median_low(rounds.plan.loads)
    module = _generator()
    rounds.progress.announce(f"Checking {target.name} with SGLang's load generator")
    ours = rounds.whole_answers(target, load)
    texts = [rounds.texts[index % len(rounds.texts)] for index in range(load)]
    theirs = _their_tpot(module, rounds, target, texts) if module else None
    if not (module and theirs):
        rounds.result.notes.append("There is no cross-check: SGLang's load generator did not run.")
        return None
    ours += rounds.whole_answers(target, load)
    return {
        "variant": target.name,
        "load": load,
        "generator": module,
        "our_tpot_ms": round(statistics.median(ours), 2),
        "their_tpot_ms": round(theirs, 2),
    }
