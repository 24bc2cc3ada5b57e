"""The operator's flags, parsed and checked in one place however they were passed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

THRESHOLD = "speculative_disable_batch_threshold"
RESUME = "speculative_resume_batch_threshold"
MAX_BATCH = "speculative_max_batch_size"
FIELDS = (THRESHOLD, RESUME, MAX_BATCH)
LIVE_FIELDS = (THRESHOLD, RESUME)

STOCK_MAX_BATCH = 48  # SGLang's limit on running requests under speculation


class SettingsError(ValueError):
    """A flag's value is wrong. The message says what would be right."""


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _whole_number(field: str, value: object, least: int) -> int | None:
    if value is None:
        return None
    if not re.fullmatch(r"\+?[0-9]{1,9}", str(value).strip()) or int(str(value)) < least:
        raise SettingsError(
            f"{flag(field)} must be a whole number of requests, {least} or more (for example 8), "
            f"not {value!r}."
        )
    return int(str(value))


@dataclass(frozen=True)
class Settings:
    threshold: int
    resume: int | None = None  # None follows the threshold, through live changes too
    max_batch: int | None = None

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "Settings":
        threshold = _whole_number(THRESHOLD, values.get(THRESHOLD), 0)
        resume = _whole_number(RESUME, values.get(RESUME), 0)
        max_batch = _whole_number(MAX_BATCH, values.get(MAX_BATCH), 1)
        if threshold is None:
            given = flag(RESUME if resume is not None else MAX_BATCH)
            raise SettingsError(f"{given} needs {flag(THRESHOLD)} N. Add that, or remove it.")
        if resume is not None and resume > threshold:
            raise SettingsError(
                f"{flag(RESUME)} ({resume}) must not be above {flag(THRESHOLD)} ({threshold}). "
                "Lower it, or leave it out."
            )
        if max_batch is not None and threshold > max_batch:
            raise SettingsError(
                f"{flag(THRESHOLD)} ({threshold}) is above {flag(MAX_BATCH)} ({max_batch}), the "
                "largest batch with speculative graphs. Lower it, or start with a larger size."
            )
        return cls(threshold, resume, max_batch)

    def values(self) -> dict[str, object]:
        return {THRESHOLD: self.threshold, RESUME: self.resume, MAX_BATCH: self.max_batch}

    def updated(self, changes: Mapping[str, object]) -> "Settings":
        """These settings after a live change."""
        for field, value in changes.items():
            if field not in LIVE_FIELDS:
                raise SettingsError(
                    f"{field} cannot change while serving. Restart with {flag(field)}."
                )
            if field == THRESHOLD and value is None:
                raise SettingsError(f"{field} cannot be null. Give a whole number of requests.")
        return Settings.parse({**self.values(), **changes})

    @property
    def graph_ceiling(self) -> int:
        """The largest batch for which speculative graphs are captured."""
        return self.max_batch or max(STOCK_MAX_BATCH, self.threshold)

    def request_cap(self, largest_plain_graph: int) -> int:
        """Running requests for each DP rank, in place of SGLang's 48."""
        cap = max(STOCK_MAX_BATCH, largest_plain_graph)
        # A threshold at the cap would never fire. 2048 is the least that plain decoding allows.
        return cap if self.threshold < cap else max(cap, min(2 * self.threshold, 2048))
