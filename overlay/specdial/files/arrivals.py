"""Reads when requests arrive and how long they are, from public traces and servers' logs."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from specdial.errors import SpecdialError
from specdial.files import cells
from specdial.files.cells import Column, Numbers
from specdial.files.corpora import JSON
from specdial.files.documents import rows_of
from specdial.files.sheets import find_sheet, name_of
from specdial.files.text import Sample, read_start
from specdial.quoting import shown

# The names of the time and the two lengths, in lower case and without separators.
AZURE = ("timestamp", "contexttokens", "generatedtokens")
MOONCAKE = ("timestamp", "inputlength", "outputlength")
BURSTGPT = ("timestamp", "requesttokens", "responsetokens")
VIDUR = ("arrivedat", "numprefilltokens", "numdecodetokens")
SPLITWISE = ("arrivaltimestamp", "promptsize", "tokensize")
BASETEN = ("timestampstartunix", "inputtokens", "outputtokens")
PUBLISHED = (AZURE, MOONCAKE, BURSTGPT, VIDUR, SPLITWISE, BASETEN)
IN_SECONDS = (BURSTGPT, VIDUR, SPLITWISE)
TIME, PROMPT, OUTPUT = map(set, zip(*PUBLISHED, strict=True))
TIME |= {"time", "ts", "arrival", "arrivaltime", "starttime", "created", "createdat"}
PROMPT |= {"prompttokens", "promptlength", "promptlen", "inputlen", "isl"}
OUTPUT |= {"completiontokens", "responselength", "outputlen", "osl"}
FIELDS = {"time": TIME, "prompt's length": PROMPT, "answer's length": OUTPUT}
BAILIAN_KEY = "parentchatid"
FORMATS = "Each request needs timestamp_s (or timestamp_ms), input_length and output_length."
MOST_TOKENS = 10_000_000  # of a prompt or an answer, which is above any model's context


class Arrival(NamedTuple):
    seconds: float  # after the first
    prompt: int
    output: int


class _Table(NamedTuple):
    columns: list[Column]  # The time and the two lengths.
    names: Collection[str]  # Those of all its columns.
    delimiter: str


def read_arrivals(path: Path) -> list[Arrival]:
    """In the order of their times."""
    sample = read_start(path, b"," if path.suffix.lower() == ".json" else b"\n")
    is_json = path.suffix.lower() in JSON or sample.text.lstrip()[:1] in "{["
    table = _json_table(sample) if is_json else _csv_table(sample)
    times, prompts, outputs = table.columns
    if not times.cells:
        raise SpecdialError(f"{path} holds no requests. {FORMATS}")
    numbers = Numbers(table.columns, table.delimiter)
    lengths = _tokens(prompts, numbers), _tokens(outputs, numbers)
    seconds = cells.seconds(times, numbers, lambda values: _unit(table, values))
    return sorted(map(Arrival, seconds, *lengths), key=lambda each: each.seconds)


def _unit(table: _Table, times: list[float]) -> float | None:
    """Of times that name none, in seconds. It is None where the file leaves it open."""
    layout = tuple(_bare(column.header) for column in table.columns)
    if layout != MOONCAKE:
        return 1 if layout in IN_SECONDS else None
    # Mooncake counts whole milliseconds. Bailian, and some load generators, use its keys for
    # seconds, and each is also converted to the other. So the times must bear the unit out.
    gap = (max(times) - min(times)) / max(len(times) - 1, 1)
    is_whole = not any(time % 1 for time in times)
    too_sparse_for_seconds = gap >= 60
    if BAILIAN_KEY in map(_bare, table.names):
        return None if too_sparse_for_seconds and is_whole else 1
    too_dense_for_milliseconds = gap < 10
    if not gap or too_sparse_for_seconds or (is_whole and not too_dense_for_milliseconds):
        return 1e-3
    return None


def _bare(name: str) -> str:
    """Without separators, or the unit of a time."""
    words = cells.words_of(name_of(name))
    return "".join(words[:-1] if words and words[-1] in cells.UNITS else words)


def _headers(names: Collection[str], place: str) -> list[str]:
    """Which of these hold the time and the two lengths. A published layout goes before others."""
    bare = {name: _bare(name) for name in names}
    layouts = [layout for layout in PUBLISHED if set(layout) <= set(bare.values())]
    headers = []
    for index, (field, known) in enumerate(FIELDS.items()):
        wanted = {layout[index] for layout in layouts} or known
        found = [name for name in bare if bare[name] in wanted]
        if not found:
            raise SpecdialError(f"{place}: the {field} is missing. {FORMATS}")
        if len(found) > 1:
            raise SpecdialError(
                f"{place}: cannot tell which of {shown(found)} is the {field}. Keep only one."
            )
        headers += found
    return headers


def _json_table(sample: Sample) -> _Table:
    names: list[str] = []
    keys: list[str] = []
    places: list[str] = []
    values: tuple[list[str], ...] = ([], [], [])
    for row, place in rows_of(sample):
        if not isinstance(row, dict):
            raise SpecdialError(f"{place}: expected an object. {FORMATS}")
        if not keys:
            names, keys = list(row), _headers(row, place)
        places.append(place)
        for key, column in zip(keys, values, strict=True):
            if key not in row:
                raise SpecdialError(f"{place}: {shown(key)} is missing. {FORMATS}")
            value = row[key]
            column.append(str(value) if type(value) in (str, int, float) else shown(value))
    headers = map(name_of, keys or ["", "", ""])
    columns = [Column(*each, places.__getitem__) for each in zip(headers, values, strict=True)]
    return _Table(columns, names, "")


def _csv_table(sample: Sample) -> _Table:
    def fields_in(names: list[str]) -> int:
        return sum(not known.isdisjoint(map(_bare, names)) for known in FIELDS.values())

    # A title may have one of the names, so a line with all of them goes first.
    sheet = find_sheet(sample, lambda names: fields_in(names) == len(FIELDS))
    sheet = sheet or find_sheet(sample, lambda names: fields_in(names) > 0)
    if sheet is None:
        raise SpecdialError(f"{sample.name} has no header with a known column. {FORMATS}")
    headers = _headers(sheet.names, sheet.place(sheet.skipped))
    columns = sheet.columns([sheet.column(header) for header in headers])
    return _Table(columns, sheet.names, sheet.delimiter)


def _tokens(column: Column, numbers: Numbers) -> list[int]:
    counts = numbers.counts(column)
    for index, count in enumerate(counts):
        if not column.cells[index].strip():
            raise SpecdialError(f"{column.place(index)}: a length is missing. {FORMATS}")
        if not (0 <= count <= MOST_TOKENS and count % 1 == 0):
            raise column.refuse(index, f"a whole number of tokens up to {MOST_TOKENS:,}")
    return [int(count) for count in counts]


def faster(arrivals: list[Arrival], scale: float) -> list[Arrival]:
    """The same requests, at `scale` times the rate."""
    return [Arrival(seconds / scale, prompt, output) for seconds, prompt, output in arrivals]


def sampled(arrivals: list[Arrival], share: float, block: int = 500) -> list[Arrival]:
    """Evenly spread runs of `block` requests, joined end to end. It keeps bursts and the rate."""
    blocks = math.ceil(len(arrivals) / block)
    wanted = max(round(blocks * share), 1)
    if wanted >= blocks:
        return arrivals
    kept: list[Arrival] = []
    clock = 0.0
    for index in range(wanted):
        start = int((index + 0.5) * blocks / wanted) * block
        run = arrivals[start : start + block]
        kept += [each._replace(seconds=clock + each.seconds - run[0].seconds) for each in run]
        clock += arrivals[min(start + block, len(arrivals) - 1)].seconds - run[0].seconds
    return kept
