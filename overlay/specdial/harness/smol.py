"""The real model that the demo, the benchmarks and the tests serve on a CPU."""

import shutil
from pathlib import Path
from typing import Any

from specdial.harness.server import CPU_ENVIRONMENT, CPU_FLAGS, Server

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).resolve().parents[3] / "models" / "smollm2-135m-eagle3"  # in a clone

CHAIN = [
    *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(DRAFT)),
    *("--speculative-num-steps", "3", "--speculative-eagle-topk", "1"),
    *("--speculative-num-draft-tokens", "4"),
]


def tokenizer() -> Any:
    """Fetches the weights too, so that servers which start together do not race for them."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    return AutoTokenizer.from_pretrained(TARGET)


def serve(*flags: object, overlap: bool = True) -> Server:
    """In float32, since bfloat16 changes greedy tokens with the batch size."""
    base = [*CPU_FLAGS, "--model-path", TARGET, "--dtype", "float32"]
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
