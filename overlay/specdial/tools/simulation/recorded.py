"""Reads the file of `simulate --trace`: times, and the requests running from each on."""

import itertools
import re
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.files import cells
from specdial.files.sheets import Sheet, find_sheet
from specdial.files.text import MOST_ROWS, Sample, read_text
from specdial.quoting import shown

# Words of a header.
TIME = {"time", "timestamp", "date", "datetime", "t", "ts", "elapsed", "epoch", *cells.UNITS}
RUNNING = {"running", "concurrency", "concurrent", "inflight"}
LOAD = {*RUNNING, "requests", "reqs", "load", "batch", "users", "active", "flight", "value", "n"}
# Beside a vague word for the load, any but these may change its meaning, as in "failed requests".
NEUTRAL = {"num", "number", "of", "in", "size", "count", "current", "decode"}
NEUTRAL |= {"avg", "average", "mean"}
# With one of these, it is another figure even if it says "running".
OTHER_FIGURE = re.compile(
    r"(?<![a-z])(rate|irate|increase|delta|rps|qps|throughput|latency|tokens?|percent)(?![a-z])"
    r"|((?<![a-z])per_|/_?)(s|secs?|second|m|min|minute|h|hour|day)(?![a-z])"
    r"|[a-z]_total(?![a-z])|%|(?<![a-z])(max.running|cumulative|waiting|queued?)(?![a-z])"
)
MOST_OF_A_RAMP = 4096  # A vaguely named column that only rises, and beyond this, may be a counter.
MOST_REQUESTS = 999_999
EXAMPLE = "Write a header like seconds,requests and rows like 12.5,8."
NAME_IT = "Export sglang:num_running_reqs, or if this column is that figure, call it running."


def read_loads(path: Path) -> tuple[list[float], list[int]]:
    """The times are in seconds from 0, and rise."""
    text = read_text(path)
    if text.count("\n") > MOST_ROWS:
        raise SpecdialError(f"{path} has over {MOST_ROWS:,} rows. Export it with a longer step.")
    sheet = _sheet(Sample(text, str(path)))
    when, load = sheet.columns(_time_and_load(sheet))
    too_little = SpecdialError(f"{path} needs a row with requests, and a last row to mark the end.")
    if not when.cells:
        raise too_little
    numbers = cells.Numbers((when, load), sheet.delimiter)
    times, means = cells.seconds(when, numbers, lambda _: 1, _is_ordered), numbers.read(load)
    for index, mean in enumerate(means):
        if not 0 <= mean <= MOST_REQUESTS:
            raise load.refuse(index, f"a number of requests from 0 to {MOST_REQUESTS:,}")
    falling = times[0] > times[-1]  # as a dashboard may sort them
    for index in range(1, len(times)):
        if times[index] == times[index - 1] or (times[index] < times[index - 1]) != falling:
            raise when.refuse(index, f"a time {'before' if falling else 'after'} the row above's")
    sizes = [round(mean) for mean in means]  # dashboards average them over each step
    if falling:
        times.reverse()
        sizes.reverse()
    if not any(sizes[:-1]):
        raise too_little
    if OTHER_FIGURE.search(_without_labels(load.header)):  # It now has any row of units.
        raise _another_figure(sheet, [load.header])
    if sizes == sorted(sizes) and sizes[-1] > MOST_OF_A_RAMP and not _says_running(load.header):
        raise SpecdialError(f"{path}: the requests never fall, as if they were a total. {NAME_IT}")
    return times, sizes


def _is_ordered(times: list[float]) -> bool:
    return times in (sorted(times), sorted(times, reverse=True))


def _is_figure(name: str) -> bool:
    return bool(re.match(r"[-+.]?\d", name))


def _without_labels(name: str) -> str:
    """A Prometheus series is named by its metric, and its labels may hold any word."""
    metric = re.search(r'__name__="([^"]*)"', name)
    return metric[1] if metric else re.sub(r"\{.*\}", "", name)


