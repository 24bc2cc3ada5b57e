"""Tells SGLang that this machine has an H100, so that it takes its CUDA branches.

A tensor that is put on "cuda" stays in host memory, and says that it is on the device. Streams and
events do nothing, and graphs are the CPU back end's imitations.
"""

import contextlib
import functools
import inspect
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # it indexes torch.cuda's functions, which must still be distinct
from torch.overrides import TorchFunctionMode

from specdial.cpu import graphs
from specdial.cpu.platform import do_nothing
from specdial.tools.doctor import gpus
from specdial.wrapping import wrap
from specdial_dev.bundle import DRY_RUN

H100 = gpus.named("h100")
PROPERTIES, CAPABILITY = H100.properties(), H100.capability
GPU, HOST = torch.device("cuda", 0), torch.device("cpu")


@functools.cache
def note_compiled(compiler: str, kernel: str) -> None:
    with Path(os.environ[DRY_RUN]).open("a") as file:
        print(compiler, kernel, file=file)


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.time = 0.0

    def record(self, stream: Any = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: "Event") -> float:
        return (later.time - self.time) * 1000

    def query(self) -> bool:
        return True

    wait = synchronize = do_nothing


class Graph(graphs.ImitatedGraph):
    def raw_cuda_graph_exec(self) -> int:
        """None to upload to the device."""
        return 0


class Stream(contextlib.nullcontext[None]):
    device, device_index = GPU, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.cuda_stream = id(self)  # SGLang insists on distinct ones

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    wait_stream = wait_event = synchronize = do_nothing


def _is_gpu(device: Any) -> bool:
    return isinstance(device, int) or str(device).startswith("cuda")


def _on_gpu(tensor: torch.Tensor) -> bool:
    """The mark is on the storage, so that views and parameters have it too."""
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def _tensors(value: Any) -> list[torch.Tensor]:
    """torch's `tree_leaves` would take most of the run's time."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _move(tensor: torch.Tensor, to_gpu: bool, dtype: torch.dtype | None = None) -> torch.Tensor:
    moved = tensor.to(dtype or tensor.dtype, copy=to_gpu != _on_gpu(tensor))
    vars(moved.untyped_storage()).update(on_gpu=to_gpu)
    return moved


def _to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    to_gpu, dtype = _on_gpu(tensor), None
    for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
        if isinstance(value, torch.Tensor):
            to_gpu, dtype = _on_gpu(value), value.dtype
        elif isinstance(value, torch.dtype):
            dtype = value
        elif value is not None and not isinstance(value, bool | torch.memory_format):
            if str(value) == "meta":
                return tensor.to(*args, **kwargs)
            to_gpu = _is_gpu(value)
    return _move(tensor.clone() if kwargs.get("copy") else tensor, to_gpu, dtype)


METHODS: dict[Any, Any] = {
    torch.Tensor.to: _to,
    torch.Tensor.cuda: lambda tensor, *args, **kwargs: _move(tensor, to_gpu=True),
    torch.Tensor.cpu: lambda tensor: _move(tensor, to_gpu=False),
    torch.Tensor.pin_memory: lambda tensor: tensor,
    torch.Tensor.is_pinned: lambda tensor: not _on_gpu(tensor),
    torch.Tensor.is_cuda.__get__: _on_gpu,  # type: ignore[attr-defined]
    torch.Tensor.is_cpu.__get__: lambda tensor: not _on_gpu(tensor),  # type: ignore[attr-defined]
}
GET_DEVICE = torch.Tensor.device.__get__  # type: ignore[attr-defined]


class OnHost(TorchFunctionMode):
    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op in METHODS:
            return METHODS[op](*args, **kwargs)
        if op == GET_DEVICE:
            return GPU if _on_gpu(args[0]) else op(*args)
        kwargs.pop("pin_memory", None)
        inputs, device = _tensors((*args, *kwargs.values())), kwargs.get("device")
        to_gpu = any(map(_on_gpu, inputs)) if device is None else _is_gpu(device)
        if device is not None and to_gpu:
            kwargs["device"] = HOST
        result = op(*args, **kwargs)
        if to_gpu:
            given = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in given:
                    vars(tensor.untyped_storage()).update(on_gpu=True)
        return result


def _register(
    stock: Any, library: Any, name: Any, function: Any, key: str = "", **more: Any
) -> Any:
    """SGLang registers its Python operators for CUDA alone, where torch would not look."""
    if library.ns != "sglang" or key != "CUDA":
        return stock(library, name, function, more.pop("dispatch_key", key), **more)

    def on_host(*args: Any, **kwargs: Any) -> Any:
        with OnHost():
            return function(*args, **kwargs)

    return stock(library, name, on_host, "CPU", **more)


def _use_gloo(stock: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.update(backend="gloo", pg_options=None, device_id=None)
    return stock(*args, **kwargs)


def _called_like(real: Any, imitation: Any) -> Any:
    """SGLang was written for a newer torch, so a call must fit this torch's signature too."""
    if isinstance(imitation, type):

        class Checked(imitation):  # type: ignore[misc, valid-type]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                inspect.signature(real).bind(*args, **kwargs)
                super().__init__(*args, **kwargs)

        return Checked

    def checked(*args: Any, **kwargs: Any) -> Any:
        inspect.signature(real).bind(*args, **kwargs)
        return imitation(*args, **kwargs)

    return checked


def install() -> None:
    stream = Stream()
    imitations: dict[str, Any] = {
        **gpus.queries(PROPERTIES),
        "CUDAGraph": Graph,
        "graph": graphs.capture,
        "graph_pool_handle": graphs.pool_handle,
        "is_current_stream_capturing": lambda: False,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "Stream": Stream,
        "StreamContext": Stream,
        "stream": Stream,
        "device": Stream,
        "Event": Event,
        "set_device": do_nothing,
        "set_stream": do_nothing,
        "synchronize": do_nothing,
        "empty_cache": do_nothing,
    }
    for name, imitation in imitations.items():
        setattr(torch.cuda, name, _called_like(getattr(torch.cuda, name), imitation))
    # torch would refuse an imitated stream before a mode saw the call.
    torch.Tensor.record_stream = do_nothing  # type: ignore[method-assign]
    wrap(torch.library.Library, "impl", _register)
    wrap(torch.distributed, "init_process_group", _use_gloo)
    wrap(torch.distributed, "new_group", _use_gloo)
    OnHost().__enter__()
