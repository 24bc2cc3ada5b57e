"""How many tokens a step yields at each depth, learnt from what verify accepts."""

import itertools
from collections.abc import Sequence

from specdial.control.lookup_yields import LookupTally

# In decode steps. Evidence ages faster while off, so that a single trial step can outweigh it.
HALF_LIFE = 55
HALF_LIFE_OFF = 20

# A weight is the number of draft tokens that an estimate rests on.
FIRST_LEVEL = 0.65  # a fair draft, so that a new server starts by speculating
FIRST_WEIGHT = 2.0  # the first few tokens outweigh that guess
LEAST_WEIGHT = 1.0  # keeps the standard error finite after a long spell off
MOST_WEIGHT = 600.0  # large batches must not make the level too sure to follow the traffic
FIRST_SHAPE_WEIGHT = 20.0  # the shape belongs to the draft, so it is slower to move
MOST_SHAPE_WEIGHT = 3000
# From this many tokens, a tally's own first position is a better base than the level.
ENOUGH_REACHED = 50

MOVED = 0.03  # a change of the level, beyond sampling noise, that is worth planning again for
LEVEL_MARGIN = 0.01  # from 0 and from 1, since no draft is always wrong or always right
# The standard error is taken at a chance within these. Near 0 it would vanish, and with it the hope
# that makes an off server try again.
LEAST_CHANCE = 0.2
MOST_CHANCE = 0.8


class Tally:
    """For each draft position, how often it was reached and how often accepted."""

    def __init__(self, deepest: int) -> None:
        self.reached = [0] * deepest
        self.accepted = [0] * deepest
        self.requests = 0  # summed over decode steps, on or off
        self.declining = 0  # of those, the ones that accept no drafts
        self.lookup = LookupTally()

    def encode(self) -> list[int]:
        return [self.requests, self.declining, *itertools.chain(*self._parts())]

    def decode(self, numbers: list[int]) -> None:
        self.requests, self.declining, *rest = numbers
        for part in self._parts():
            part[:], rest = rest[: len(part)], rest[len(part) :]

    def _parts(self) -> list[list[int]]:
        return [self.reached, self.accepted, *self.lookup.parts()]

    def count(self, requests: int, declining: int) -> None:
        if declining < requests:  # or else the step runs off, whatever the plan says
            self.requests += requests
            self.declining += declining

    def add(self, depth: int, accepted_by_request: Sequence[int]) -> None:
        left = len(accepted_by_request)
        for position in range(depth):
            self.reached[position] += left
            left -= accepted_by_request.count(position)
            self.accepted[position] += left


class YieldModel:
    """Position i is accepted with chance `level * shape[i]`. Traffic moves the level quickly, and
    so moves positions that the current depth never reaches; the shape is the draft's."""

    def __init__(self, deepest: int) -> None:
        self.level = FIRST_LEVEL
        self.weight = FIRST_WEIGHT
        self.shape = [1.0] * deepest
        self.shape_weight = [FIRST_SHAPE_WEIGHT] * deepest
        self.moving = False  # whether the last tally was far from the level

    def learn(self, tally: Tally, steps: int) -> None:
        half_life = HALF_LIFE if tally.reached[0] else HALF_LIFE_OFF
        self.weight = max(LEAST_WEIGHT, min(self.weight, MOST_WEIGHT) * 0.5 ** (steps / half_life))
        trials = sum(count * shape for count, shape in zip(tally.reached, self.shape, strict=True))
        surprise = abs(sum(tally.accepted) - self.level * trials)
        self.moving = surprise > MOVED * trials + trials**0.5  # the root is 2 deviations or more
        if not trials:
            return
        self.weight += trials
        self.level += (sum(tally.accepted) - self.level * trials) / self.weight
        self.level = min(max(self.level, LEVEL_MARGIN), 1 - LEVEL_MARGIN)
        if self.moving:  # a mixture of two levels would pass for a shape
            return
        first = self.level
        if tally.reached[0] > ENOUGH_REACHED:
            first = tally.accepted[0] / tally.reached[0]
        for position in range(1, len(self.shape)):
            expected = tally.reached[position] * first
            weight = min(self.shape_weight[position], MOST_SHAPE_WEIGHT) + expected
            self.shape_weight[position] = weight
            error = tally.accepted[position] - self.shape[position] * expected
            self.shape[position] += error / weight

    def tokens(self, depths: Sequence[int], optimism: float = 0) -> list[float]:
        """For each request. `optimism` raises the level by that many standard errors."""
        chance = min(max(self.level, LEAST_CHANCE), MOST_CHANCE)
        level = self.level + optimism * (chance * (1 - chance) / self.weight) ** 0.5
        totals = [1.0]
        reached = 1.0
        for shape in self.shape:
            reached *= min(level * shape, 1.0)
            totals.append(totals[-1] + reached)
        return [totals[depth] for depth in depths]
