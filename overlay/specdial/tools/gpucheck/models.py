"""The random models that the check serves when it is given none. Nothing is downloaded."""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from specdial.errors import SpecdialError
from specdial.tools.gpucheck import tiny, tiny_block

CONTEXT, EXPERTS = 768, 4


class Size(NamedTuple):
    shape: tiny.Shape
    layers: int
    vocabulary: int

    def config(self) -> dict[str, Any]:
        return {
            **self.shape.config(),
            "num_hidden_layers": self.layers,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": CONTEXT,
        }

    @property
    def target_bytes(self) -> int:
        shape = self.shape
        layer = 2 * (shape.heads * shape.head_dim + shape.kv_width) + 3 * shape.mlp_width
        return 2 * shape.width * (self.layers * layer + 2 * self.vocabulary)


# The tiny one has eight heads, so that eight ranks can share it.
SIZES = {
    "tiny": Size(tiny.Shape(256, 256, 8, 2, 64, 448), layers=8, vocabulary=512),
    "llama-8b": Size(tiny.Shape(4096, 14336, 32, 8, 128, 32000), layers=32, vocabulary=128256),
}


def _write_target(folder: Path, size: Size, config: dict[str, Any]) -> Path:
    """A file and a thread for each layer, since 8 billion numbers take one core a minute."""
    folder.mkdir(parents=True)
    needed, free = size.target_bytes * 1.1, shutil.disk_usage(folder).free
    if needed > free:
        raise SpecdialError(
            f"The model needs {needed / 2**30:.1f} GiB, and {folder.parent} has "
            f"{free / 2**30:.1f}. Set TMPDIR to a folder with room, or pass --shape tiny."
        )
    # However many layers there are, the context counts for as much as in the tiny model.
    gain = 0.1 * math.sqrt(tiny.LAYERS / size.layers)

    def write_ends() -> None:
        ends = tiny.target_weights(size.vocabulary, 0, size.shape)
        tiny.save(folder, {**size.config(), **config}, ends)

    def write_layer(index: int) -> None:
        weights = tiny.Weights(100 + index, size.shape)
        weights.layer(f"model.layers.{index}", size.shape.width, gain)
        tiny.save_weights(folder / f"layer-{index}.safetensors", weights)

    with ThreadPoolExecutor(min(12, os.cpu_count() or 1)) as pool:
        jobs = [pool.submit(write_ends), *(pool.submit(write_layer, n) for n in range(size.layers))]
        for job in jobs:
            job.result()
    tiny.write_tokenizer(folder, size.vocabulary)
    return folder


def write_llama(folder: Path, size: Size) -> Path:
    return _write_target(folder, size, {"architectures": ["LlamaForCausalLM"]})


def write_eagle3(folder: Path, size: Size) -> Path:
    same = {"vocab_size": size.vocabulary, "max_position_embeddings": CONTEXT}
    return tiny.write_draft(folder, size.shape, **same)


def write_mtp(folder: Path, size: Size) -> Path:
    """GLM-4.5's architecture: dense layers, and then a draft layer with experts."""
    config = {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "first_k_dense_replace": size.layers,
        "num_nextn_predict_layers": 1,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": size.shape.mlp_width,
        "partial_rotary_factor": 0.5,
    }
    _write_target(folder, size, config)
    weights, name, width = (
        tiny.Weights(1, size.shape),
        f"model.layers.{size.layers}",
        size.shape.width,
    )
    weights.attention(f"{name}.self_attn", width, 0.05)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(EXPERTS))):
        weights.mlp(f"{name}.mlp.{expert}", 0.05)
    weights.random(f"{name}.mlp.gate", EXPERTS, width, 1)
    weights[f"{name}.mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    norms = ("input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm")
    weights.norms(*(f"{name}.{norm}" for norm in norms))
    # It passes the last token on to the target's head, so it is often right.
    weights.random(f"{name}.eh_proj", width, 2 * width, 0.05)[:, :width] = torch.eye(width)
    tiny.save_weights(folder / "mtp.safetensors", weights)
    return folder


def write(folder: Path, size: Size, algorithm: str) -> tuple[Path, Path | None]:
    """A target, and its draft if this algorithm has one of its own."""
    if algorithm in ("EAGLE", "NEXTN"):
        return write_mtp(folder / "target", size), None
    if algorithm in tiny_block.WRITERS:  # they can guess only for a vocabulary as small as this
        small = tiny.write_target(folder / "target", max_position_embeddings=CONTEXT)
        write_draft = tiny_block.WRITERS[algorithm]
        return small, write_draft(folder / "draft", small, max_position_embeddings=CONTEXT)
    with ThreadPoolExecutor(1) as pool:
        target = pool.submit(write_llama, folder / "target", size)
        draft = None
        if algorithm == "EAGLE3":
            draft = write_eagle3(folder / "draft", size)
        elif algorithm == "STANDALONE":
            draft = write_llama(folder / "draft", size._replace(layers=2))
        return target.result(), draft
