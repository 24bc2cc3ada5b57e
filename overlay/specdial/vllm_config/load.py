"""vLLM's two ways to follow the batch size, as our threshold or schedule."""

import math
from collections.abc import Mapping
from typing import Any

from specdial.control.settings import SCHEDULE, THRESHOLD, format_schedule
from specdial.vllm_config.keys import DISABLE, RANGES, whole_number
from specdial.vllm_config.source import ConfigError


def control(config: Mapping[str, Any], tokens: int) -> dict[str, object]:
    # vLLM is off from this size on, and a threshold is the last size that speculates.
    last = whole_number(DISABLE, config[DISABLE], 1) - 1 if DISABLE in config else None
    if RANGES not in config or last == 0:
        return {} if last is None else {THRESHOLD: last}
    ranges = _ranges(config[RANGES])
    # A gap, and everything after the last range, keeps the depth before it.
    ends = [*(start - 1 for start, _, _ in ranges[1:]), math.inf]
    schedule: list[tuple[float, int]] = []
    for (start, _, wanted), end in zip(ranges, ends, strict=True):
        if start <= (last or math.inf):
            depth = min(wanted, tokens)
            if schedule and schedule[-1][1] == depth:
                schedule.pop()
            schedule.append((min(end, last or math.inf), depth))
    if len(schedule) > 1 and not schedule[-1][1]:
        schedule.pop()
    return {SCHEDULE: format_schedule(tuple(schedule))}


def _ranges(value: object) -> list[tuple[int, int, int]]:
    def bad(problem: str) -> ConfigError:
        example = "[[1, 16, 3], [17, 64, 1], [65, 512, 0]]"
        return ConfigError(f"{RANGES} {problem}. Write [first, last, tokens] rows, like {example}.")

    if not isinstance(value, list | tuple) or not value:
        raise bad(f"is {value!r}")
    ranges = []
    for row in value:
        if not isinstance(row, list | tuple) or len(row) != 3:
            raise bad(f"has the row {row!r}")
        first, last, tokens = (whole_number(f"each value of {RANGES}", n, 0) for n in row)
        ranges.append((first, last, tokens))
    ranges.sort()
    if ranges[0][0] != 1:
        raise bad("must start at a batch size of 1")
    covered = 0
    for first, last, _ in ranges:
        if not covered < first <= last:
            raise bad(f"has the range {first} to {last}, which is reversed or overlaps another")
        covered = last
    return ranges
