"""Measures a step's load, and carries it between DP ranks."""

import functools
from collections.abc import Iterable
from typing import Any

from specdial.runtime.sampling import SamplingGuard
from specdial.runtime.switch import Load

# SGLang already gathers a few 64-bit counts from every rank before each step. The load rides in
# the upper bits of one, which saves a collective of our own.
_COUNT_BITS, _FIELD_BITS = 26, 16
_FIELD_MAX = (1 << _FIELD_BITS) - 1


@functools.cache
def decoding(requests: int, unverifiable: int) -> Load:
    return Load(requests, requests, unverifiable)


def local_load(batch: Any, running: list[Any], guard: SamplingGuard) -> Load:
    """`batch` is None on an idle rank. `running` are the scheduler's decoding requests."""
    if batch is not None and batch.forward_mode.is_decode():
        return decoding(len(batch.reqs), guard.unverifiable(batch.reqs))
    running = [req for req in running if not req.finished()]
    prefilling = batch is not None and batch.forward_mode.is_extend()
    everyone = [*batch.reqs, *running] if prefilling else running
    return Load(len(running), len(everyone), guard.unverifiable(everyone))


def mean_context(reqs: list[Any]) -> float:
    """From a sample, so that it costs the same at any batch size. 0 on an idle rank."""
    sample = reqs[:: len(reqs) // 8 + 1]
    return float(sum(req.seqlen for req in sample) / max(len(sample), 1))


def pack(count: int, load: Load) -> int:
    packed = 0
    for field in reversed(load):
        packed = packed << _FIELD_BITS | min(field, _FIELD_MAX)
    return packed << _COUNT_BITS | count


def unpack(gathered: Iterable[int]) -> tuple[list[int], Load]:
    """Each rank's own count, and the load that all ranks decide from."""
    values = list(gathered)
    shifts = (_COUNT_BITS + _FIELD_BITS * index for index in range(len(Load._fields)))
    load = Load(*(max(value >> shift & _FIELD_MAX for value in values) for shift in shifts))
    return [value & ((1 << _COUNT_BITS) - 1) for value in values], load
