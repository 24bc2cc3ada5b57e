"""Stands in for the package torch_memory_saver, which needs a GPU.

What a region has allocated is scrambled when its tag is paused. It stays so after the resume,
unless it had a backup. Nothing is really freed.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from specdial.cpu import graphs

# Such bytes make a large float, and an index that no table has. NaN would get through a mask.
SCRAMBLED = 0x47


@dataclass
class Allocation:
    tag: str
    has_backup: bool
    backup: Tensor | None = None


ALLOCATIONS = WeakIdKeyDictionary()  # by storage. All savers of a process share them.


class _Allocator(TorchDispatchMode):
    def __init__(self, tag: str, has_backup: bool) -> None:
        super().__init__()
        self.tag, self.has_backup = tag, has_backup

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each.untyped_storage() for each in graphs.tensors_in((args, kwargs))]
        is_literal = func is torch.ops.aten.lift_fresh.default  # as `torch.tensor` makes
        for tensor in graphs.tensors_in(result):
            if is_literal or not any(tensor.untyped_storage() is each for each in given):
                ALLOCATIONS[tensor.untyped_storage()] = Allocation(self.tag, self.has_backup)
        return result


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _tagged(tag: str) -> list[tuple[Tensor, Allocation]]:
    found = [(storage, each) for storage, each in ALLOCATIONS.items() if each.tag == tag]
    return [(_bytes(storage), each) for storage, each in found if storage.device.type == "cpu"]


class TorchMemorySaver:
    enabled = True

    def __init__(self) -> None:
        self.pool: dict[str, bool] | None = None  # It is made on first use.

    def region(self, tag: str, enable_cpu_backup: bool = False) -> _Allocator:
        """Before 0.0.10 a saver has one pool, so a tensor may land in a block that an earlier
        region left, and then has no backup if that had none. Here it always does."""
        self.pool = self.pool or {}
        return _Allocator(tag, self.pool.setdefault(tag, enable_cpu_backup))

    @contextlib.contextmanager
    def cuda_graph(
        self, cuda_graph: graphs.ImitatedGraph, tag: str, enable_cpu_backup: bool = False, **_: Any
    ) -> Iterator[None]:
        with graphs.capture(cuda_graph):
            yield
        for output in cuda_graph.outputs:
            ALLOCATIONS[output.untyped_storage()] = Allocation(tag, enable_cpu_backup)

    def pause(self, tag: str) -> None:
        for memory, allocation in _tagged(tag):
            allocation.backup = memory.clone() if allocation.has_backup else None
            memory.fill_(SCRAMBLED)

    def resume(self, tag: str) -> None:
        for memory, allocation in _tagged(tag):
            if (memory != SCRAMBLED).any():
                raise RuntimeError(f"Memory with the tag {tag} was written while it was released.")
            if allocation.backup is not None:
                memory.copy_(allocation.backup)
                allocation.backup = None


torch_memory_saver = TorchMemorySaver()
configure_subprocess = contextlib.nullcontext
