"""The real model that the demo, the benchmarks and the tests serve on a CPU."""

import functools
import json
import shutil
from pathlib import Path
from typing import Any

from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).resolve().parents[2] / "models" / "smollm2-135m-eagle3"  # in a clone

FILES = ("generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")

CHAIN = [
    *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(DRAFT)),
    *("--speculative-num-steps", "3", "--speculative-eagle-topk", "1"),
    *("--speculative-num-draft-tokens", "4"),
]

# As in the published DFlash drafts, whose taps are spread evenly over the target.
DFLASH_LAYERS, DFLASH_TAPS, DFLASH_BLOCK = 5, (1, 7, 14, 20, 27), 16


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


def write_random_dflash(folder: Path) -> Path:
    """A DFlash draft with the target's layer shape and random weights. It costs what a trained one
    would, and guesses wrong, so it serves only to measure being off."""
    import torch

    from specdial.tools.gpucheck import tiny

    target = json.loads((fetch() / "config.json").read_text())
    width, heads = target["hidden_size"], target["num_attention_heads"]
    shape = tiny.Shape(
        width, target["intermediate_size"], heads, target["num_key_value_heads"], width // heads
    )
    weights = tiny.Weights(0, shape)
    weights.random("fc", width, len(DFLASH_TAPS) * width, 1)
    weights.norms("hidden_norm", "norm")
    for index in range(DFLASH_LAYERS):
        weights.layer(f"layers.{index}", width, 0.1)
        for name in ("q_norm", "k_norm"):
            weights[f"layers.{index}.self_attn.{name}.weight"] = torch.ones(shape.head_dim)
    config = {
        **shape.config(),
        **{name: target[name] for name in ("vocab_size", "max_position_embeddings", "rope_theta")},
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": DFLASH_LAYERS,
        "num_target_layers": target["num_hidden_layers"],
        "block_size": DFLASH_BLOCK,
        "dflash_config": {"target_layer_ids": DFLASH_TAPS, "mask_token_id": 0},
    }
    return tiny.save(folder, config, weights)
