"""A DSpark draft as the speculators library wrote them before it had `sample_from_anchor`."""

import json

import torch
from safetensors.torch import load_file, save_file

from specdial.tools.gpucheck import tiny_block

RANK = 4


def write(folder, target, guesses=tiny_block.DEPTH, **keys):
    """As in DFlash, only the masked slots guess. Its Markov head adds nothing."""
    tiny_block.write_dflash(folder, target)
    layer = json.loads((folder / "config.json").read_text())
    weights, width = load_file(folder / "model.safetensors"), layer["hidden_size"]
    for name in ("markov_w1", "markov_w2"):
        weights[f"markov_head.{name}.weight"] = torch.zeros(layer["vocab_size"], RANK)
    weights["confidence_head.proj.weight"] = torch.zeros(1, width + RANK)
    weights["confidence_head.proj.bias"] = torch.ones(1)
    save_file(weights, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    taps = layer.pop("dflash_config")["target_layer_ids"]
    proposals = [{"speculative_tokens": guesses}] if guesses else []
    config = {
        "architectures": ["DSparkDraftModel"],
        "speculators_config": {"algorithm": "dspark", "proposal_methods": proposals},
        "block_size": layer.pop("block_size"),
        "transformer_layer_config": layer,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
        "mask_token_id": tiny_block.MASK,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
    }
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder
