"""Where decode time goes, by depth and reason, and what plain and always-on would have taken.

A step lasts from the result before it to its own, on the host's clock. That needs no event on the
device, and still follows it, since a result is processed once the device has finished it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specdial.control.modes import depth_of
from specdial.control.status import Times

# Why a step has its depth. These are the values of the metrics' `reason` label.
BY_THRESHOLD, BY_SCHEDULE, BY_AUTO, TRIAL = "threshold", "schedule", "auto", "trial"
CEILING, CATCHING_UP, UNVERIFIED, DECLINED = "ceiling", "catch_up", "unverifiable", "declined"
BY_BENCH = "bench"
AT_ANY_DEPTH = (BY_THRESHOLD, BY_SCHEDULE, BY_AUTO, TRIAL, BY_BENCH)
ONLY_OFF = (CEILING, CATCHING_UP, UNVERIFIED, DECLINED)
NOT_CHOSEN = (UNVERIFIED, DECLINED, BY_BENCH)  # The operator's setting had no say in these.

PLAIN, ALWAYS_ON = "plain", "always_on"
MOST_UNVALUED = 0.05  # A total that leaves out more of its time than this share is unknown.
SETTLE_EVERY = 1.0  # seconds, so that steps are valued by the estimates of their own time
PAUSE = 0.25  # seconds without a result. A step that is launched after that starts at its launch.

# Takes a mode, a batch size, a rival and the tokens that a request got from a step, if they were
# counted. Returns the rival's time for them, as a multiple of the step's, or None if unknown.
Compare = Callable[[int, int, str, float | None], float | None]


@dataclass(slots=True)
class Spent:
    steps: int = 0
    seconds: float = 0.0
    verified: int = 0  # requests
    accepted: int = 0  # guesses

    def add(self, other: "Spent") -> None:
        self.steps += other.steps
        self.seconds += other.seconds
        self.verified += other.verified
        self.accepted += other.accepted

    @property
    def tokens(self) -> float | None:
        """For each request and step. An off step has no verify, and nor has an idle DP rank."""
        return 1 + self.accepted / self.verified if self.verified else None


class Saving:
    """Over one rival, in seconds."""

    def __init__(self, rival: str, compare: Compare) -> None:
        self.rival = rival
        self.compare = compare
        # Gains and losses are apart, since a counter of Prometheus cannot fall.
        self.compared = self.saved = self.lost = 0.0
        # Steps wait here, by mode and batch size, until both they and the rival have been timed.
        self.unvalued: dict[tuple[int, int], Spent] = defaultdict(Spent)

    def settle(self) -> None:
        for (mode, requests), spent in list(self.unvalued.items()):
            if (ratio := self.compare(mode, requests, self.rival, spent.tokens)) is not None:
                seconds = self.unvalued.pop((mode, requests)).seconds
                self.compared += seconds
                self.saved += seconds * max(ratio - 1, 0)
                self.lost += seconds * max(1 - ratio, 0)

    @property
    def unvalued_seconds(self) -> float:
        return sum(spent.seconds for spent in self.unvalued.values())

    def total(self) -> float | None:
        """Since start-up, or None if that is not known."""
        if self.unvalued_seconds >= MOST_UNVALUED * self.compared:
            return None
        return round(self.saved - self.lost, 3)


class Ledger:
    def __init__(self, compare: Compare, now: Callable[[], float] = time.perf_counter) -> None:
        self.compare = compare
        self.now = now
        self.spent: dict[tuple[int, str], Spent] = defaultdict(Spent)  # by depth and reason
        self.savings = [Saving(rival, compare) for rival in (PLAIN, ALWAYS_ON)]
        self._unsettled: dict[tuple[int, str, int], Spent] = defaultdict(Spent)
        self._since = self._due = now()
        self._last_seconds = 0.0

    def launched(self) -> None:
        """A decode step has been decided."""
        now = self.now()
        if now - self._since > PAUSE + self._last_seconds:
            self._since = now

    def prefilled(self) -> None:
        self._since = self.now()

    def decoded(
        self,
        mode: int,
        reason: str,
        requests: int,
        behind_prefill: bool = False,
        accepted: Sequence[int] = (),
    ) -> None:
        """A result that waited for the launch of a prefill is timed as the step before it."""
        now = self.now()
        if not behind_prefill:
            self._last_seconds = now - self._since
        spent = self._unsettled[mode, reason, requests]
        spent.steps += 1
        spent.seconds += self._last_seconds
        if accepted:
            spent.verified += len(accepted)
            spent.accepted += sum(accepted)
        self._since = now
        if now >= self._due:
            self.settle()

    def settle(self) -> None:
        """Adds the latest steps to `spent` and `savings`."""
        for (mode, reason, requests), spent in self._unsettled.items():
            self.spent[depth_of(mode), reason].add(spent)
            if reason not in NOT_CHOSEN:
                for saving in self.savings:
                    saving.unvalued[mode, requests].add(spent)
        for saving in self.savings:
            saving.settle()
        self._unsettled.clear()
        self._due = self.now() + SETTLE_EVERY

    def status(self) -> Times:
        self.settle()
        plain, always_on = self.savings
        return {
            "decode_seconds": round(sum(spent.seconds for spent in self.spent.values()), 3),
            "seconds_saved_over_plain": plain.total(),
            "seconds_saved_over_always_on": always_on.total(),
        }
