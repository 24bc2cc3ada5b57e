"""Progress on standard error: a bar on a terminal, a few lines in a log."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from specdial import tables

LOG_EVERY = 30  # seconds


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, planned: Mapping[Hashable, float], rounds: int) -> None:
        """`planned` has the seconds that each kind of burst should take, until one has run."""
        self.planned = planned
        self.rounds = rounds
        self.done: Counter[Hashable] = Counter()
        self.spent = dict.fromkeys(planned, 0.0)
        self.moment = time.monotonic()  # when the last burst ended
        self.logged = 0.0  # when the last line was logged
        self._bar: tables.ShowProgress | None = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """In this block a terminal gets a bar in place of the log's lines."""
        bar = tables.progress_bar() if sys.stderr.isatty() else contextlib.nullcontext()
        try:
            with bar as self._bar:
                yield
        finally:
            self._bar = None

    def seconds_left(self) -> float:
        left = 0.0
        for kind, planned in self.planned.items():
            each = self.spent[kind] / self.done[kind] if self.done[kind] else planned
            left += each * (self.rounds - self.done[kind])
        return left

    def advance(self, kind: Hashable, label: str) -> None:
        now = time.monotonic()
        self.done[kind] += 1
        self.spent[kind] += now - self.moment
        self.moment = now
        done = self.done.total()
        total = len(self.planned) * self.rounds
        minutes, seconds = divmod(round(self.seconds_left()), 60)
        line = f"[{done}/{total}, {minutes}:{seconds:02} left] {label}"
        if self._bar:
            self._bar(done / total, line)
        elif now > self.logged + LOG_EVERY:
            self.logged = now
            say(line)
