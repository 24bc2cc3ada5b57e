"""Runs every Triton kernel under Triton's interpreter, and lets imitated graphs record it.

TRITON_INTERPRET=1 would have to be set before Triton is imported, when the server's flags are not
known yet. So kernels that were made for the compiler are sent to the interpreter as they are used.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from specdial.cpu import graphs
from specdial.cpu.platform import do_nothing
from specdial.errors import ContractError
from specdial.wrapping import replace, wrap

# The addresses of the tensors that the running kernel was given. None allows any address.
_allowed: list[range] | None = None


@functools.cache
def install() -> None:
    triton.knobs.runtime.interpret = True
    replace(JITFunction, run=_run_compiled, __call__=_call_compiled)
    for name, member in list(vars(tl.tensor).items()):
        if isinstance(member, JITFunction):  # such as x.sum(), which only the compiler can bind
            setattr(tl.tensor, name, functools.partialmethod(_call_method, member))
    wrap(interpreter.InterpretedFunction, "run", _launch)
    wrap(interpreter, "_patch_lang", _patch_language_once)
    builder = interpreter.interpreter_builder
    wrap(builder, "create_masked_load", _load)
    wrap(builder, "create_masked_store", _store)
    # These checks triple the cost of integer arithmetic, and report only in Triton's debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function)


def _run_compiled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(kernel.fn).run(*args, **kwargs)


def _call_compiled(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(kernel.fn)(*args, **kwargs)


def _call_method(tensor: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return kernel(tensor, *args, **kwargs)


_patched_modules: set[str] = set()


def _patch_language_once(stock: Any, function: Any) -> Any:
    """Triton redoes this for every call within a kernel. Nothing here compiles, so it can stay."""
    if function.__module__ not in _patched_modules:
        stock(function)
        _patched_modules.add(function.__module__)
    return SimpleNamespace(restore=do_nothing)


def _launch(stock: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    if callable(kwargs["grid"]):
        kwargs["grid"] = _fixed(kwargs["grid"])
    graphs.launch(_interpret, stock, kernel, *args, **kwargs)


def _fixed(grid: Any) -> Any:
    """A graph keeps the grid of its capture."""
    first: list[Any] = []

    def sizes(arguments: Any) -> Any:
        if not first:
            first.append(grid(arguments))
        return first[0]

    return sizes


def _interpret(stock: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    global _allowed
    wide = _Widened()
    args = tuple(map(wide.convert, args))
    kwargs = {name: wide.convert(value) for name, value in kwargs.items()}
    _allowed = _addresses([*args, *kwargs.values()])
    try:
        stock(kernel, *args, **kwargs)
    except interpreter.InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, ContractError):
            raise ContractError(f"{cause}, in {kernel.fn.__name__}") from error
        raise
    wide.write_back()


class _Widened:
    """The interpreter would multiply bfloat16 as integers, so a kernel gets float32 copies."""

    def __init__(self) -> None:
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def convert(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype != torch.bfloat16:
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in self.copies:
            whole = value.new_empty(0).set_(storage)
            self.copies[storage.data_ptr()] = whole, whole.float()
        _, copy = self.copies[storage.data_ptr()]
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())

    def write_back(self) -> None:
        for whole, copy in self.copies.values():
            whole.copy_(copy)


def _addresses(arguments: list[Any]) -> list[range] | None:
    tensors = graphs.tensors_in(arguments)
    if any(tensor.dtype == torch.uint64 for tensor in tensors):  # a table of pointers
        return None
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [range(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]


def _check(verb: str, pointers: Any, mask: Any) -> None:
    """The interpreter follows raw pointers, as a GPU does."""
    used = pointers.data[mask.data.astype(bool, copy=False)]
    if _allowed is not None and used.size:
        lowest, highest = int(used.min()), int(used.max())
        if not any(lowest in each and highest in each for each in _allowed):
            raise ContractError(f"memory in bounds: a kernel {verb} outside its tensors")


def _load(stock: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
    _check("reads", pointers, mask)
    return stock(pointers, mask, *rest)


def _store(stock: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _check("writes", pointers, mask)
    return stock(pointers, value, mask, *rest)
