"""Progress on standard error: one line that is rewritten on a terminal, a few lines in a log."""

import sys
import time
from collections import Counter
from collections.abc import Hashable, Mapping

LOG_EVERY = 30  # seconds


def say(text: str) -> None:
    print("\r\033[K" * sys.stderr.isatty() + text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, planned: Mapping[Hashable, float], rounds: int) -> None:
        """`planned` has the seconds that each kind of burst should take, until one has run."""
        self.planned, self.rounds, self.logged = planned, rounds, 0.0
        self.done: Counter[Hashable] = Counter()
        self.spent = dict.fromkeys(planned, 0.0)
        self.moment = time.monotonic()

    def seconds_left(self) -> float:
        return sum(
            (self.spent[kind] / self.done[kind] if self.done[kind] else seconds)
            * (self.rounds - self.done[kind])
            for kind, seconds in self.planned.items()
        )

    def advance(self, kind: Hashable, label: str) -> None:
        before, self.moment = self.moment, time.monotonic()
        self.done[kind] += 1
        self.spent[kind] += self.moment - before
        minutes, seconds = divmod(round(self.seconds_left()), 60)
        count = f"{self.done.total()}/{len(self.planned) * self.rounds}"
        line = f"[{count}, {minutes}:{seconds:02} left] {label}"
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)
        elif self.moment > self.logged + LOG_EVERY:
            self.logged = self.moment
            say(line)