def _subject(name: str) -> str | None:
    """The last word that is known: batch_time is a time, and "requests per second" is not."""
    phrase = re.split(r"/|_(?:per|at|over|by)_", _without_labels(name))[0]
    for part in (re.split(r"[(\[]", phrase)[0], phrase):  # what is in brackets comes second
        if known := [word for word in cells.words_of(part) if word in TIME | LOAD]:
            return known[-1]
    return "running" if _says_running(name) else None  # A query may start with "sum by".


def _says_running(name: str) -> bool:
    return not RUNNING.isdisjoint(cells.words_of(_without_labels(name)))


def _running(names: list[str], loads: list[int]) -> list[int]:
    """Of the columns that speak of a load, those that can only be the running requests."""

    def is_plain(name: str) -> bool:
        words = cells.words_of(_without_labels(name))
        return all(
            word in LOAD | NEUTRAL | TIME or len(word) < 2 or word.isdigit() for word in words
        )

    loads = [index for index in loads if not OTHER_FIGURE.search(_without_labels(names[index]))]
    return (
        [index for index in loads if "running" in _without_labels(names[index])]
        or [index for index in loads if _says_running(names[index])]
        or [index for index in loads if is_plain(names[index])]
    )


def _named(names: list[str]) -> tuple[list[int], list[int]]:
    """The columns whose headers speak of a time, and those that speak of a load."""
    subjects = [None if _is_figure(name) else _subject(name) for name in names]
    loads = [index for index, subject in enumerate(subjects) if subject in LOAD]
    times = [index for index, subject in enumerate(subjects) if subject in TIME]
    return times, loads


def _sheet(sample: Sample) -> Sheet:
    def has_one_name(names: list[str]) -> bool:
        return len(names) > 1 and any(_named(names)) and not any(map(_is_figure, names))

    def has_two_words(names: list[str]) -> bool:
        return len(list(filter(None, names))) == 2 and not any(map(_is_figure, names))

    def is_first_row(names: list[str]) -> bool:
        filled = list(filter(None, names))  # a spreadsheet may have empty columns
        return len(filled) == 2 and (_is_figure(filled[0]) or filled[1].isdigit())

    sheet = (
        find_sheet(sample, lambda names: all(_named(names)))
        or find_sheet(sample, has_one_name)
        or find_sheet(sample, has_two_words)
        or find_sheet(sample, is_first_row, headed=False)
    )
    if sheet is None:
        raise SpecdialError(f"{sample.name} has no columns of times and requests. {EXAMPLE}")
    return sheet


def _time_and_load(sheet: Sheet) -> list[int]:
    names, filled = sheet.names, _filled(sheet)
    if not any(names) and len(filled) == 2:
        return filled
    times, loads = _named(names)
    loads = _running(names, loads)
    if not loads:
        raise _another_figure(sheet, [names[index] for index in filled if index not in times])
    if not times and filled[1:] == loads and len(loads) == 1:
        times = filled[:1]
    if len(times) == len(loads) == 1:
        return [times[0], loads[0]]
    found, what = (loads, "running requests") if len(loads) > 1 else (times, "time")
    among = shown([names[index] for index in found or filled])
    place = sheet.place(sheet.skipped)
    raise SpecdialError(f"{place}: cannot tell which of {among} holds the {what}. {EXAMPLE}")


def _another_figure(sheet: Sheet, names: list[str]) -> SpecdialError:
    return SpecdialError(
        f"{sheet.place(sheet.skipped)}: found {shown(names or sheet.names)}, but no column of the "
        f"requests that run at once. {NAME_IT}"
    )


def _filled(sheet: Sheet) -> list[int]:
    """The columns that have a header, or a cell in the first row."""
    rows = [sheet.names, *(row for row, _ in itertools.islice(sheet.rows(), 1))]
    return [index for index in range(len(sheet.names)) if any(row[index].strip() for row in rows)]
