"""`get_status` and `set_policy` on a real `sglang.Engine`, and the example that uses them."""

import json
import os
import re
import subprocess
import sys

import pytest

from specdial.tools.server import CPU_ENVIRONMENT
from support import REPO
from support.updates import trained

pytestmark = pytest.mark.full

# Nothing is generated first: 0.5.9 would then have started to listen to its scheduler.
SCRIPT = """
import json, sys
import sglang, specdial

def refusal(call, *args):
    try:
        call(*args)
    except ValueError as error:
        return str(error)

async def in_the_loop(engine):
    return refusal(specdial.get_status, engine), await specdial.async_set_policy(engine, "auto")

if __name__ == "__main__":
    engine = sglang.Engine(**json.loads(sys.argv[1]))
    seen = {
        "first": specdial.get_status(engine),
        "scheduled": specdial.set_policy(engine, {2: 3, 8: 0}),
        "refused": refusal(specdial.set_policy, engine, "4:9"),
        "kept": specdial.get_status(engine),
        "on": specdial.set_policy(engine, "on"),
        "resuming": specdial.set_policy(engine, 6, resume=3),
        "in the loop": engine.loop.run_until_complete(in_the_loop(engine)),
    }
    print("seen:", json.dumps(seen), flush=True)
    engine.shutdown()
"""


def output_of(script, *arguments, folder):
    variables = {**os.environ, **CPU_ENVIRONMENT, "TMPDIR": str(folder)}
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "resource_tracker" not in done.stderr, done.stderr
    return done.stdout


def test_a_new_engine_is_read_and_changed(tiny, tmp_path):
    (tmp_path / "control.py").write_text(SCRIPT)
    keywords = {"model_path": str(tiny.target), "device": "cpu", "dtype": "float32"}
    keywords["speculative_config"] = {"model": str(tiny.draft), "num_speculative_tokens": 3}
    keywords |= {"speculative_disable_batch_threshold": 2, "sleep_on_idle": True}
    output = output_of(tmp_path / "control.py", json.dumps(keywords), folder=tmp_path)
    seen = json.loads(output.partition("seen:")[2].splitlines()[0])
    assert seen["first"]["threshold"] == seen["first"]["ranks"][0]["threshold"] == 2
    assert seen["scheduled"]["schedule"] == seen["kept"]["schedule"] == "2:3,8:0"
    assert "depth 9 is above --speculative-num-steps" in seen["refused"]
    assert seen["on"]["threshold"] == seen["first"]["on_threshold"] >= 48
    assert (seen["resuming"]["threshold"], seen["resuming"]["resume_threshold"]) == (6, 3)
    blocked, awaited = seen["in the loop"]
    assert "Await specdial.async_get_status" in blocked
    assert awaited["threshold"] == "auto"


def test_the_rollout_example_is_off_and_then_on_before_and_after_a_release(tiny, tmp_path):
    models = ["--target", tiny.target, "--draft", tiny.draft]
    models += ["--checkpoint", trained(tiny, tmp_path / "trained").target]
    output = output_of(REPO / "examples/rollout.py", *models, folder=tmp_path)
    before, after = output.split("The weights were updated.")
    for part in (before, after):
        off, on, length = re.search(r"(\d+) steps off, (\d+) steps on, .* (\S+)\n", part).groups()
        assert (int(off) > 0, int(on) > 0, float(length) > 1) == (True, True, True)
