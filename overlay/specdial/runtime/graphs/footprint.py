"""Measures what attention backends have allocated."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# A backend's own parts. The runner, the model and the pools that it refers to are not.
OWN_MODULES = ("attention", "flashinfer", "cpu.backend")


def added_bytes(backends: Iterable[Any], beside: Iterable[Any], device: str) -> int:
    """Of the tensors on this kind of device that `backends` hold and `beside` do not."""
    ours, shared = _storages(backends, device), _storages(beside, device)
    return sum(size for address, size in ours.items() if address not in shared)


def free_bytes(device: str) -> int:
    """Of the current device. A CPU's would say more about other processes than about this one."""
    if device == "cpu":
        return 0
    module = torch.get_device_module(device)
    module.empty_cache()
    return int(module.mem_get_info()[0])


def held_bytes(device: str) -> int:
    """In use on the current device, by torch or the driver. Torch's spare blocks do not count."""
    if device == "cpu":
        return 0
    module = torch.get_device_module(device)
    free, total = module.mem_get_info()
    return int(total - free - module.memory_reserved() + module.memory_allocated())


def _storages(roots: Iterable[Any], device: str) -> dict[int, int]:
    storages = (each.untyped_storage() for each in tensors(roots) if each.device.type == device)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


def tensors(backends: Iterable[Any]) -> Iterator[Tensor]:
    seen, waiting = set(), list(backends)
    while waiting:
        item = waiting.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
        elif any(name in type(item).__module__ for name in OWN_MODULES):
            waiting += getattr(item, "__dict__", {}).values()
            waiting += (getattr(item, name) for name in getattr(item, "__struct_fields__", ()))
