"""Decides, from the number of requests, how deep a step drafts. Depth 0 is off."""

import bisect
import functools
import math
from typing import NamedTuple, Protocol

from specdial.control.modes import depth_of, drafted_of
from specdial.control.settings import Schedule


class Decision(NamedTuple):
    mode: int  # which is the depth, unless the draft leaves guesses to lookup
    reason: str

    @property
    def depth(self) -> int:
        return depth_of(self.mode)


@functools.lru_cache(4096)  # room for a reason at each batch size that a server meets
def decided(depth: int, reason: str, *numbers: float) -> Decision:
    """Most steps repeat a decision, so its reason is written once."""
    return Decision(depth, reason.format(*numbers))


class Policy(Protocol):
    def decode(self, requests: int) -> Decision: ...

    def prefill(self, running: int, admitted: int) -> bool:
        """Whether the decode step after this prefill would speculate."""


def verified_tokens(depth: int, full_depth: int, full_tokens: int, topk: int) -> int:
    """For each request at this depth, the root included. A tree shrinks in proportion."""
    if depth == full_depth:
        return full_tokens
    share = math.ceil((full_tokens - 1) * depth / full_depth)
    candidates = topk + (depth - 1) * topk**2 if depth else 0
    return 1 + min(max(share, depth), candidates)


class ThresholdPolicy:
    """Off above `threshold` requests; once off, on again at `resume` or fewer."""

    def __init__(self, depth: int, threshold: int, resume: int | None = None) -> None:
        self.depth = depth
        self.threshold = threshold
        self.resume = threshold if resume is None else resume
        self.off = False  # whether the load has turned speculation off

    def decode(self, requests: int) -> Decision:
        speculate = requests <= (self.resume if self.off else self.threshold)
        self.off = not speculate
        if speculate:
            reason = "batch of {} is within the threshold of {}"
            return decided(self.depth, reason, requests, self.threshold)
        if requests > self.threshold:
            return decided(0, "batch of {} is above the threshold of {}", requests, self.threshold)
        return decided(0, "batch of {} is above the resume threshold of {}", requests, self.resume)

    def prefill(self, running: int, admitted: int) -> bool:
        if running <= self.resume:  # load can fall that far with no decode step to see it
            self.off = False
        return running + admitted <= (self.resume if self.off else self.threshold)


class FixedPolicy:
    """For the self-check, which sets the mode of each step."""

    def __init__(self, depth: int) -> None:
        self.depth = depth

    def decode(self, requests: int) -> Decision:
        return Decision(self.depth, "the self-check is running")

    def prefill(self, running: int, admitted: int) -> bool:
        return drafted_of(self.depth) > 0


class SchedulePolicy:
    def __init__(self, schedule: Schedule) -> None:
        self.sizes = [size for size, _ in schedule]
        self.depths = [*(depth for _, depth in schedule), 0]

    def decode(self, requests: int) -> Decision:
        index = bisect.bisect_left(self.sizes, requests)
        if index == len(self.sizes):
            reason = "batch of {} is above the schedule's last size, {:.0f}"
            return decided(0, reason, requests, self.sizes[-1])
        depth = self.depths[index]
        reason = "batch of {} is scheduled as {:.0f}:{}"
        return decided(depth, reason, requests, self.sizes[index], depth)

    def prefill(self, running: int, admitted: int) -> bool:
        return self.decode(running + admitted).depth > 0
