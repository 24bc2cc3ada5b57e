"""Imitated CUDA graphs, for testing SGLang's real graph runners on a CPU. They are not faster.

A capture records tensor operations. A replay runs them again on the same tensors, into the same
outputs, and runs no Python of the model. So, as on a GPU:

- an input that was not copied into the captured buffers is stale;
- reading a value on the host during capture is an error;
- graphs share a memory pool, so a replay ruins the outputs of graphs captured after it.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class ImitatedGraph:
    _order: ClassVar = itertools.count()
    _intact: ClassVar[set["ImitatedGraph"]] = set()

    def __init__(self, *_: Any, **__: Any) -> None:
        self.order = next(self._order)
        self.operations: list[tuple[Any, Any, Any, list[torch.Tensor]]] = []
        self.replays = 0

    def pool(self) -> tuple[int, int]:
        return pool_handle()

    def replay(self) -> None:
        for graph in [graph for graph in self._intact if graph.order > self.order]:
            graph._ruin()
        with torch.inference_mode():
            for function, args, kwargs, outputs in self.operations:
                results = function(*args, **kwargs)
                for output, result in zip(outputs, _tensors(results), strict=False):
                    output.copy_(result)
        self._intact.add(self)
        self.replays += 1

    def _ruin(self) -> None:
        self._intact.discard(self)
        with torch.inference_mode():
            for *_, outputs in self.operations:
                for output in filter(torch.is_floating_point, outputs):
                    output.fill_(torch.nan)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: ImitatedGraph) -> None:
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if name in _HOST_READS or masked:
            raise RuntimeError(f"{func} reads a value on the host, which a graph cannot capture")
        result = func(*args, **kwargs)
        inputs = set(map(_storage, _tensors((args, kwargs))))
        if func._schema.is_mutable:
            self.graph.operations.append((func, args, kwargs, []))
        elif not any(_storage(tensor) in inputs for tensor in _tensors(result)):  # not a view
            self.graph.operations.append((func, args, kwargs, _tensors(result)))
        return result


@contextlib.contextmanager
def capture(cuda_graph: ImitatedGraph, *_: Any, **__: Any) -> Iterator[None]:
    with _Recorder(cuda_graph):
        yield


def pool_handle() -> tuple[int, int]:
    return (0, 1)


def install() -> None:
    for device in (torch.cuda, torch.cpu):
        # SGLang asks in order to record events inside a graph, and a CPU has none to record.
        vars(device).update(is_current_stream_capturing=lambda: False)
        vars(device).update(CUDAGraph=ImitatedGraph, graph=capture, graph_pool_handle=pool_handle)
