"""The lines of the report, which go to the terminal and to a file as they come."""

from pathlib import Path
from typing import NamedTuple

from specdial import tables
from specdial.errors import SpecdialError
from specdial.tables import Column

# An indent, the verdict, the finding's name and its text.
COLUMNS = [Column(align="left", width=width) for width in (1, 5, 11, 0)]


class Finding(NamedTuple):
    name: str
    passed: bool | None  # None for a figure that is only reported
    text: str


class Report:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.failures = 0
        self._write("w", "")

    def _write(self, mode: str, text: str) -> None:
        if self.path is None:
            return
        try:
            with self.path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise SpecdialError(
                f"Cannot write {self.path}: {error.strerror}. Give --report another file."
            ) from error

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._write("a", f"{text}\n")

    def add(self, finding: Finding) -> None:
        verdict = {True: "ok", False: "FAIL", None: ""}[finding.passed]
        if finding.passed is False:
            self.failures += 1
        self.say(tables.row(COLUMNS, ["", verdict, finding.name, finding.text], gap=1))
