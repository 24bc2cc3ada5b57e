"""Random LoRA adapters in PEFT's format, for any model whose weights are in safetensors files."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import safe_open

from specdial.tools.gpucheck import tiny

PROJECTIONS = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))
SCALING = 2


def write(
    folder: Path,
    target: Path,
    seed: int,
    modules: Sequence[str] = PROJECTIONS,
    rank: int = 8,
    gain: float = 0.2,
) -> Path:
    """Each of the `modules` gets an update whose output is about `gain` times its input."""
    weights = tiny.Weights(seed)
    layers = json.loads((target / "config.json").read_text())["num_hidden_layers"]
    of_mtp = f".layers.{layers}."  # Adapters are for the target alone.
    for file in sorted(target.glob("*.safetensors")):
        with safe_open(file, "pt") as stored:
            names = [name.removesuffix(".weight") for name in sorted(stored.keys())]
            for name in names:
                if name.rpartition(".")[2] not in modules or of_mtp in name:
                    continue
                outputs, inputs = stored.get_slice(f"{name}.weight").get_shape()
                if name.endswith("embed_tokens"):  # It has a row for each input.
                    outputs, inputs = inputs, outputs
                weights.random(f"base_model.model.{name}.lora_A", rank, inputs, 1)
                weights.random(f"base_model.model.{name}.lora_B", outputs, rank, gain / SCALING)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": SCALING * rank}
    config["target_modules"] = modules
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tiny.save_weights(folder / "adapter_model.safetensors", weights)
    return folder
