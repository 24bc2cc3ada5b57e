"""The switch on SGLang's /metrics. A step only counts; the counts are copied here once a second."""

import math
import time
from collections.abc import Iterator
from typing import Any

from specdial.control import ledger
from specdial.control.acceptance import RecentLength
from specdial.control.settings import THRESHOLD, format_schedule
from specdial.control.switch import Switch

PUBLISH_EVERY = 1.0  # seconds
PREFIX = "sglang:specdial_"

COUNTERS = {
    "steps_total": "Decode steps by mode.",
    "switches_total": "Changes between on and off.",
    "verified_requests_total": "Requests in speculative steps, summed over those steps.",
    "accepted_tokens_total": "Draft tokens that were accepted.",
    "lookup_accepted_tokens_total": "The part of the accepted tokens that lookup proposed.",
    "decode_steps_total": "Decode steps by draft depth, and the reason for that depth.",
    "decode_seconds_total": "Seconds in decode steps by draft depth, and the reason for it.",
    "saved_seconds_total": "Estimated seconds saved, in steps that beat plain or always-on.",
    "lost_seconds_total": "Estimated seconds lost, in steps that plain or always-on would beat.",
    "compared_seconds_total": "Seconds in the steps that those two estimates cover.",
    "setting_changes_total": "Live changes of the setting.",
}
GAUGES = {
    "speculating": "1 if the last decode step speculated, else 0.",
    "depth": "The draft depth of the last decode step.",
    "accept_length": "Tokens for each request in recent speculative steps.",
    "estimated_gain": "Estimated throughput over plain decoding's. NaN while unknown.",
    "setting": "1 for the threshold, auto or schedule that is in force, and 0 for earlier ones.",
    "self_check": "1 for the result of the self-check: passed, partial, skipped or dropped.",
}

Labels = tuple[tuple[str, object], ...]  # a series' own, beside those of SGLang's scheduler
Sample = tuple[str, Labels, float]  # a name, its labels and its value


class Metrics:
    def __init__(self, switch: Switch, labels: dict[str, Any]) -> None:
        self.switch = switch
        self.labels = labels
        self.verdict: str | None = None  # of the self-check, once that has run
        self.due = 0.0
        self.length = RecentLength()
        self.settings: set[str] = set()  # a series of several processes cannot be removed
        self.families: dict[str, Any] = {}
        self.series: dict[tuple[str, Labels], Any] = {}
        self.published: dict[tuple[str, Labels], float] = {}
        # A rate misses the first increase of a series that was never scraped at 0.
        for depth in switch.verifies:
            for reason in (*ledger.AT_ANY_DEPTH, *(() if depth else ledger.ONLY_OFF)):
                self._write_all(_spending(depth, reason, ledger.Spent()))
        self.publish(going_idle=True)

    def publish(self, going_idle: bool) -> None:
        if not going_idle and time.monotonic() < self.due:
            return
        self.due = time.monotonic() + PUBLISH_EVERY
        self.switch.ledger.settle()
        self._write_all(self._counts())
        self._write_all(self._states())

    def _counts(self) -> Iterator[Sample]:
        counters, books = self.switch.counters, self.switch.ledger
        yield "steps_total", (("mode", "speculative"),), counters.speculative_steps
        yield "steps_total", (("mode", "plain"),), counters.plain_steps
        yield "switches_total", (), counters.switches
        yield "verified_requests_total", (), counters.verified_requests
        yield "accepted_tokens_total", (), counters.accepted_tokens
        yield "lookup_accepted_tokens_total", (), counters.lookup_accepted_tokens
        yield "setting_changes_total", (), self.switch.changes
        for (depth, reason), spent in books.spent.items():
            yield from _spending(depth, reason, spent)
        for saving in books.savings:
            labels = (("over", saving.rival),)
            yield "saved_seconds_total", labels, saving.saved
            yield "lost_seconds_total", labels, saving.lost
            yield "compared_seconds_total", labels, saving.compared

    def _states(self) -> Iterator[Sample]:
        switch, counters = self.switch, self.switch.counters
        yield "speculating", (), switch.last_depth > 0
        yield "depth", (), switch.last_depth
        yield (
            "accept_length",
            (),
            self.length.at(counters.verified_requests, counters.accepted_tokens),
        )
        gain = switch.estimated_gain()
        if gain is not None or "estimated_gain" in self.families:
            yield "estimated_gain", (), math.nan if gain is None else gain
        setting = format_schedule(switch.settings.schedule) or str(
            switch.settings.values()[THRESHOLD]
        )
        self.settings.add(setting)
        for each in self.settings:
            yield "setting", (("setting", each),), each == setting
        if verdict := self.verdict:
            for result in ("passed", "partial", "skipped", "dropped"):
                yield "self_check", (("result", result),), verdict.startswith(result)

    def _write_all(self, samples: Iterator[Sample]) -> None:
        for name, labels, value in samples:
            key = name, labels
            before = self.published.get(key)
            if value == before:
                continue
            if before is None:
                self.series[key] = self._new_series(name, labels)
            if name in COUNTERS:
                self.series[key].inc(value - (before or 0))
            else:
                self.series[key].set(value)
            self.published[key] = value

    def _new_series(self, name: str, own: Labels) -> Any:
        # SGLang has to set up the folder that processes share before this is imported.
        from prometheus_client import Counter, Gauge

        labels = {**self.labels, **dict(own)}
        if name not in self.families and name in COUNTERS:
            self.families[name] = Counter(PREFIX + name, COUNTERS[name], labels)
        elif name not in self.families:
            text = GAUGES[name]
            self.families[name] = Gauge(PREFIX + name, text, labels, multiprocess_mode="mostrecent")
        return self.families[name].labels(**labels)


def _spending(depth: int, reason: str, spent: ledger.Spent) -> Iterator[Sample]:
    labels = (("depth", depth), ("reason", reason))
    yield "decode_steps_total", labels, spent.steps
    yield "decode_seconds_total", labels, spent.seconds
