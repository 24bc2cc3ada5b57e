"""How many tokens a step yields at each depth, learnt from what verify accepts."""

from collections.abc import Sequence

# In decode steps. Evidence ages faster while off, so that a single trial step can outweigh it.
HALF_LIFE, HALF_LIFE_OFF = 55, 20
LEAST_WEIGHT, MOST_WEIGHT = 1.0, 600.0


class Tally:
    """For each draft position, how often it was reached and how often accepted."""

    def __init__(self, deepest: int) -> None:
        self.reached, self.accepted = [0] * deepest, [0] * deepest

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
        self.level, self.weight = 0.65, 2.0
        self.shape, self._shape_weight = [1.0] * deepest, [20.0] * deepest
        self.moving = False  # whether the last tally was far from the level

    def learn(self, tally: Tally, steps: int) -> None:
        half_life = HALF_LIFE if tally.reached[0] else HALF_LIFE_OFF
        self.weight = max(LEAST_WEIGHT, min(self.weight, MOST_WEIGHT) * 0.5 ** (steps / half_life))
        trials = sum(count * shape for count, shape in zip(tally.reached, self.shape, strict=True))
        surprise = abs(sum(tally.accepted) - self.level * trials)
        self.moving = surprise > 0.03 * trials + trials**0.5
        if not trials:
            return
        self.weight += trials
        self.level += (sum(tally.accepted) - self.level * trials) / self.weight
        self.level = min(max(self.level, 0.01), 0.99)
        if self.moving:  # a mixture of two levels would pass for a shape
            return
        first = tally.accepted[0] / tally.reached[0] if tally.reached[0] > 50 else self.level
        for position in range(1, len(self.shape)):
            expected = tally.reached[position] * first
            weight = self._shape_weight[position] = (
                min(self._shape_weight[position], 3000) + expected
            )
            self.shape[position] += (
                tally.accepted[position] - self.shape[position] * expected
            ) / weight

    def tokens(self, depths: Sequence[int], optimism: float = 0) -> list[float]:
        """For each request. `optimism` raises the level by that many standard errors."""
        chance = min(max(self.level, 0.2), 0.8)
        level = self.level + optimism * (chance * (1 - chance) / self.weight) ** 0.5
        totals, reached = [1.0], 1.0
        for shape in self.shape:
            reached *= min(level * shape, 1.0)
            totals.append(totals[-1] + reached)
        return [totals[depth] for depth in depths]
