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

from specdial.control.modes import depth_of, drafted_of

KNOTS = 11  # up to 1024 requests
CONTEXT_SCALE = 4096  # tokens; well below this, reading the KV cache is a small part of a step

# The first guess is a rough GPU. Only its shape matters, since timed steps soon replace it.
PLAIN_SECONDS = 0.01  # of a plain step with a small batch
DOUBLING_BATCH = 64  # a plain step takes twice that at this size
SPECULATION_COST = 0.1  # of speculating at all, in plain steps
DRAFT_PASS_COST = 0.08  # of each pass of the draft, in plain steps
BLOCK_PASS_COST = 0.2  # of the one pass of a block draft, which has several layers
VERIFY_TOKEN_COST = 0.6  # of each draft token, in plain steps, once the batch saturates the GPU
HALF_SATURATED_BATCH = 80  # a draft token costs half of that at this size
KV_TOKEN_SECONDS = 4e-8  # to read one token of context
LONG_CONTEXT = 16384  # tokens, at which the guess for long contexts is made

# The filter works on logarithms, so a variance of 0.04 is a doubt of about 20%.
SPEED_VARIANCE = 16  # so wide that the machine may be a CPU, or any GPU
SATURATION_VARIANCE = 0.6  # of what verifying adds to a step, as a share of the first guess
FIRST_NOISE = 0.04  # the variance of one timing, until it has been measured
LEAST_NOISE = 4e-4  # no timing is trusted to better than 2%, however many agree
NOISE_RATE = 0.05  # the noise is an average over about 20 groups of steps
ENOUGH_STEPS = 3  # a group needs this many for its median and spread to mean anything
CLIP = 2.5  # standard deviations, beyond which a timing is taken for a pause
SPEED_JUMP = 12  # a squared error, in variances (about 3.5 deviations), that noise cannot explain

# Costs change slowly, so doubt returns. These are variances added every DRIFT_EVERY steps.
DRIFT_EVERY = 64  # not every step, since it rewrites the whole covariance
SPEED_DRIFT = 3e-4
FORGETTING = 2e-4  # as a share of the prior's


class Timing(NamedTuple):
    mode: int  # or arrears.CATCH_UP, for a draft model's pass over missed tokens
    requests: int  # for such a pass, its tokens
    context: float  # mean tokens for each request
    seconds: float


def _smooth(scale: float) -> np.ndarray:
    """A correlation between knots that fades over `scale` doublings of the batch."""
    knots = np.arange(KNOTS)
    return np.asarray(np.exp(-0.5 * ((knots[:, None] - knots) / scale) ** 2))


def _place(requests: float) -> tuple[int, float]:
    """The knot below, and the share of the way to the next."""
    position = min(math.log2(max(requests, 1)), KNOTS - 1.0001)  # the last has no next
    return int(position), position % 1


def _length(context: float) -> float:
    return math.log2(1 + context / CONTEXT_SCALE)


def _first_guess(
    depths: np.ndarray, drafted: np.ndarray, draft_tokens: list[int], block: bool
) -> np.ndarray:
    """Each knot's log seconds at a short context, and then their slopes in context length."""
    batch = 2.0 ** np.arange(KNOTS)
    # A GPU's shape: drafting costs a little, and verifying costs more as the batch grows.
    # A block is drafted whole, however little of it is verified.
    passes = BLOCK_PASS_COST * (drafted > 0) if block else DRAFT_PASS_COST * drafted
    drafting = SPECULATION_COST * (depths > 0) + passes
    verifying = np.outer(draft_tokens, VERIFY_TOKEN_COST * batch / (batch + HALF_SATURATED_BATCH))
    extra = drafting[:, None] + verifying
    short = PLAIN_SECONDS * (1 + batch / DOUBLING_BATCH) * (1 + extra)
    # Reading the KV cache costs the same at every depth, so long contexts level the ratios.
    long = short + KV_TOKEN_SECONDS * batch * LONG_CONTEXT
    slope = (np.log(long) - np.log(short)) / _length(LONG_CONTEXT)
    return np.concatenate([np.log(short).ravel(), slope.ravel()])


