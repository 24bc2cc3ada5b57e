"""Compiles each Triton kernel for the pretended GPU, and then runs it under the interpreter.

The CPU back end's interpreter patches Triton's language for good, after which nothing compiles.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from specdial.cpu import graphs
from specdial.cpu.platform import do_nothing
from specdial.wrapping import swapped, wrap
from specdial_dev.bundle.dry.device import CAPABILITY, GPU, PROPERTIES, note_compiled

_STATE = SimpleNamespace(interprets=True)


def compiling_only() -> contextlib.AbstractContextManager[None]:
    return swapped(_STATE, interprets=False)


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(kernel.fn)(*args, **kwargs)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Triton patches its language for each function that a kernel calls, and leaves it so."""
    stock, patched = interpreter._patch_lang, set()

    def patch_language(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            scope = stock(function)
            # Triton's own calls int() on an array, which NumPy 2.5 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda value: value.handle.data.item())
            undo.callback(scope.restore)
        return SimpleNamespace(restore=do_nothing)

    with (
        contextlib.ExitStack() as undo,
        swapped(interpreter, _patch_lang=patch_language),
        swapped(triton.JITFunction, __call__=_call),
        swapped(tl.extra.cuda, gdc_wait=do_nothing, gdc_launch_dependents=do_nothing),
        torch._C.DisableTorchFunction(),
    ):
        yield


def _interpret(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    with _interpreting():
        _interpreted(kernel.fn).run(*args, **kwargs)


def _run(stock: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    compiled = stock(kernel, *args, **{**kwargs, "warmup": True})
    note_compiled("Triton", f"{kernel.__name__}-{compiled.hash[:8]}")
    if _STATE.interprets and not kwargs["warmup"]:
        graphs.launch(_interpret, kernel, *args, **kwargs)
    return compiled


def install() -> None:
    target = GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], PROPERTIES.warp_size)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_active_torch_device=lambda: GPU,
    )
    triton.runtime.driver.set_active(driver)
    wrap(triton.JITFunction, "run", _run)
