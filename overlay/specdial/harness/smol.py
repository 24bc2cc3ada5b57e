"""The real model that the demo, the benchmarks and the tests serve on a CPU."""

import functools
import shutil
from pathlib import Path
from typing import Any

from specdial.harness.server import CPU_ENVIRONMENT, CPU_FLAGS, Server

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).resolve().parents[3] / "models" / "smollm2-135m-eagle3"  # in a clone

FILES = ("generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")

CHAIN = [
    *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(DRAFT)),
    *("--speculative-num-steps", "3", "--speculative-eagle-topk", "1"),
    *("--speculative-num-draft-tokens", "4"),
]


@functools.cache
def fetch(name: str = TARGET) -> Path:
    """Fetches a SmolLM2, so that its servers neither race for the files nor wait for the Hub.

    File by file and at one commit, since a mirror of the Hub may not list a model's files.
    """
    from huggingface_hub import hf_hub_download

    snapshot = Path(hf_hub_download(name, "config.json")).parent
    for file in FILES:
        hf_hub_download(name, file, revision=snapshot.name)
    return snapshot


def tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(fetch())


def serve(*flags: object, overlap: bool = True) -> Server:
    """In float32, since bfloat16 changes greedy tokens with the batch size."""
    base = [*CPU_FLAGS, "--model-path", fetch(), "--dtype", "float32"]
    if not overlap:
        return Server([*base, *flags, "--disable-overlap-schedule"], CPU_ENVIRONMENT)
    return Server([*base, *flags], {**CPU_ENVIRONMENT, "SGLANG_ENABLE_SPEC_V2": "True"})


def write_useless_draft(folder: Path) -> Path:
    """The shipped draft with its head's rows shifted: it costs the same, and guesses wrong."""
    from safetensors.torch import load_file, save_file

    weights = load_file(DRAFT / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].roll(1000, 0)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copy(DRAFT / "config.json", folder)
    return folder