def _prior_covariance(depths: np.ndarray, drafted: np.ndarray) -> np.ndarray:
    """How wrong the first guess may be. Each term is a variance times the pattern that it has."""
    speculates = depths > 0
    deepest = math.log1p(drafted.max() or depths.max())
    reach = np.log1p(depths) / deepest
    skipped = reach - np.log1p(drafted) / deepest if drafted.any() else 0 * reach
    shared = np.ones((len(depths), len(depths)))
    # A depth's error over plain mostly grows with the depth. Some is common to all that speculate,
    # and little is its own, so that trying one depth informs the others.
    # Its growth may bend, as where the first few drafts are free and the rest saturate the device.
    bend = np.maximum(4 * reach * (1 - reach), 0)
    apart = (
        np.outer(reach, reach)
        + 0.25 * np.outer(speculates, speculates)
        + 0.2 * np.outer(bend, bend)
        + 0.03 * np.diag(speculates)
        + 0.3 * np.outer(skipped, skipped)  # what leaving guesses to lookup saves
    )
    # The curve over batch sizes may bend widely. Local bumps, as from graph padding, are small.
    curve = 0.3 * _smooth(3) + 0.01 * _smooth(1) + 0.001 * np.eye(KNOTS)
    # The ratio to plain may be off at every size alike, over a range of sizes, or a little locally.
    ratios = 0.05 + 0.07 * _smooth(2.5) + 0.006 * _smooth(1)
    levels = np.kron(shared, curve) + np.kron(apart, ratios)
    # Context length affects all depths nearly alike.
    slopes = np.kron(shared, 0.15 * _smooth(4)) + np.kron(apart, 0.02 * _smooth(3))
    return np.asarray(np.kron(np.diag([1, 0]), levels) + np.kron(np.diag([0, 1]), slopes))


