"""Measures a step's load, and carries it between DP ranks."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from specdial.control.load import IMAGES, Load
from specdial.runtime.base import Scheduler
from specdial.runtime.live import LiveControl
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.wrapping import swapped

# SGLang already gathers a few 64-bit counts from every rank before each step. The load rides in
# the upper bits of one, which saves a collective of our own.
_COUNT_BITS = 26
_FIELD_BITS = (16, 16, 4, 1)
_LENGTH = operator.attrgetter("seqlen")
CHANGE_WAITS = -(1 << 63)  # the sign bit: this rank has a live change that it has not made yet


@functools.lru_cache(4096)
def decoding(requests: int, unverifiable: int, declining: int = 0) -> Load:
    return Load(requests, requests, unverifiable, declining)


def local_load(batch: Any, running: list[Any], guard: SamplingGuard) -> Load:
    """`batch` is None on an idle rank. `running` are the scheduler's decoding requests."""
    if batch is not None and batch.forward_mode.is_decode():
        return decoding(
            len(batch.reqs), guard.unverifiable(batch.reqs), len(guard.declining(batch.reqs))
        )
    running = [req for req in running if not req.finished()]
    prefilling = batch is not None and batch.forward_mode.is_extend()
    everyone = [*batch.reqs, *running] if prefilling else running
    declining = len(guard.declining(everyone))
    code = guard.unverifiable(everyone)
    if prefilling and any(req.multimodal_inputs is not None for req in batch.reqs):
        code = max(code, IMAGES)
    return Load(len(running), len(everyone), code, declining)


def mean_context(reqs: list[Any]) -> float:
    """From a sample, so that it costs the same at any batch size. 0 on an idle rank."""
    sample = reqs[:: len(reqs) // 8 + 1]
    return float(sum(map(_LENGTH, sample)) / max(len(sample), 1))


class SharedLoad:
    """Adds each rank's load to the counts that DP attention gathers before every step."""

    def __init__(self, scheduler: Scheduler, guard: SamplingGuard, live: LiveControl) -> None:
        self.scheduler = scheduler
        self.guard = guard
        self.live = live
        self.agreed = Load(0, 0)  # The load that all DP ranks agreed for the next step.

    def measure(self, stock: Any, *args: Any) -> Any:
        """Wraps SGLang's preparation of the counts, whose last argument is this rank's batch."""
        self.agreed = local_load(args[-1], self.scheduler.running_batch.reqs, self.guard)
        return stock(*args)

    def gather(self, stock: Any, info: Any, *args: Any, **kwargs: Any) -> None:
        packed = pack(info.num_tokens_for_logprob, self.agreed)
        if self.live.waiting:
            packed |= CHANGE_WAITS
        with swapped(info, num_tokens_for_logprob=packed):
            stock(info, *args, **kwargs)
        gathered = info.global_num_tokens_for_logprob
        info.global_num_tokens_for_logprob, self.agreed = unpack(gathered)
        if self.live.waiting and max(gathered) < 0:  # every rank has set the sign bit
            self.live.make_change()


def pack(count: int, load: Load) -> int:
    """One bit says whether any request takes drafts, which is all that a decision needs."""
    fields = (load.running, load.total, load.unverifiable, load.total - load.declining)
    packed, shift = count, _COUNT_BITS
    for field, bits in zip(fields, _FIELD_BITS, strict=True):
        packed |= min(field, _ones(bits)) << shift
        shift += bits
    return packed


def unpack(gathered: Iterable[int]) -> tuple[list[int], Load]:
    """Each rank's own count, and the load that all ranks decide from."""
    values, largest, shift = list(gathered), [], _COUNT_BITS
    for bits in _FIELD_BITS:
        largest.append(max(value >> shift & _ones(bits) for value in values))
        shift += bits
    running, total, unverifiable, drafting = largest
    counts = [value & _ones(_COUNT_BITS) for value in values]
    return counts, Load(running, total, unverifiable, 0 if drafting else total)


def _ones(bits: int) -> int:
    return (1 << bits) - 1
