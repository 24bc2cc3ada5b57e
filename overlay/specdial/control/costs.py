"""What a step costs at each depth, batch size and context length, learnt from timed steps.

The logarithm of the time is linear between knots at batch sizes 1, 2, 4, ... and in a measure of
context length. A Kalman filter holds the knots. Its prior says that all depths share one curve and
differ from it smoothly, so a step at one size or depth informs its neighbours, and the filter
knows how sure it is.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

KNOTS = 11  # up to 1024 requests


class Timing(NamedTuple):
    depth: int
    requests: int
    context: float  # mean tokens for each request
    seconds: float


def _smooth(scale: float) -> np.ndarray:
    knots = np.arange(KNOTS)
    return np.asarray(np.exp(-0.5 * ((knots[:, None] - knots) / scale) ** 2))


def _place(requests: float) -> tuple[int, float]:
    """The knot below, and the share of the way to the next."""
    position = min(math.log2(max(requests, 1)), KNOTS - 1.0001)
    return int(position), position % 1


def _length(context: float) -> float:
    return math.log2(1 + context / 4096)


class CostModel:
    def __init__(self, widths: Mapping[int, int]) -> None:
        """`widths` are the tokens verified for each request, by depth."""
        depths = self.depths = sorted(widths)
        self.row = {depth: row for row, depth in enumerate(depths)}
        d, batch = np.array(depths, dtype=float), 2.0 ** np.arange(KNOTS)
        # A GPU's shape: drafting costs a little, and verifying costs more as the batch grows.
        drafts = [widths[depth] - 1 for depth in depths]
        extra = (0.1 * (d > 0) + 0.08 * d)[:, None] + np.outer(drafts, 0.6 * batch / (batch + 80))
        # Reading the KV cache costs the same at every depth, so long contexts level the ratios.
        short = 0.01 * (1 + batch / 64) * (1 + extra)
        level, long = np.log(short), np.log(short + 4e-8 * batch * 16384)
        self.mean = np.concatenate([level.ravel(), (long - level).ravel() / _length(16384)])

        reach = np.log1p(d) / math.log1p(d.max())
        shared, rough = np.ones((len(d), len(d))), np.eye(KNOTS)
        apart = np.outer(reach, reach) + 0.25 * np.outer(d > 0, d > 0) + 0.03 * np.diag(d > 0)
        curve = 0.3 * _smooth(3) + 0.01 * _smooth(1) + 0.001 * rough
        ratios = 0.05 + 0.07 * _smooth(2.5) + 0.006 * _smooth(1)
        levels = np.kron(shared, curve) + np.kron(apart, ratios)
        slopes = np.kron(shared, 0.15 * _smooth(4)) + np.kron(apart, 0.02 * _smooth(3))
        self.prior = np.kron(np.diag([1, 0]), levels) + np.kron(np.diag([0, 1]), slopes)
        # All costs move together when the machine is busier. That says nothing of their ratios.
        self.speed = np.kron(np.diag([1, 0]), np.ones_like(levels))
        self.covariance = self.prior + 16 * self.speed
        self.drift = 3e-4 * self.speed + 2e-4 * self.prior  # for each 64 steps
        self.noise, self.steps = 0.04, 0
        self.seen: set[int] = set()

    def features(self, depth: int, requests: float, context: float) -> tuple[list[int], np.ndarray]:
        """The four entries of the state that a cost depends on, and their weights."""
        knot, share = _place(requests)
        first, half, length = self.row[depth] * KNOTS + knot, len(self.mean) // 2, _length(context)
        weights = np.array([1 - share, share, (1 - share) * length, share * length])
        return [first, first + 1, half + first, half + first + 1], weights

    def learn(self, timings: Sequence[Timing], steps: int = 0) -> None:
        """`steps` have passed, if not all of them were timed."""
        groups: dict[tuple[int, int], list[Timing]] = {}
        for timing in timings:
            if timing.depth not in self.row:
                continue
            if timing.depth not in self.seen:
                self.seen.add(timing.depth)  # a depth's first step compiles and warms up
            elif timing.seconds > 0:
                groups.setdefault((timing.depth, _place(timing.requests)[0]), []).append(timing)
        for group in groups.values():
            self._update(group)
        steps = max(steps, len(timings)) if timings else 0
        if (self.steps + steps) // 64 > self.steps // 64:
            # Forgetting leads back to the prior, and never past it.
            self.covariance *= 1 - 2e-4
            self.covariance += self.drift
        self.steps += steps

    def _update(self, group: list[Timing]) -> None:
        """Steps of one depth between two knots count as one observation, at their mean."""
        count, logs = len(group), [math.log(timing.seconds) for timing in group]
        requests = math.exp(sum(math.log(timing.requests) for timing in group) / count)
        context = sum(timing.context for timing in group) / count
        entries, weights = self.features(group[0].depth, requests, context)
        column = weights @ self.covariance[entries]
        expected, doubt = float(weights @ self.mean[entries]), float(weights @ column[entries])

        # A pause or a stray clock reading moves the estimate no more than a slow step does.
        middle = sorted(logs)[(count - 1) // 2] if count > 2 else expected
        limit = 2.5 * math.sqrt(self.noise + (0 if count > 2 else doubt))
        errors = [min(max(log - middle, -limit), limit) for log in logs]
        error = sum(errors) / count
        if count > 2:
            spread = sum((each - error) ** 2 for each in errors) / (count - 1)
            self.noise += 0.05 * (max(spread, 4e-4) - self.noise)
        error += middle - expected

        variance = doubt + self.noise / count + 4e-4
        if count > 2 and error**2 > 12 * variance:  # the machine has changed speed
            self.covariance += error**2 * self.speed
            column = weights @ self.covariance[entries]
            variance += error**2
        gain = column / variance
        self.mean += gain * error
        self.covariance -= gain[:, None] * column

    def log_seconds(self, interpolation: np.ndarray, context: float) -> np.ndarray:
        """[depth, size], for the sizes that `interpolation` was made for."""
        level, slope = self.mean.reshape(2, len(self.depths), KNOTS)
        return np.asarray((level + slope * _length(context)) @ interpolation)

    def doubt(self, depth: int, other: int, requests: int, context: float) -> float:
        """The variance of the logarithm of the ratio of two depths' costs."""
        (a, weights), (b, _) = (self.features(each, requests, context) for each in (depth, other))
        weights = np.concatenate([weights, -weights])
        return float(weights @ self.covariance[a + b][:, a + b] @ weights)

    @staticmethod
    def interpolation(sizes: Sequence[float]) -> np.ndarray:
        matrix = np.zeros((KNOTS, len(sizes)))
        for column, (knot, share) in enumerate(map(_place, sizes)):
            matrix[knot : knot + 2, column] = 1 - share, share
        return matrix
