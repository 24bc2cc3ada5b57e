"""CSV and TSV, as spreadsheets and dashboards export them. Columns go by their headers."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from specdial.errors import SpecdialError
from specdial.files.cells import Column
from specdial.files.text import MOST_BYTES, Sample, limited, warn
from specdial.quoting import shown

DELIMITERS = ";\t,"  # the comma last, since the others' cells may hold decimal commas
ONE_COLUMN = "\x1f"  # as a delimiter that no text has
HEADER_LINES, LONGEST_START = 30, 100_000  # lines and characters in which a header is looked for
_FIGURES = re.compile(r"\W*\d[\d\WTZ]*")  # a line of times and numbers alone, so no title
_ADVICE_TO_EXCEL = re.compile(r'"?sep=.?"?', re.IGNORECASE)


def name_of(header: str) -> str:
    """Of a column or a key, as readers know it: "Input Length " is input_length."""
    return "_".join(header.lower().replace("-", " ").split())


@dataclass(frozen=True)
class Sheet:
    sample: Sample
    delimiter: str
    names: list[str]  # of a sheet with no header, empty ones
    skipped: int  # lines above the first row

    def place(self, line: int) -> str:
        return f"{self.sample.name}, line {line}"

    def column(self, name: str) -> int:
        if self.names.count(name) > 1:
            raise SpecdialError(f"{self.sample.name} has two columns {shown(name)}. Remove one.")
        return self.names.index(name)

    def columns(self, indices: list[int]) -> list[Column]:
        """Of numbers and times. A first row of units, like `ms`, is added to the headers."""
        headers = [self.names[index] for index in indices]
        lines: list[int] = []
        values: list[list[str]] = [[] for _ in indices]
        for number, (row, line) in enumerate(self.rows()):
            cells = [row[index] for index in indices]
            if not number and not re.search(r"\d", "".join(cells)):
                warn(self.place(line), f"{shown(cells)} are taken for the units of the columns.")
                headers = [name_of(" ".join(pair)) for pair in zip(headers, cells, strict=True)]
                continue
            lines.append(line)
            for column, cell in zip(values, cells, strict=True):
                column.append(cell)

        def place(index: int) -> str:
            return self.place(lines[index])

        return [Column(*each, place) for each in zip(headers, values, strict=True)]

    def rows(self) -> Iterator[tuple[list[str], int]]:
        """Those that are not blank, each with a cell for every name, and its first line."""
        return limited(self._rows(), self.sample.name)

    def _rows(self) -> Iterator[tuple[list[str], int]]:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_BYTES))
        file = io.StringIO(self.sample.text)
        lines = itertools.islice(file, self.skipped, None)
        # Strict, or a quote that is never closed would swallow every row after it.
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width, line = len(self.names), self.skipped + 1
        try:
            for cells in reader:
                if "".join(cells[width:]).strip():
                    raise SpecdialError(
                        f"{self.place(line)}: more cells than the {width} that are expected. "
                        f"Put a cell that holds {self.delimiter!r} in quotes."
                    )
                if "".join(cells).strip():
                    yield cells[:width] + [""] * (width - len(cells)), line
                line = self.skipped + reader.line_num + 1
        except csv.Error as error:
            if not (self.sample.cut and not file.read(1)):
                raise SpecdialError(
                    f"{self.place(line)}: not valid CSV ({error}). Check the row's quotes."
                ) from None


def find_sheet(
    sample: Sample, fits: Callable[[list[str]], bool], headed: bool = True
) -> Sheet | None:
    """From the first line whose names fit. That is its header, or else its first row."""
    start = sample.text[:LONGEST_START]
    lines = start.partition("\0")[0].split("\n")[:HEADER_LINES]
    readings = [(index, _reading(line, fits)) for index, line in enumerate(lines) if line.strip()]
    for (index, reading), (_, below) in itertools.pairwise([*readings, (0, None)]):
        # A lone word like "Prompts" above a wider header is a title.
        if reading is None or (headed and below and len(reading[1]) == 1 < len(below[1])):
            continue
        delimiter, names = reading
        _note_titles(lines[:index], sample.name)
        if headed:
            return Sheet(sample, delimiter, names, index + 1)
        return Sheet(sample, delimiter, [""] * len(names), index)
    return None


def _reading(line: str, fits: Callable[[list[str]], bool]) -> tuple[str, list[str]] | None:
    """The delimiter that gives the most names which fit, and those names."""
    fitting = [(mark, names) for mark in DELIMITERS if fits(names := _names(line, mark))]
    if not fitting:
        return None
    delimiter, names = max(fitting, key=lambda each: len(each[1]))
    if len(names) == 1:  # a spreadsheet may have added empty columns
        delimiter = line[-1] if line[-1] in DELIMITERS else ONE_COLUMN
    return delimiter, names


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    names = [name_of(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _note_titles(lines: list[str], name: str) -> None:
    for number, line in enumerate(lines, 1):
        if _FIGURES.fullmatch(line):
            raise SpecdialError(f"{name}, line {number}: a row above the header. Move it below.")
        if line.strip(f' "{DELIMITERS}') and not _ADVICE_TO_EXCEL.fullmatch(line.strip()):
            warn(f"{name}, line {number}", f"left out {shown(line)}, which is taken for a title.")
