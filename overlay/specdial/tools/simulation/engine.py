"""One simulated server: a policy, a profile and a trace.

Tokens and time are counted at their expected values, so that scores have no noise of their own.
The policy sees only noisy times and randomly drawn acceptances.
"""

import functools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from specdial.control.costs import Timing
from specdial.control.load import Load
from specdial.control.modes import LONGEST_MATCH, drafted_of
from specdial.control.policy import ThresholdPolicy
from specdial.control.switch import Switch
from specdial.tools.simulation.profiles import Profile, accept_length
from specdial.tools.simulation.server import Server, auto_depth, fixed_seconds
from specdial.tools.simulation.text import Text
from specdial.tools.simulation.traces import Trace

PLAIN_STEPS = 10_000  # a run lasts as long as plain decoding takes for this many
PREFILL_CHANCE, PAUSE_CHANCE = 0.1, 0.002  # a step before a prefill has no timing


@dataclass
class World:
    profile: Profile
    trace: Trace
    noise: float = 0.2
    seed: int = 0
    duration: float = 0
    # By step number, in place of the profile's.
    acceptance: Callable[[int], float] | None = None
    lookup: bool = True  # or else the launch turns it off. The oracle keeps it.

    def __post_init__(self) -> None:
        self.server = Server(self.profile, lookup=self.lookup)
        self.depths = sorted(self.server.widths.keys() - self.server.plan.wide)
        usual = Server(self.profile)
        self.text = usual.text(self.seed)
        self.lookup_modes = usual.switch().modes if self.profile.repeats else []
        self.seconds = functools.cache(self.server.seconds)
        self.tokens = functools.cache(accept_length)
        self.best_rate = functools.cache(self._best_rate)
        self.moments = [self.load((index + 0.5) / 2000) for index in range(2000)]
        if not self.duration:
            rates = [1 / self.seconds(0, *moment) for moment in self.moments]
            self.duration = PLAIN_STEPS * len(rates) / sum(rates)

    def load(self, share: float) -> tuple[int, float]:
        low, high = self.profile.contexts
        sweep = round(64 * (1 - abs(2 * (3 * share % 1) - 1))) / 64
        return self.trace(share), low * (high / low) ** sweep

    def rate(self, depth: int, requests: int, context: float, acceptance: float) -> float:
        """Of a server that is launched for this depth alone."""
        seconds = fixed_seconds(self.profile, depth, requests, context)
        return requests * self.tokens(acceptance, depth) / seconds

    def _best_rate(self, requests: int, context: float, acceptance: float) -> float:
        """The oracle's. It knows the costs, may use every depth, and pays nothing to switch."""
        depths = range(auto_depth(self.profile) + 1)
        drafting = (self.rate(depth, requests, context, acceptance) for depth in depths)
        looking_up = (
            self.text.tokens(mode, LONGEST_MATCH, acceptance)
            * (requests / fixed_seconds(self.profile, mode, requests, context))
            for mode in self.lookup_modes
        )
        return max((*drafting, *looking_up))

    def best_depth_score(self) -> float:
        """Of the one depth that is best over the whole run."""
        chance, moments = self.profile.acceptance, Counter(self.moments).items()
        totals = (
            sum(n * self.rate(depth, *at, chance) for at, n in moments)
            for depth in range(auto_depth(self.profile) + 1)
        )
        return max(totals) / sum(n * self.best_rate(*at, chance) for at, n in moments)

    def threshold_score(self, threshold: int) -> float:
        """A threshold has no state and no cost of its own, so it needs no run."""
        policy, chance = ThresholdPolicy(self.profile.depth, threshold), self.profile.acceptance
        moments = Counter(self.moments).items()
        ours = sum(n * self.rate(policy.decode(at[0]).depth, *at, chance) for at, n in moments)
        return ours / sum(n * self.best_rate(*at, chance) for at, n in moments)


@dataclass
class Outcome:
    tokens: float = 0
    oracle_tokens: float = 0
    seconds: float = 0
    trial_seconds: float = 0
    steps: list[tuple[int, int, float]] = field(default_factory=list)  # mode, requests, context
    yields: list[float] = field(default_factory=list)  # the tokens of each of them
    ends: list[float] = field(default_factory=list)  # when each of them ended

    @property
    def score(self) -> float:
        """Over what the oracle makes in the same time."""
        return self.tokens / self.oracle_tokens


