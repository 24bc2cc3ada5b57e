"""The switch on SGLang's /metrics."""

import time
from dataclasses import replace
from typing import Any

from specdial.runtime.switch import Counters, Switch

PUBLISH_EVERY = 0.5  # seconds


class Metrics:
    def __init__(self, switch: Switch, labels: dict[str, Any]) -> None:
        # SGLang has to set up the folder that processes share before this is imported.
        from prometheus_client import Counter, Gauge

        def gauge(name: str, text: str) -> Any:
            metric = Gauge(f"sglang:specdial_{name}", text, labels, multiprocess_mode="mostrecent")
            return metric.labels(**labels)

        self.switch, self.published, self.due = switch, Counters(), 0.0
        self.speculating = gauge("speculating", "1 if the last decode step speculated, else 0.")
        self.depth = gauge("depth", "The draft depth of the last decode step.")
        self.length = gauge("accept_length", "Tokens for each request in recent speculative steps.")
        self.gain = gauge("estimated_gain", "Estimated throughput over plain decoding's.")
        steps = Counter("sglang:specdial_steps_total", "Decode steps by mode.", [*labels, "mode"])
        switches = Counter("sglang:specdial_switches_total", "Changes between on and off.", labels)
        self.totals = {
            "speculative_steps": steps.labels(**labels, mode="speculative"),
            "plain_steps": steps.labels(**labels, mode="plain"),
            "switches": switches.labels(**labels),
        }

    def publish(self, going_idle: bool) -> None:
        if not going_idle and time.monotonic() < self.due:
            return
        now, before = replace(self.switch.counters), self.published
        self.published, self.due = now, time.monotonic() + PUBLISH_EVERY
        for name, counter in self.totals.items():
            counter.inc(getattr(now, name) - getattr(before, name))
        self.speculating.set(self.switch.decision.depth > 0)
        self.depth.set(self.switch.decision.depth)
        if verified := now.verified_requests - before.verified_requests:
            self.length.set(1 + (now.accepted_tokens - before.accepted_tokens) / verified)
        if (gain := self.switch.estimated_gain()) is not None:
            self.gain.set(gain)
