"""The operator's flags, parsed and checked in one place however they were passed."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from specdial.control.config_file import launched_schedule
from specdial.numbers import whole_number
from specdial.quoting import shown

THRESHOLD = "speculative_disable_batch_threshold"
RESUME = "speculative_resume_batch_threshold"
SCHEDULE = "speculative_batch_schedule"
MAX_BATCH = "speculative_max_batch_size"
STATE = "speculative_auto_state"
LOOKUP = "speculative_lookup"
FIELDS = (THRESHOLD, RESUME, SCHEDULE, MAX_BATCH)
LIVE_FIELDS = (THRESHOLD, RESUME, SCHEDULE)

AUTO = "auto"
STOCK_MAX_BATCH = 48  # SGLang's limit on running requests under speculation
LEAST_PLAIN_CAP = 2048  # the lowest limit on running requests that SGLang picks without speculation
# Each of auto's depths costs a set of graphs, and deep neighbours differ little.
AUTO_DEPTHS = (0, 1, 2, 3, 5, 8)
OWN_DEPTH = 7  # auto's deepest, where the operator gave none; SGLang's adaptive mode goes as far
LOOKUP_DEPTHS = (OWN_DEPTH, 15)  # that `auto` adds for lookup's guesses, beyond the draft's
STOCK_DEPTH = 3  # SGLang's default for a chain
LONGEST_SCHEDULE = 20_000  # characters, which hold an entry for each of 2,048 batch sizes
EXAMPLE = "4:3,16:2,32:1 (depth 3 up to 4 requests, 2 up to 16, 1 up to 32, then off)"

# Pairs of a largest batch size, which may be infinite, and a depth.
Schedule = tuple[tuple[float, int], ...]


class SettingsError(ValueError):
    """A flag's value is wrong. The message says what would be right."""


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _requests(field: str, value: object, least: int) -> int | None:
    if value is None:
        return None
    number = whole_number(value, least)
    if number is None:
        or_auto = ", or auto" if field == THRESHOLD else ""
        raise SettingsError(
            f"{flag(field)} must be a whole number of requests, {least} or more (for example 8)"
            f"{or_auto}, not {shown(value)}."
        )
    return number


def _bad_schedule(problem: str) -> SettingsError:
    return SettingsError(f"{flag(SCHEDULE)}: {problem}. Write it like {EXAMPLE}.")


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _schedule_text(value: object) -> str:
    """`str` fails on a value that is nested too deep or has too many digits."""
    parts = [*value, *value.values()] if isinstance(value, Mapping) else [value]
    if not all(isinstance(part, str | float) or whole_number(part) is not None for part in parts):
        raise _bad_schedule(f"{shown(value)} is not a batch size and a depth")
    if len(text := str(value)) > LONGEST_SCHEDULE:
        raise _bad_schedule(f"{shown(value)} is longer than {LONGEST_SCHEDULE:,} characters")
    return text


def _before_yaml(value: object, number: int) -> str:
    """What was typed, if YAML made this number of it: it reads 16:3 as 16 * 60 + 3."""
    if isinstance(value, int) and number >= 60:
        size, depth = divmod(number, 60)
        return f"{size}:{depth}"
    typed = launched_schedule(number)
    if typed is None:
        raise _bad_schedule(
            f"{str(number)!r} is not a batch size and a depth. For one limit, use "
            f"{flag(THRESHOLD)}; in YAML, put a schedule in quotes"
        )
    return typed


def parse_schedule(value: object) -> Schedule:
    """Takes text, or what a YAML loader makes of a schedule: a mapping, or an int in base 60.

    SGLang passes either on as text. A number in text counts only if the `--config` file made it.
    """
    text = re.sub(r"""[{}'"]""", "", _schedule_text(value)).strip().lower()
    number = whole_number(text)
    if number is not None:
        text = _before_yaml(value, number)
    schedule: list[tuple[float, int]] = []
    for entry in text.rstrip(",").split(","):
        pair = re.fullmatch(r"\s*\.?(inf|[0-9]{1,9})\s*:\s*([0-9]{1,3})\s*", entry)
        if not pair or float(pair[1]) < 1:
            raise _bad_schedule(f"{shown(entry.strip())} is not a batch size and a depth")
        if schedule and float(pair[1]) <= schedule[-1][0]:
            fault = "is repeated" if float(pair[1]) == schedule[-1][0] else "is out of order"
            raise _bad_schedule(f"batch size {pair[1]} {fault}")
        schedule.append((float(pair[1]), int(pair[2])))
    return tuple(schedule)


def format_schedule(schedule: Schedule) -> str:
    return ",".join(f"{size:.0f}:{depth}" for size, depth in schedule)


