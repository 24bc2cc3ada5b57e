"""Tiny DFlash and DSpark drafts for a tiny target, right often but not always, without training.

The target's next token depends mostly on its last. Head h of the draft looks a fixed distance back,
and turns the token there into the one that should follow it by that much. So each masked position
hears from the block's first token, and more faintly from the context.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from specdial.tools.gpucheck import tiny

DEPTH = 4  # drafts in a block, and heads
MASK = 0
SHARPNESS = 20  # of attention, which must tell a position from its neighbour
RIDGE = 4.0


def write_dflash(folder: Path, target: Path, **changes: Any) -> Path:
    """`changes` go into the config."""
    config, weights = _backbone(target, first_distance=1)
    config |= {"architectures": ["DFlashDraftModel"], "block_size": DEPTH + 1}
    return tiny.save(folder, {**config, **changes}, weights)


def write_dflash2(folder: Path, target: Path) -> Path:
    """With a selector, which samples a path through a few candidates for each position."""
    config, weights = _backbone(target, first_distance=1)
    for name in ("predecessor_codebook", "successor_codebook"):
        weights[f"candidate_selector.{name}"] = weights.random(name, config["vocab_size"], 8, 1)
        del weights[f"{name}.weight"]
    weights.random("candidate_selector.hidden_projection", 8, weights.shape.width, 1)
    config["dflash_config"] |= {"selector_rank": 8, "selector_top_k": 4}
    config |= {"architectures": ["DFlash2DraftModel"], "block_size": DEPTH + 1}
    return tiny.save(folder, config, weights)


def write_dspark(folder: Path, target: Path, **changes: Any) -> Path:
    """Its first token guesses too, and a Markov head adds the target's own last-token rule."""
    config, weights = _backbone(target, first_distance=0)
    embeddings, head = _vocabulary(target)
    weights["markov_head.markov_w1.weight"] = embeddings
    weights["markov_head.markov_w2.weight"] = 0.3 * head / head.norm(dim=1).mean()
    weights.random("confidence_head.proj", 1, 2 * weights.shape.width, 1)
    weights["confidence_head.proj.bias"] = torch.ones(1)
    config |= {"architectures": ["DSparkDraftModel"], "block_size": DEPTH, "mask_token_id": MASK}
    config |= {"markov_rank": weights.shape.width, "markov_head_type": "vanilla"}
    return tiny.save(folder, {**config, "enable_confidence_head": True, **changes}, weights)


WRITERS = {"DFLASH": write_dflash, "DSPARK": write_dspark}


def _vocabulary(target: Path) -> tuple[Tensor, Tensor]:
    """The target's embeddings as a norm leaves them, and its head."""
    weights = load_file(target / "model.safetensors")
    embeddings, head = (
        next(weight.float() for name, weight in weights.items() if name.endswith(endings))
        for endings in (("embed_tokens.weight", "embeddings.weight"), ("lm_head.weight",))
    )
    return torch.nn.functional.rms_norm(embeddings, embeddings.shape[1:]), head


def _backbone(target: Path, first_distance: int) -> tuple[dict[str, Any], tiny.Weights]:
    given = json.loads((target / "config.json").read_text())
    layers = given.get("text_config", given).get("num_hidden_layers", 3)
    taps = sorted({0, max(layers // 2 - 1, 0)})
    embeddings, head = _vocabulary(target)
    width = embeddings.shape[1]
    shape = tiny.Shape(width, 2 * width, DEPTH, 1, width)
    weights = tiny.Weights(2, shape)
    weights.layer("layers.0", width, 0.05)
    weights["fc.weight"] = torch.eye(width).repeat(1, len(taps))
    weights["hidden_norm.weight"] = torch.full((width,), 0.2)
    weights["layers.0.input_layernorm.weight"] = torch.ones(width)
    # Logits that spread about as the target's do, so that a sampled draft is accepted too.
    weights["norm.weight"] = torch.full((width,), 0.5 / float(head.norm(dim=1).mean()))
    _look_back(weights, first_distance)
    weights["layers.0.self_attn.o_proj.weight"] = _successors(embeddings, head)
    config = {
        **shape.config(),
        "model_type": "qwen3",
        "vocab_size": len(embeddings),
        "num_hidden_layers": 1,
        "attention_bias": True,
        "num_target_layers": layers,
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": MASK},
    }
    return config, weights


def _look_back(weights: tiny.Weights, first_distance: int) -> None:
    """Queries and keys are nearly constant, so the rotary embedding alone picks the position."""
    width, name = weights.shape.width, "layers.0.self_attn"
    speeds = 10000.0 ** -(torch.arange(0, width, 2) / width)
    angles = (torch.arange(DEPTH)[:, None] + first_distance) * speeds
    weights[f"{name}.q_proj.weight"] *= 0.002
    weights[f"{name}.k_proj.weight"] *= 0.002
    weights[f"{name}.q_proj.bias"] = torch.cat([angles.cos(), -angles.sin()], dim=1).flatten()
    weights[f"{name}.k_proj.bias"] = (torch.arange(width) < width // 2).float()
    weights[f"{name}.v_proj.weight"] = torch.eye(width)
    weights[f"{name}.v_proj.bias"] = torch.zeros(width)
    weights[f"{name}.o_proj.bias"] = torch.zeros(width)
    weights[f"{name}.q_norm.weight"] = torch.full((width,), float(SHARPNESS))
    weights[f"{name}.k_norm.weight"] = torch.ones(width)


def _successors(embeddings: Tensor, head: Tensor) -> Tensor:
    """For head h, a map from a token to the head's row for its (h + 1)th successor."""
    following, width = (embeddings @ head.T).argmax(1), embeddings.shape[1]
    rows = 30 * torch.nn.functional.rms_norm(head, (width,))  # louder than the mask's own embedding
    inputs = embeddings.clone()
    inputs[MASK] *= 10  # a masked position must say nothing
    inverse = torch.linalg.solve(inputs.T @ inputs + RIDGE * torch.eye(width), inputs.T)
    tokens, maps = torch.arange(len(embeddings)), []
    for _ in range(DEPTH):
        tokens = following[tokens]
        maps.append((inverse @ rows[tokens].index_fill(0, torch.tensor(MASK), 0)).T)
    return torch.cat(maps, dim=1)
