"""What `auto` has decided, as a table that every rank follows, so that ranks cannot disagree."""

import bisect
import math
from typing import NamedTuple

from specdial.control.arrears import Arrears
from specdial.control.lookup_yields import Stretch
from specdial.control.modes import FIRST_TRUST, depth_of, describe, drafted_of
from specdial.control.policy import Decision, decided
from specdial.control.reach import ANY_BATCH, Reach, round_sizes
from specdial.control.settings import Schedule

PLAN_EVERY = 8  # decode steps between two plans, while anything changes
NO_TRIAL = -1  # in place of a trial's depth, since a plan holds whole numbers only
# A trial is dropped if the batch has moved outside these multiples of the size that it was priced
# for. The upper one is tighter, since a larger batch costs more than was paid.
TRIAL_SHRUNK = 0.5
TRIAL_GROWN = 1.25
# A plan has one depth for each range of batch sizes. These are the ranges' upper ends.
SIZES = round_sizes(4, 1024)


class Plan(NamedTuple):
    """Whole numbers only, so that it survives being sent between ranks."""

    modes: list[int]  # for each of SIZES
    gains: list[int]  # estimated over plain, in percent
    trial_mode: int = NO_TRIAL  # to try once, on the next step
    requests: int = 0  # The trial and the modes for stretches hold for a batch of about this size.
    catch_up: int = 0  # a draft model's cost for a token, in millionths of a plain step
    rest: int = PLAN_EVERY  # steps until the next plan, unless the load moves
    held: int = 0  # a bit for each of SIZES, set where a ceiling keeps a faster depth away
    measured: int = 0  # a bit for each of SIZES, set where steps have been timed
    busiest: int = 0  # the largest batch that has been timed
    compared: int = 0  # a bit for each of SIZES, set where its depth and plain have been timed
    trust: int = FIRST_TRUST  # the shortest match that replaces the draft's guesses
    copying_mode: int = 0  # in place of the table's in such a stretch, unless it is 0
    new_mode: int = 0

    def encode(self) -> list[int]:
        return [*self.modes, *self.gains, *self[2:]]

    @classmethod
    def decode(cls, numbers: list[int]) -> "Plan":
        count = len(SIZES)
        return cls(numbers[:count], numbers[count : 2 * count], *numbers[2 * count :])


def range_of(requests: int) -> int:
    return min(bisect.bisect_left(SIZES, requests), len(SIZES) - 1)


class AutoPolicy:
    def __init__(self, plan: Plan, ceiling: float = math.inf, reach: Reach = ANY_BATCH) -> None:
        self.ceiling = ceiling
        self.limits = reach.limits
        self.trials = 0
        self.stretch = Stretch.MIXED
        self._trying = NO_TRIAL  # the depth of the step just chosen, if that is a trial
        self._put_off = NO_TRIAL
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        self.plan = plan
        self._trial_mode = plan.trial_mode
        self._usual: dict[int, Decision] = {}  # by requests

    def see(self, stretch: Stretch) -> None:
        if stretch != self.stretch:
            self.stretch, self._usual = stretch, {}

    def decode(self, requests: int) -> Decision:
        no_trial = self._trial_mode == self._put_off == self._trying == NO_TRIAL
        if no_trial and requests in self._usual:  # as on most steps
            return self._usual[requests]
        trial = self._trial_mode if self._put_off == NO_TRIAL else self._put_off
        self._trial_mode = self._trying = self._put_off = NO_TRIAL
        if requests > self.ceiling:
            return decided(0, "batch of {} is above the largest speculative graph", requests)
        priced = self.plan.requests
        most = min(priced * TRIAL_GROWN, self.limits.get(depth_of(trial), math.inf))
        if trial != NO_TRIAL and priced * TRIAL_SHRUNK <= requests <= most:
            self.trials += 1
            self._trying = trial
            return Decision(
                trial, f"auto is trying depth {describe(trial)} at a batch of {requests}"
            )
        if requests not in self._usual:
            self._usual[requests] = self._planned(requests)
        return self._usual[requests]

    @property
    def trying(self) -> bool:
        """Whether the step just chosen is a trial."""
        return self._trying != NO_TRIAL

    def _planned(self, requests: int) -> Decision:
        index = range_of(requests)
        mode = usual = self.plan.modes[index]
        if mode and index == range_of(self.plan.requests):
            own = {Stretch.COPYING: self.plan.copying_mode, Stretch.NEW: self.plan.new_mode}
            mode = own.get(self.stretch) or usual
        depth = depth_of(mode)
        if requests > self.limits.get(depth, math.inf):  # the last range has no upper end
            return Decision(0, f"batch of {requests} is too large for depth {depth}")
        if mode != usual:
            text = "repeated" if self.stretch is Stretch.COPYING else "new"
            return Decision(mode, f"auto expects most from depth {describe(mode)} on {text} text")
        if depth:
            known = self.plan.compared >> index & 1
            gain = f"{self.plan.gains[index] / 100}x plain" if known else "most"
            return Decision(
                mode, f"auto expects {gain} from depth {describe(mode)} at a batch of {requests}"
            )
        return Decision(0, f"auto expects no depth to beat plain at a batch of {requests}")

    def affords(self, owed: Arrears, requests: int) -> bool:
        """Whether the speculation just chosen saves these requests more than catching up costs."""
        saved = owed.ahead / max(requests, 1) * (1 - 100 / self.plan.gains[range_of(requests)])
        return self._trying > 0 or owed.behind * self.plan.catch_up <= 1e6 * saved

    def put_off_trial(self) -> None:
        """If the step just chosen was a trial, the next one is instead."""
        self._put_off = self._trying
        if self._trying != NO_TRIAL:
            self.trials -= 1

    def prefill(self, running: int, admitted: int) -> bool:
        requests = running + admitted
        return requests <= self.ceiling and drafted_of(self.plan.modes[range_of(requests)]) > 0

    def held_back(self, requests: int) -> bool:
        """Whether a depth that cannot run at this size is expected to be faster."""
        return bool(self.plan.held >> range_of(requests) & 1)

    def schedule(self) -> Schedule:
        """What has been measured, in the form of --speculative-batch-schedule."""
        entries: list[tuple[float, int]] = []
        for index, (size, depth) in enumerate(
            zip(SIZES, map(drafted_of, self.plan.modes), strict=True)
        ):
            if not self.plan.measured >> index & 1:
                continue
            if entries and entries[-1][1] == depth:
                entries.pop()
            end = min(math.inf if size == SIZES[-1] else size, self.plan.busiest)
            entries.append((min(end, self.ceiling) if depth else end, depth))
        return tuple(entries)