class AcceptanceOnly:
    """Follows the accept length and never looks at a clock, as SGLang's adaptive mode does."""

    def __init__(self, depths: list[int]) -> None:
        self.depths, self.mean = depths[1:], float(depths[-1])

    def depth(self) -> int:
        return min(self.depths, key=lambda depth: abs(depth - self.mean - 1))

    def observe(self, accepted: list[int]) -> None:
        self.mean += 0.2 * (sum(accepted) / len(accepted) - self.mean)


def measured(seconds: float, noise: float, rng: random.Random) -> float:
    """What a clock reads for a step that takes this long."""
    reading = seconds * max(rng.gauss(1, noise), 0.05)
    return reading + (rng.uniform(0.1, 30) if rng.random() < PAUSE_CHANCE else 0)


def simulate(
    world: World, by_acceptance: bool = False, steps: float = math.inf, switch: Switch | None = None
) -> Outcome:
    """Runs `auto`, afresh or in this `switch`, or the controller that looks only at acceptance."""
    rng = random.Random(world.seed)
    switch = switch or world.server.switch()
    learner, policy = switch.learner, switch.auto
    assert policy is not None
    text = Text(world.profile.repeats, bool(switch.lookups) and not by_acceptance, world.seed)
    other, outcome, previous = AcceptanceOnly(world.depths), Outcome(), 1
    learner.replay = lambda *args: text.replay(switch.requests, *args)
    while outcome.seconds < world.duration and len(outcome.steps) < steps:
        requests, context = world.load(outcome.seconds / world.duration)
        if not requests:
            outcome.seconds += world.duration / 2000
            continue
        trials = policy.trials
        mode = other.depth() if by_acceptance else switch.decode(Load(requests, requests))
        chance = (
            world.acceptance(len(outcome.steps)) if world.acceptance else world.profile.acceptance
        )
        if by_acceptance:
            seconds = fixed_seconds(world.profile, mode, requests, context)
        else:
            seconds = world.seconds(mode, requests, context)

        trust = switch.trust
        if mode:
            accepted, guesses = text.verify_alike(mode, trust, chance, requests)
            if by_acceptance:
                other.observe(accepted)
            else:
                switch.verified(mode, accepted, guesses, trust)
        if not by_acceptance and rng.random() > PREFILL_CHANCE and learner.timed:
            reading = measured(seconds, world.noise, rng)
            learner.timings.append(Timing(mode, requests, context, reading))

        seconds += world.server.resume_seconds if drafted_of(mode) and not previous else 0
        tokens = requests * text.tokens(mode, trust, chance)
        outcome.tokens += tokens
        outcome.oracle_tokens += seconds * world.best_rate(requests, context, chance)
        outcome.seconds += seconds
        outcome.trial_seconds += seconds * (policy.trials - trials)
        outcome.steps.append((mode, requests, context))
        outcome.yields.append(tokens)
        outcome.ends.append(outcome.seconds)
        previous = drafted_of(mode)
    return outcome


def recovery_steps(profile: Profile, requests: int, noise: float, seed: int) -> tuple[int, int]:
    """Steps after acceptance drops to 0.05, and after it returns, until `auto` has recovered:
    until its next 100 steps reach 95% of the oracle's rate."""
    phase, window = 1500, 100

    def acceptance(step: int) -> float:
        return 0.05 if phase <= step < 2 * phase else profile.acceptance

    world = World(profile, lambda _: requests, noise, seed, math.inf, acceptance)
    outcome = simulate(world, steps=3 * phase)

    def recovered(start: int) -> int:
        chance, run = acceptance(start), outcome.steps[start : start + phase]
        best = world.best_rate(*run[0][1:], chance)
        tokens = np.convolve(outcome.yields[start : start + phase], [1] * window, "valid")
        seconds = np.convolve([world.seconds(*step) for step in run], [1] * window, "valid")
        good = np.flatnonzero(tokens / seconds >= 0.95 * best)
        return int(good[0]) if len(good) else phase

    return recovered(phase), recovered(2 * phase)
