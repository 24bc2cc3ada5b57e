"""Lets SGLang's own LoRA backends run on a CPU, with their kernels interpreted."""

from types import ModuleType
from typing import Any

import torch

from specdial.cpu import platform
from specdial.wrapping import on_import, replace

PINNING = ("chunked_backend", "torch_backend", "triton_backend", "triton_v2_backend")


def supply() -> None:
    """Before anything else starts the interpreter, since these kernels must be made for a GPU."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config
    from sglang.srt.lora.backend import chunked_backend  # noqa: F401

    from specdial.cpu import interpreter

    interpreter.install()
    replace(lora_tuning_config, get_device_name=lambda: "cpu")
    unpinning = ModuleType("torch")
    makers = ("arange", "empty", "tensor", "zeros")
    vars(unpinning).update({name: platform.unpinned(getattr(torch, name)) for name in makers})
    vars(unpinning).update(__getattr__=lambda name: getattr(torch, name))

    def unpin(module: Any) -> None:
        replace(module, torch=unpinning)

    for name in ("layers", *(f"backend.{each}" for each in PINNING)):
        on_import(f"sglang.srt.lora.{name}")(unpin)
