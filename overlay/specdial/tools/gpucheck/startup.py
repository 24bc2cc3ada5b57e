"""What the switching server says about its own start-up, in its status and its log."""

import re
from typing import Any

from specdial.tools.gpucheck.report import Finding

RESERVED = r"specdial: (\d+ MiB are reserved for the graphs.*)\."
MEASURED = r"specdial: graph memory: (.*?([\d.]+) MiB(?: of the device)?, of ([\d.]+) MiB.*)\."


def worker(status: dict[str, Any], wanted: str | None) -> Finding:
    is_v2 = status["worker"].endswith("V2")
    passed = is_v2 == (wanted == "v2") if wanted else None
    return Finding("worker", passed, "{worker} of SGLang {release}".format(**status))


def self_check(status: dict[str, Any], skipped_by_flag: bool) -> Finding:
    outcome = status["self_check"]
    if outcome == "skipped" and skipped_by_flag:
        return Finding("self-check", None, "skipped, as asked")
    if outcome.startswith("partial"):
        return Finding("self-check", None, outcome)
    return Finding("self-check", outcome == "passed", outcome)


def graph_memory(log: str) -> list[Finding]:
    """Each measured figure must be within what was reserved for it."""
    measured = [
        Finding("reserve", float(taken) <= float(reserved), text)
        for text, taken, reserved in re.findall(MEASURED, log)
    ]
    if not measured:
        why = "not in the log, which has it only with graphs and at --log-level info"
        return [Finding("reserve", None, why)]
    return [*(Finding("reserve", None, text) for text in re.findall(RESERVED, log)), *measured]
