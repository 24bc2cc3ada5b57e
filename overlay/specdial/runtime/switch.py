"""One scheduler's switch: asks the policy about each step, and keeps the status."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from specdial.control.policy import Decision, ThresholdPolicy
from specdial.control.settings import MAX_BATCH, Settings, SettingsError, flag


class Load(NamedTuple):
    """What a step is decided from. Under DP attention, the largest of each field over all ranks."""

    running: int  # requests that are decoding
    total: int  # those, and the ones that this prefill admits
    unverifiable: int = 0  # 1 + an index into UNVERIFIABLE, or 0


# What a verify step would honour only roughly, or not at all. Which apply depends on the worker.
UNVERIFIABLE = (
    "min_p",
    "penalties",
    "min_new_tokens",
    "sampling_seed",
    "custom_logit_processor",
    "return_logprob",
    "return_hidden_states",
)
HIDDEN_STATES = len(UNVERIFIABLE)  # the largest code, so it is never hidden by another


@dataclass
class Counters:
    speculative_steps: int = 0
    plain_steps: int = 0
    switches: int = 0
    draft_forwards: int = 0
    filled_tokens: int = 0
    plain_graph_steps: int = 0
    verified_requests: int = 0  # the sum of the batch sizes of speculative steps
    accepted_tokens: int = 0


class Switch:
    def __init__(
        self, settings: Settings, graph_ceiling: int | None, facts: dict[str, Any]
    ) -> None:
        """`graph_ceiling` is None without graphs. `facts` are the fixed status fields."""
        self.graph_ceiling, self.facts = graph_ceiling, facts
        self.counters = Counters()
        self.decision = Decision(settings.threshold > 0, "no decode step yet")
        self.requests = 0
        self._use(settings)

    def _use(self, settings: Settings) -> None:
        self.settings = settings
        self.policy = ThresholdPolicy(settings.threshold, settings.resume)

    def decode(self, load: Load) -> bool:
        """Whether this decode step speculates."""
        decision = self.policy.decode(load.running)
        if decision.speculate and load.unverifiable:
            name = UNVERIFIABLE[load.unverifiable - 1]
            decision = Decision(False, f"a request uses {name}, which verify cannot honour exactly")
        counters = self.counters
        counters.switches += decision.speculate != self.decision.speculate
        counters.speculative_steps += decision.speculate
        counters.plain_steps += not decision.speculate
        self.decision, self.requests = decision, load.running
        return decision.speculate

    def prefill(self, load: Load) -> bool:
        """Whether this prefill runs the draft."""
        return (
            self.policy.prefill(load.running, load.total - load.running) and not load.unverifiable
        )

    def checked(self, changes: Mapping[str, object]) -> Settings:
        """The settings after a live change, which is not made yet. Raises SettingsError."""
        settings = self.settings.updated(changes)
        if self.graph_ceiling is not None and settings.threshold > self.graph_ceiling:
            raise SettingsError(
                f"Speculative graphs were captured for up to {self.graph_ceiling} requests. "
                f"Stay within that, or restart with {flag(MAX_BATCH)} {settings.threshold}."
            )
        return settings

    def update(self, changes: Mapping[str, object]) -> None:
        self._use(self.checked(changes))

    def status(self) -> dict[str, Any]:
        return {
            **self.facts,
            "threshold": self.policy.threshold,
            "resume_threshold": self.policy.resume,
            "speculating": self.decision.speculate,
            "reason": self.decision.reason,
            "requests": self.requests,
            **asdict(self.counters),
        }
