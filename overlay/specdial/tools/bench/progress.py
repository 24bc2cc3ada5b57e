"""The progress of a whole run on standard error: a bar on a terminal, a few lines in a log."""

import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from specdial import tables

LOG_EVERY = 30  # seconds


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Steps(NamedTuple):
    """Of one kind, such as the bursts at one load."""

    number: int
    seconds: float  # a guess for each, until one has run


class Progress:
    def __init__(self, planned: Mapping[Hashable, Steps]) -> None:
        self.planned = dict(planned)
        self.done: Counter[Hashable] = Counter()
        self.spent: dict[Hashable, float] = defaultdict(float)
        self.moment = time.monotonic()  # when the last step ended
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
        for kind, (number, guess) in self.planned.items():
            each = self.spent[kind] / self.done[kind] if self.done[kind] else guess
            left += each * max(number - self.done[kind], 0)
        return left

    def announce(self, label: str) -> None:
        """Of something that takes long, as it begins."""
        self._show(label, urgent=True)

    def advance(self, kind: Hashable, label: str) -> float:
        """A step has ended. Returns the seconds that it took."""
        now = time.monotonic()
        seconds, self.moment = now - self.moment, now
        self.done[kind] += 1
        self.spent[kind] += seconds
        self._show(label, urgent=False)
        return seconds

    def _show(self, label: str, urgent: bool) -> None:
        total = sum(steps.number for steps in self.planned.values())
        spent, left = sum(self.spent.values()), self.seconds_left()
        minutes, seconds = divmod(round(left), 60)
        line = f"[{self.done.total()}/{total}, {minutes}:{seconds:02} left] {label}"
        if self._bar:
            self._bar(spent / (spent + left) if left else 1, line)
        elif urgent or time.monotonic() > self.logged + LOG_EVERY:
            self.logged = time.monotonic()
            say(line)
