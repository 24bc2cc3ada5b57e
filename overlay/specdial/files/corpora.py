"""The rows of a file of prompts or replies: lines of text, JSON values, or a sheet's rows."""

import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.files.documents import rows_of
from specdial.files.sheets import Sheet, find_sheet, name_of
from specdial.files.text import Sample, limited, read_spread, read_start, warn

JSON, SHEETS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_CELLS = re.compile(r"\t|[,;](?! )")  # in a sentence, a space follows

Rows = Iterator[tuple[Any, str]]  # each with its place


class Line(str):
    """A line of plain text, which has lost its line break, unlike a string from JSON."""


class SheetRow(dict[str, str]):
    """It knows its sheet, whose other rows may show how numbers are written."""

    def __init__(self, sheet: Sheet, cells: list[str]) -> None:
        super().__init__(zip(sheet.names, cells, strict=True))
        self.sheet = sheet


def read_rows(path: Path, keys: Collection[str]) -> Rows:
    """A sheet's header must have one of `keys`, and its rows come as dicts."""
    suffix = path.suffix.lower()
    if suffix in SHEETS:
        return _sheet_rows(read_start(path), keys)
    sample = read_start(path, b",") if suffix == ".json" else read_spread(path)
    if suffix in JSON or (suffix != ".txt" and _STARTS_AS_JSON.match(sample.text)):
        return rows_of(sample, "Mend the line, or name the file .txt for one text a line.")
    if _STARTS_AS_JSON.match(sample.text):
        warn(path, "read as plain text. If it is JSON, name it .jsonl.")
    return limited(_lines(sample), sample.name)


def fields_of(row: Any) -> dict[str, Any]:
    """By the names that readers know. What is no object has none."""
    return {name_of(key): value for key, value in row.items()} if isinstance(row, dict) else {}


def _lines(sample: Sample) -> Rows:
    for number, line in enumerate(io.StringIO(sample.text), 1):
        if "\0" in line:
            raise SpecdialError(
                f"{sample.name}, line {number}: not text, since it has a NUL. Check the file."
            )
        if not line.isspace():
            yield Line(line.lstrip("\ufeff").rstrip()), f"{sample.name}, line {number}"


def _sheet_rows(sample: Sample, keys: Collection[str]) -> Rows:
    if sheet := find_sheet(sample, lambda names: any(name in keys for name in names)):
        for key in set(keys) & set(sheet.names):
            sheet.column(key)  # which refuses a repeated one
        for cells, line in sheet.rows():
            yield SheetRow(sheet, cells), sheet.place(line)
        return
    first = re.sub(r'^"([^"]|"")*"', "", sample.text.lstrip().partition("\n")[0][:10_000])
    if _BETWEEN_CELLS.search(first):
        raise SpecdialError(
            f"{sample.name} has no column with a known header. Call the one with the text "
            "prompt, or name the file .txt for one text a line."
        )
    if sheet := find_sheet(sample, lambda names: len(names) == 1, headed=False):
        warn(sample.name, "no known header, so its first row is taken as text too.")
        try:
            rows = [(cells[0], sheet.place(line)) for cells, line in sheet.rows()]
        except SpecdialError:
            warn(sample.name, "not valid CSV, so each line is taken as it is.")
            yield from limited(_lines(sample), sample.name)
        else:
            yield from rows
