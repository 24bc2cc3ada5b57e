"""Replays the fill of a decode step as one graph, in place of a launch for each of its kernels."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from specdial.control.reach import round_sizes
from specdial.runtime.upkeep.coverage import Fill

Pass = Callable[[], None]
Capture = Callable[[Sequence[Pass]], list[Pass]]  # records each pass, and returns their replays


def fill_sizes(largest: int) -> list[int]:
    """Few will do: up to hundreds of rows, a fill's time goes into reading its weights."""
    return sorted({*round_sizes(1, largest), largest})


class FillGraphs:
    def __init__(self, fill: Fill, states: Tensor, axes: int, capture: Capture) -> None:
        """`states` is a buffer for the target's, with a row for each request of the largest step.

        A position has this many `axes`: 1, or 4 with those of mrope.
        """
        self.fill = fill
        self.sizes = fill_sizes(len(states))
        self.states = states
        self.features = torch.zeros_like(fill.features(states))
        self.tokens = states.new_zeros(len(states), dtype=torch.int64)
        self.slots = torch.zeros_like(self.tokens)
        self.positions = self.tokens.new_zeros((axes, len(states))).squeeze(0)
        self.views: dict[int, tuple[list[Tensor], Tensor]] = {}  # by rows
        self.replays = capture([self._pass(size) for size in reversed(self.sizes)])[::-1]

    def _pass(self, size: int) -> Pass:
        def run() -> None:
            features = self.fill.features(self.states[:size])
            positions = self.positions[..., :size].contiguous()
            self.fill.write(features, self.tokens[:size], positions, self.slots[:size])
            self.features[:size] = features
            self.slots[:size] = 0  # so the next step's padding writes to the pool's own padding

        return run

    def holds(self, rows: int) -> bool:
        return rows <= self.sizes[-1]

    def write(self, hidden: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """The features that it returns last until its next call."""
        rows = len(slots)
        if rows not in self.views:
            inputs = [self.states[:rows], self.tokens[:rows], self.positions[..., :rows]]
            self.views[rows] = [*inputs, self.slots[:rows]], self.features[:rows]
        inputs, features = self.views[rows]
        torch._foreach_copy_(inputs, [hidden, tokens, positions, slots])
        self.replays[bisect.bisect_left(self.sizes, rows)]()
        return features
