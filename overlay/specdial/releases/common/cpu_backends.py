"""Lets SGLang's own GPU attention backends run on a CPU, which poses as an H100 for them."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

from specdial.errors import SpecdialError
from specdial.wrapping import on_import, replace

ATTENTION = "sglang.srt.layers.attention"
CORES = 132


def supply(names: set[str]) -> None:
    """`names` are the GPU backends that a server's flags ask for."""
    if unknown := sorted(names - SUPPLIES.keys()):
        raise SpecdialError(
            f"The {unknown[0]} attention backend cannot run on a CPU. Leave out the flag, or "
            f"choose one of {', '.join(SUPPLIES)}."
        )
    from specdial.cpu import interpreter

    interpreter.install()  # every one of them builds its metadata with Triton kernels
    for name in sorted(names):
        SUPPLIES[name]()


def _supply_triton() -> None:
    @on_import(f"{ATTENTION}.triton_backend")
    def _(module: Any) -> None:
        replace(module, get_device_core_count=lambda *_: CORES)
        if hasattr(module, "_is_cuda"):  # on CUDA, a chain is verified by another kernel
            module._is_cuda = True
            module.is_arch_support_pdl = lambda: False


def _supply_from_a_clone(name: str) -> None:
    """Only specdial's own tests need these stand-ins, so the wheel does not have them."""
    if importlib.util.find_spec("specdial_dev") is None:
        raise SpecdialError(
            f"On a CPU, the {name} attention backend needs a clone of specdial. Leave out the "
            "flag, choose triton, or run `pip install -e .` in a clone."
        )
    importlib.import_module("specdial_dev.cpu.wiring").SUPPLIES[name]()


SUPPLIES: dict[str, Callable[[], None]] = {
    "triton": _supply_triton,
    "fa3": functools.partial(_supply_from_a_clone, "fa3"),
    "flashinfer": functools.partial(_supply_from_a_clone, "flashinfer"),
}
