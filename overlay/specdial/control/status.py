"""The status of one scheduler, as `/server_info` gives it. docs/operating.md explains it."""

from dataclasses import dataclass
from typing import Any, TypedDict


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
    lookup_accepted_tokens: int = 0  # the part of those that lookup proposed
    caught_up_tokens: int = 0
    fill_graph_steps: int = 0


class Counts(TypedDict):
    """The fields of `Counters`."""

    speculative_steps: int
    plain_steps: int
    switches: int
    draft_forwards: int
    filled_tokens: int
    plain_graph_steps: int
    verified_requests: int
    accepted_tokens: int
    lookup_accepted_tokens: int
    caught_up_tokens: int
    fill_graph_steps: int


class Times(TypedDict):
    decode_seconds: float
    seconds_saved_over_plain: float | None
    seconds_saved_over_always_on: float | None


class SwitchStatus(Counts, Times):
    threshold: int | str | None
    resume_threshold: int | None
    schedule: str | None
    lookup: bool
    speculating: bool
    depth: int
    reason: str
    requests: int
    held_back: str | None
    estimated_gain: float | None


class Status(SwitchStatus):
    dp_rank: int
    release: str
    version: str
    method: str
    worker: str
    off_step: str
    draft_upkeep: str
    draft_upkeep_reason: str | None
    self_check: str | None
    auto_state: str | None
    on_threshold: int
    idle: bool


def by_rank(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """SGLang lists its `internal_states` in the order in which the ranks answered."""
    return sorted(states, key=lambda state: state.get("specdial", {}).get("dp_rank", 0))