@dataclass(frozen=True)
class Settings:
    """One of `threshold`, `auto` and `schedule` is set."""

    threshold: int | None = None
    resume: int | None = None  # None follows the threshold, through live changes too
    max_batch: int | None = None
    auto: bool = False
    schedule: Schedule = ()

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "Settings":
        auto = _is_auto(values.get(THRESHOLD))
        threshold = None if auto else _requests(THRESHOLD, values.get(THRESHOLD), 0)
        resume = _requests(RESUME, values.get(RESUME), 0)
        max_batch = _requests(MAX_BATCH, values.get(MAX_BATCH), 1)
        schedule: Schedule = ()
        if values.get(SCHEDULE) is not None:
            # As text, since an int here may be a keyword of sglang.Engine and not YAML's.
            schedule = parse_schedule(_schedule_text(values[SCHEDULE]))
        if schedule and (auto or threshold is not None or resume is not None):
            raise SettingsError(
                f"{flag(SCHEDULE)} excludes {flag(THRESHOLD)} and {flag(RESUME)}. Use one way."
            )
        if threshold is None and (resume is not None or not (auto or schedule)):
            given = flag(RESUME if resume is not None else MAX_BATCH)
            raise SettingsError(f"{given} needs {flag(THRESHOLD)} N. Add that, or remove it.")
        if resume is not None and threshold is not None and resume > threshold:
            raise SettingsError(
                f"{flag(RESUME)} ({resume}) must not be above {flag(THRESHOLD)} ({threshold}). "
                "Lower it, or leave it out."
            )
        settings = cls(threshold, resume, max_batch, auto, schedule)
        if max_batch is not None and settings.reach > max_batch:
            raise SettingsError(
                f"{flag(SCHEDULE if schedule else THRESHOLD)} ({settings.reach:.0f}) is above "
                f"{flag(MAX_BATCH)} ({max_batch}), the largest batch with speculative graphs. "
                "Lower it, or start with a larger size."
            )
        return settings

    def values(self) -> dict[str, object]:
        return {
            THRESHOLD: AUTO if self.auto else self.threshold,
            RESUME: self.resume,
            SCHEDULE: format_schedule(self.schedule) or None,
            MAX_BATCH: self.max_batch,
        }

    def describe(self) -> str:
        if self.schedule:
            return f"schedule {format_schedule(self.schedule)}"
        resume = "" if self.resume is None else f", resume threshold {self.resume}"
        return f"threshold {self.values()[THRESHOLD]}{resume}"

    def updated(self, changes: Mapping[str, object]) -> "Settings":
        """These settings after a live change. A threshold and a schedule replace each other."""
        if fixed := changes.keys() - set(LIVE_FIELDS):
            field = min(fixed)
            raise SettingsError(f"{field} cannot change while serving. Restart with {flag(field)}.")
        if whole_number(changes.get(SCHEDULE)) is not None:  # no live change comes through YAML
            raise _bad_schedule(f"{shown(changes[SCHEDULE])} is not a batch size and a depth")
        kept = self.values()
        if changes.get(SCHEDULE) is not None:
            kept.update({THRESHOLD: None, RESUME: None})
        elif changes.get(THRESHOLD) is not None:
            kept[SCHEDULE] = None
            if _is_auto(changes[THRESHOLD]):
                kept[RESUME] = None
        values = {**kept, **changes}
        if values[THRESHOLD] is None and values[SCHEDULE] is None:
            raise SettingsError("Give a whole number of requests, auto or a schedule, not null.")
        return Settings.parse(values)

    def check_depth(self, configured: int) -> None:
        for _, depth in self.schedule:
            if depth > configured:
                raise _bad_schedule(
                    f"depth {depth} is above --speculative-num-steps ({configured}; for NGRAM, "
                    "--speculative-num-draft-tokens less one)"
                )

    def depths(self, configured: int) -> set[int]:
        """Those that these settings can choose, 0 included."""
        if self.auto:
            return {configured, *(depth for depth in AUTO_DEPTHS if depth < configured)}
        return {0, configured, *(depth for _, depth in self.schedule)}

    @property
    def reach(self) -> float:
        """The largest batch that is sure to speculate."""
        sizes = (size for size, depth in self.schedule if depth)
        return max(sizes, default=self.threshold or 0)

    @property
    def graph_ceiling(self) -> float:
        """The largest batch that is sure of speculative graphs. `auto` may be given more."""
        return self.max_batch or max(STOCK_MAX_BATCH, self.reach)

    def reach_of(self, depth: int) -> float:
        """The largest batch that the schedule runs at this depth."""
        return max((size for size, each in self.schedule if each == depth), default=0)

    def graph_ceilings(self, configured: int) -> dict[int, float]:
        """The largest batch with graphs, for each depth that speculates."""
        depths = self.depths(configured) - {0}
        if self.max_batch or not self.schedule:
            return dict.fromkeys(depths, self.graph_ceiling)
        # A live change to a threshold needs the full depth's graphs, as far as stock has them.
        full = max(STOCK_MAX_BATCH, self.reach_of(configured))
        return {**{depth: self.reach_of(depth) for depth in depths}, configured: full}

    @property
    def least_cap(self) -> int:
        """Running requests that a rank needs for the threshold to fire, or the schedule to end."""
        return 0 if self.reach == math.inf else min(2 * int(self.reach), LEAST_PLAIN_CAP)

    def request_cap(self, largest_plain_graph: int) -> int:
        """Running requests for each DP rank, in place of SGLang's 48."""
        cap = max(STOCK_MAX_BATCH, largest_plain_graph)
        return cap if self.reach < cap else max(cap, self.least_cap)
