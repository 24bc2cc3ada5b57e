"""Reads what gpu-check prints."""

import re

from support import since

CHECKS = ["self-check", "counters", "graphs", "equality", "schedule", "long batch", "auto"]
CHECKS += ["opt-out", *(["seeds"] if since("1.0.1") else [])]


def launches(output):
    """Each launch's lines, by its title."""
    _, *parts = re.split(r"^(.*): starting \.\.\.\n", output, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def passed(report):
    return [name.strip() for name in re.findall(r"^  ok    (.{11})", report, re.MULTILINE)]


def assert_whole(report):
    assert ("penalties" in passed(report)) != bool(re.search(r"worker +EAGLEWorker\b", report))
    assert ("lookup" in passed(report)) == since("1.0.1"), report
    assert {*CHECKS, "reserve", "host waits"} <= set(passed(report)), report
    assert re.search(r"\d+ MiB are reserved for the graphs", report)
    assert re.search(r"ran (\d+ at depth \d(, )?){4};", report)
    assert re.search(r"MiB over always on\n.* off is \d+\.\d\dx plain", report)
    timed = re.findall(r"^ +(plain|off|depth \d)(?: +\d+\.\d\d)+$", report, re.MULTILINE)
    assert timed == ["plain", "off", "depth 1", "depth 2", "depth 3"], report