def _saturation_covariance(guess: np.ndarray, verifying_nothing: np.ndarray) -> np.ndarray:
    """Where the first guess takes drafts to be dear they may be nearly free, as with experts."""
    dearness = guess - verifying_nothing
    dearness[len(guess) // 2 :] = 0  # the slopes
    over_sizes = np.tile(_smooth(4), (len(guess) // KNOTS,) * 2)
    return np.asarray(SATURATION_VARIANCE * np.outer(dearness, dearness) * over_sizes)


def _entries(modes: list[int], wanted: list[int]) -> np.ndarray:
    """Where the state of a model of these modes has the wanted ones."""
    places = np.arange(2 * len(modes) * KNOTS).reshape(2, len(modes), KNOTS)
    return places[:, [modes.index(mode) for mode in wanted]].ravel()


class CostModel:
    def __init__(
        self, widths: Mapping[int, int], drafts_a_block: bool = False, has_draft: bool = True
    ) -> None:
        """`widths` are the tokens verified for each request, by mode."""
        self.modes = sorted(widths)
        self.row = {mode: row for row, mode in enumerate(self.modes)}
        depths = np.array([depth_of(mode) for mode in self.modes], dtype=float)
        drafted = np.array([drafted_of(mode) * has_draft for mode in self.modes], dtype=float)
        draft_tokens = [widths[mode] - 1 for mode in self.modes]
        self.mean = _first_guess(depths, drafted, draft_tokens, drafts_a_block)
        free = _first_guess(depths, drafted, [0] * len(depths), drafts_a_block)
        self.prior = _prior_covariance(depths, drafted) + _saturation_covariance(self.mean, free)
        # All costs move together when the machine is busier. That says nothing of their ratios.
        levels = len(depths) * KNOTS
        self.speed = np.kron(np.diag([1, 0]), np.ones((levels, levels)))
        self.covariance = self.prior + SPEED_VARIANCE * self.speed
        self.drift = SPEED_DRIFT * self.speed + FORGETTING * self.prior
        self.noise = FIRST_NOISE
        self.steps = 0
        self.seen: set[int] = set()
        self.timed: set[int] = set()  # The cost of any other depth is still a guess.

    def adopt(self, modes: Sequence[int], mean: np.ndarray, covariance: np.ndarray) -> None:
        """Starts from what a model of these modes has learnt. The prior carries it to others."""
        if list(modes) == self.modes:
            self.mean, self.covariance = mean.copy(), covariance.copy()
            return
        shared = [mode for mode in modes if mode in self.row]
        theirs, ours = (_entries(each, shared) for each in (list(modes), self.modes))
        known = self.covariance[np.ix_(ours, ours)]
        carried = self.covariance[:, ours] @ np.linalg.pinv(known, 1e-9, hermitian=True)
        carried[ours] = np.eye(len(ours))
        self.mean = self.mean + carried @ (mean[theirs] - self.mean[ours])
        self.covariance += carried @ (covariance[np.ix_(theirs, theirs)] - known) @ carried.T

    def features(self, depth: int, requests: float, context: float) -> tuple[list[int], np.ndarray]:
        """The four entries of the state that a cost depends on, and their weights."""
        knot, share = _place(requests)
        first = self.row[depth] * KNOTS + knot
        half = len(self.mean) // 2  # where the slopes begin
        length = _length(context)
        weights = np.array([1 - share, share, (1 - share) * length, share * length])
        return [first, first + 1, half + first, half + first + 1], weights

    def learn(self, timings: Sequence[Timing], steps: int = 0) -> None:
        """`steps` have passed, if not all of them were timed."""
        groups: dict[tuple[int, int], list[Timing]] = {}
        for timing in timings:
            if timing.mode not in self.row:
                continue
            if timing.mode not in self.seen:
                self.seen.add(timing.mode)  # a depth's first step compiles and warms up
            elif timing.seconds > 0:
                self.timed.add(timing.mode)
                groups.setdefault((timing.mode, _place(timing.requests)[0]), []).append(timing)
        for group in groups.values():
            self._update(group)
        steps = max(steps, len(timings)) if timings else 0
        if (self.steps + steps) // DRIFT_EVERY > self.steps // DRIFT_EVERY:
            # Forgetting leads back to the prior, and never past it.
            self.covariance *= 1 - FORGETTING
            self.covariance += self.drift
        self.steps += steps

    def _update(self, group: list[Timing]) -> None:
        """Steps of one depth between two knots count as one observation, at their mean."""
        count = len(group)
        logs = [math.log(timing.seconds) for timing in group]
        requests = math.exp(sum(math.log(timing.requests) for timing in group) / count)
        context = sum(timing.context for timing in group) / count
        entries, weights = self.features(group[0].mode, requests, context)
        column = weights @ self.covariance[entries]
        expected = float(weights @ self.mean[entries])
        doubt = float(weights @ column[entries])

        # A pause or a stray clock reading moves the estimate no more than a slow step does.
        enough = count >= ENOUGH_STEPS
        if enough:
            middle = sorted(logs)[(count - 1) // 2]
            limit = CLIP * math.sqrt(self.noise)
        else:
            middle = expected
            limit = CLIP * math.sqrt(self.noise + doubt)
        errors = [min(max(log - middle, -limit), limit) for log in logs]
        error = sum(errors) / count
        if enough:
            spread = sum((each - error) ** 2 for each in errors) / (count - 1)
            self.noise += NOISE_RATE * (max(spread, LEAST_NOISE) - self.noise)
        error += middle - expected

        variance = doubt + self.noise / count + LEAST_NOISE
        if enough and error**2 > SPEED_JUMP * variance:  # the machine has changed speed
            self.covariance += error**2 * self.speed
            column = weights @ self.covariance[entries]
            variance += error**2
        gain = column / variance
        self.mean += gain * error
        self.covariance -= gain[:, None] * column

    def log_seconds(self, interpolation: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """[depth, size], for the sizes that each depth's `interpolation` was made for."""
        knots = self.mean.reshape(2, len(self.modes), 1, KNOTS)
        level, slope = (knots @ interpolation)[:, :, 0]
        return np.asarray(level + slope * np.log2(1 + contexts / CONTEXT_SCALE))

    def doubt(self, depth: int, other: int, requests: int, context: float) -> float:
        """The variance of the logarithm of the ratio of two depths' costs."""
        return self.doubts(other, requests, context)[self.row[depth]]

    def doubts(self, other: int, requests: int, context: float) -> list[float]:
        """The same for every depth at once, which takes a plan no longer than for one."""
        (knot, *_), weights = self.features(self.modes[0], requests, context)
        pair, weights = slice(knot, knot + 2), weights.reshape(2, 2)
        by_axis = self.covariance.reshape((2, len(self.modes), KNOTS) * 2)
        near = by_axis[:, :, pair, :, :, pair]
        shared = np.einsum("ak,adkbel,bl->de", weights, near, weights).tolist()
        base = self.row[other]
        return [line[row] + shared[base][base] - 2 * line[base] for row, line in enumerate(shared)]

    @staticmethod
    def interpolation(sizes: Sequence[float]) -> np.ndarray:
        matrix = np.zeros((KNOTS, len(sizes)))
        for column, (knot, share) in enumerate(map(_place, sizes)):
            matrix[knot : knot + 2, column] = 1 - share, share
        return matrix
