"""A device whose large tensors hold nothing, and a tally of what is on it."""

import math
import mmap
import sys
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from specdial.wrapping import replace
from specdial_dev.bundle.dry import device
from support.counting.result import HELD

LARGE = 1 << 20  # bytes from which a tensor is hollow
MAP_NORESERVE = 0x4000  # Linux's, which Python names only from 3.13
META = torch.device("meta")
aten = torch.ops.aten
FACTORIES = {aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.randn}
NOT_A_SITE = ("/torch/", "/counting/", "/bundle/dry/")


class Tally:
    """Each storage counts once, from the line that made it until it is freed."""

    def __init__(self):
        self.sites = Counter()
        self.total = 0
        self.capacity = math.inf
        self.part_of = lambda frame: HELD

    def note(self, storage):
        marks = vars(storage)
        if not marks.get("on_gpu") or "counted" in marks:
            return
        if self.total + storage.nbytes() > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {storage.nbytes() >> 20} MiB, "
                f"with {(self.capacity - self.total) >> 20} MiB free."
            )
        marks["counted"] = True
        frame = sys._getframe(1)
        while any(folder in frame.f_code.co_filename for folder in NOT_A_SITE) and frame.f_back:
            frame = frame.f_back
        file = "/".join(frame.f_code.co_filename.split("/")[-2:])
        site = self.part_of(frame), f"{file}:{frame.f_lineno}"
        self._add(site, storage.nbytes())
        weakref.finalize(storage, self._add, site, -storage.nbytes())

    def _add(self, site, size):
        self.sites[site] += size
        self.total += size


TALLY = Tally()


class Counted(device.OnHost):
    def __torch_function__(self, op, types, args=(), kwargs=None):
        result = super().__torch_function__(op, types, args, kwargs)
        for tensor in device._tensors(result):
            TALLY.note(tensor.untyped_storage())
        return result


def _hollow(meta):
    """Its pages are never touched, so they cost nothing, and they read as zeros."""
    size = meta.untyped_storage().nbytes()
    if size < LARGE:
        memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    empty = torch.empty(0, dtype=meta.dtype, device="cpu")
    return empty.set_(memory.untyped_storage(), 0, meta.shape, meta.stride())


def _meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


class Hollow(TorchDispatchMode):
    """An operator on a large tensor gives a result of the right shape, and computes nothing."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if not self._is_large(op, args) or kwargs.get("device") == META:
                result = op(*args, **kwargs)
                # No weights are loaded, and start-up must not read what happened to be in memory.
                return result.zero_() if op.overloadpacket is aten.empty else result
            if op._schema.is_mutable:
                return kwargs.get("out", args[0])
            args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = META
            return tree_map_only(torch.Tensor, _hollow, op(*args, **kwargs))

    @staticmethod
    def _is_large(op, args):
        if op.overloadpacket in FACTORIES:
            return math.prod(args[0]) >= LARGE // 8
        if op.is_view or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
            return False
        return any(each.nbytes >= LARGE and not each.is_meta for each in device._tensors(args))


def uncounted(stock, *args, **kwargs):
    """Wraps a function that reads a small tensor item by item, which the count would slow."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return stock(*args, **kwargs)


def install(gpu):
    """Before SGLang is imported."""
    replace(device, PROPERTIES=gpu.properties(), OnHost=Counted)
    device.install()
    total = TALLY.capacity = device.PROPERTIES.total_memory
    replace(
        torch.cuda,
        mem_get_info=lambda device=None: (total - TALLY.total, total),
        memory_allocated=lambda device=None: TALLY.total,
        memory_reserved=lambda device=None: TALLY.total,
    )
