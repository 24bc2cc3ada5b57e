"""A setting as people give it and as a status reports it, whether over HTTP or from an engine."""

from collections.abc import Mapping
from typing import Any, Final, Literal

from specdial.control.settings import (
    AUTO,
    LIVE_FIELDS,
    THRESHOLD,
    Settings,
    SettingsError,
    flag,
    parse_schedule,
)
from specdial.control.status import Status, by_rank
from specdial.errors import SpecdialError
from specdial.numbers import whole_number
from specdial.quoting import shown

# DP ranks that each hear of a change alone make it a step later, once all of them have it.
CONFIRM_SECONDS, CONFIRM_EVERY = 5.0, 0.1
ON: Final = "on"

Wanted = Settings | Literal["on"]  # What `on` comes to depends on the server.


def parse(value: object, resume: int | None = None) -> Wanted:
    """A threshold, `auto`, `off`, `on`, or a schedule as text or as a mapping."""
    threshold = whole_number(value)
    if threshold is not None:
        return Settings(threshold, None if resume is None else _resume(resume, threshold))
    if resume is not None:
        raise SpecdialError("Only a threshold has a resume threshold. Leave that out.")
    words: dict[str, Wanted] = {AUTO: Settings(auto=True), "off": Settings(0), ON: ON}
    if named := words.get(str(value).strip().lower()):
        return named
    if ":" not in str(value):
        raise SpecdialError(
            f"{value!r:.40} is not a setting. Give a threshold such as 8, auto, off, on, "
            "or a schedule such as 4:3,16:1."
        )
    try:
        return Settings(schedule=parse_schedule(value))
    except SettingsError as error:
        raise SpecdialError(str(error)) from None


def _resume(value: object, threshold: int) -> int:
    resume = whole_number(value)
    if resume is None:
        raise SpecdialError(f"resume must be a whole number of requests, not {shown(value)}.")
    if resume > threshold:
        raise SpecdialError(f"Resume at {threshold} requests or fewer, not at {resume}.")
    return resume


def resolved(wanted: Wanted, ranks: list[Status]) -> Settings:
    """For the server that has these ranks."""
    if isinstance(wanted, Settings):
        return wanted
    reaches = [whole_number(status.get("on_threshold")) for status in ranks]
    if None in reaches:
        raise SpecdialError("Its specdial is too old to say how far on reaches. Give a threshold.")
    return Settings(min(reach or 0 for reach in reaches))


def changes(settings: Settings) -> dict[str, object]:
    """With every key, so that no earlier resume threshold is left to contradict it."""
    return {field: settings.values()[field] for field in LIVE_FIELDS}


def statuses(states: list[dict[str, Any]]) -> list[Status]:
    """From SGLang's `internal_states`."""
    if not all(isinstance(state.get("specdial"), dict) for state in states):
        raise SpecdialError(f"It runs without specdial. Start it with {flag(THRESHOLD)} auto.")
    return [state["specdial"] for state in by_rank(states)]


def describe(status: Mapping[str, Any]) -> str:
    """The setting that is in force. Under `auto` the status has a schedule too, which is not it."""
    threshold, resume = status.get("threshold"), status.get("resume_threshold")
    if threshold is None:
        return str(status.get("schedule"))
    return str(threshold) if resume in (None, threshold) else f"{threshold} (resume {resume})"


def label(settings: Settings) -> str:
    """What `describe` gives once these are in force."""
    threshold, resume, schedule = changes(settings).values()
    return describe({"threshold": threshold, "resume_threshold": resume, "schedule": schedule})


def unconfirmed(ranks: list[Status], settings: Settings) -> str | None:
    """What is wrong, unless every rank has these settings."""
    for rank, status in enumerate(ranks):
        if describe(status) != label(settings):
            return (
                f"It took the change to {label(settings)}, but rank {rank} reads "
                f"{describe(status)}. Something else may be setting it too."
            )
    return None
