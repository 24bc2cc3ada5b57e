"""Chooses the graphs that a server misses least, when it cannot have them all.

Nothing has been timed when graphs are captured. So each graph is judged on a spread of rough
machines: without it, a batch is padded to the next size, or runs at another depth.
"""

import bisect
import functools
import heapq
import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from specdial.runtime.graphs.plan import GraphPlan

# For each machine: the requests that cost as much as a step's fixed part, what a guess costs
# beside a request, and the chance that a guess is accepted.
REQUESTS, GUESS, ACCEPTED = np.array(
    list(itertools.product((8, 32, 128), (0.5, 1), (0.3, 0.55, 0.8)))
).T
# A block draft is worth its pass only if long runs are accepted, and published ones reach that.
OF_A_BLOCK = 0.4 + 0.6 * ACCEPTED
# Drafting, in fixed parts of a step: to start, for each pass, and for a whole block.
TO_START, EACH_PASS, A_BLOCK = 0.1, 0.08, 0.2
LARGE_LOSSES = 10  # the weight of a loss's square, since one large loss is worse than many small
DIGITS = 9  # ranks must agree, whatever their processors make of the last bits


@functools.cache
def _speed(depth: int, width: int, size: int, drafts_a_block: bool) -> NDArray[np.float64]:
    """Of one request in a graph of this size, on each machine."""
    drafting = TO_START + (A_BLOCK if drafts_a_block else EACH_PASS * depth) if depth else 0
    seconds = 1 + drafting + size * (1 + GUESS * (width - 1)) / REQUESTS
    chance = OF_A_BLOCK if drafts_a_block else ACCEPTED
    speed: NDArray[np.float64] = (1 - chance ** (depth + 1)) / (1 - chance) / seconds
    return speed


class _Choice:
    def __init__(self, plan: GraphPlan, drafts_a_block: bool) -> None:
        self.plan, self.drafts_a_block = plan, drafts_a_block
        self.all, self.kept = plan.of_target, plan.of_target
        self.batches = sorted({0}.union(*self.all.values()))

    def _speed(
        self, sizes: dict[int, list[int]], depths: list[int], batch: int
    ) -> NDArray[np.float64]:
        """At the best of these depths that has a graph for the batch."""
        best = np.zeros_like(REQUESTS)
        for depth in depths:
            if batch <= sizes[depth][-1]:
                size = sizes[depth][bisect.bisect_left(sizes[depth], batch)]
                speed = _speed(depth, self.plan.widths[depth], size, self.drafts_a_block)
                best = np.maximum(best, speed)
        return best

    def _loss(self, depth: int, size: int, depths: list[int]) -> float:
        """What leaving it out adds. Each doubling of the load is taken to be as likely."""
        sizes = self.kept[depth]
        without = {**self.kept, depth: [each for each in sizes if each != size]}
        below = max((each for each in sizes if each < size), default=0)
        added = 0.0
        for previous, batch in itertools.pairwise(self.batches):
            if below < batch <= size:
                best = self._speed(self.all, depths, batch)
                old, new = (
                    1 - self._speed(each, depths, batch) / best for each in (self.kept, without)
                )
                added += (1 - previous / batch) * (
                    new - old + LARGE_LOSSES * (new**2 - old**2)
                ).sum()
        return added

    def loss(self, depth: int, size: int) -> float:
        """Only `auto` can turn to another depth. A depth's own loss then counts a little."""
        loss = self._loss(depth, size, [depth])
        if self.plan.auto:
            loss = loss / 1000 + self._loss(depth, size, list(self.kept))
        return round(loss, DIGITS)

    def is_optional(self, depth: int, size: int) -> bool:
        """No batch is padded to twice its size, and a threshold keeps all that stock has."""
        stock, sizes = self.plan.stock, self.all[depth]
        if depth == stock.depth and size <= stock.cap and not self.plan.auto:
            return False
        return size not in (sizes[0], sizes[-1]) and size.bit_count() > 1


def thinned(plan: GraphPlan, most: int, drafts_a_block: bool) -> GraphPlan:
    """With at most this many graphs of the target, or else as few as it can have."""
    choice = _Choice(plan, drafts_a_block)
    graphs = [(depth, size) for depth, sizes in choice.all.items() for size in sizes]
    waiting = [(0.0, *graph) for graph in graphs if choice.is_optional(*graph)]
    heapq.heapify(waiting)
    omitted: set[tuple[int, int]] = set()
    while waiting and len(graphs) - len(omitted) > most:
        # A graph's loss grows as others go, so an old figure is checked only when it comes first.
        known, depth, size = heapq.heappop(waiting)
        if (loss := choice.loss(depth, size)) > known:
            heapq.heappush(waiting, (loss, depth, size))
        else:
            choice.kept[depth].remove(size)
            omitted.add((depth, size))
    return replace(plan, omitted=plan.omitted | omitted)
