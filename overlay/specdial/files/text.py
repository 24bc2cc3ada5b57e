"""A file as text: whole, or a sample of its rows if it is too large for that."""

import contextlib
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

import charset_normalizer

from specdial.errors import SpecdialError

logger = logging.getLogger("specdial")

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # among all that it knows, it misreads short files
MOST_BYTES = 64 << 20
MOST_ROWS = 1_000_000
LONGEST_LINE = 8 << 20  # bytes, in a file that is sampled
PLACES = 32  # that a sample is taken from
PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".parquet", ".arrow", ".xlsx", ".xls", ".docx")

Row = TypeVar("Row")


class Sample(NamedTuple):
    text: str
    name: str  # for messages
    cut: bool = False  # whether it stops short of the file's end, maybe within a row


def warn(place: object, message: str) -> None:
    logger.warning("specdial: %s: %s", place, message)


class Omissions:
    """Counts what a reader leaves out, so that each kind gets one warning."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, what: str, place: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, place)

    def report(self) -> None:
        for what, count in self.counts.items():
            more = f", and {count - 1:,} more like it" if count > 1 else ""
            warn(self.first[what], f"left out {what}{more}.")


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def read_text(path: Path, most: int = MOST_BYTES) -> str:
    with _opened(path) as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise SpecdialError(
            f"{path} is above the limit of {size_text(most)}. Check the name, or shorten the file."
        )
    return _decode(content, path)


def read_start(path: Path, boundary: bytes = b"\n") -> Sample:
    """The file, or its start, which then ends before a `boundary`, so no character is split."""
    with _opened(path) as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) <= MOST_BYTES:
        return Sample(_decode(content, path), str(path))
    end = content.rfind(boundary)
    if end < MOST_BYTES - LONGEST_LINE:
        raise _line_too_long(path)
    warn(path, f"only its first {size_text(MOST_BYTES)} are read.")
    return Sample(_decode(content[:end], path), str(path), cut=True)


def read_spread(path: Path) -> Sample:
    """The file, or runs of whole lines from evenly spread places in it."""
    runs: list[bytes] = []
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MOST_BYTES:
            for index in range(PLACES):
                if (start := index * size // PLACES) > file.tell():
                    file.seek(start)
                    _rest_of_line(file, path)
                wanted = (index + 1) * MOST_BYTES // PLACES - sum(map(len, runs))
                if wanted > 0:
                    runs.append(file.read(wanted) + _rest_of_line(file, path))
    if not runs:  # a pipe has no size, and can only be read from its start
        return read_start(path)
    warn(
        path, f"a sample of {size_text(MOST_BYTES)} is read, from all over its {size >> 20:,} MiB."
    )
    return Sample(_decode(b"".join(runs).removesuffix(b"\n"), path), f"the sample of {path}")


def limited(rows: Iterable[Row], place: object) -> Iterator[Row]:
    rest = iter(rows)
    yield from itertools.islice(rest, MOST_ROWS)
    if next(rest, None) is not None:
        warn(place, f"only its first {MOST_ROWS:,} rows are read.")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path.suffix.lower() in PACKED:
        raise SpecdialError(f"{path} is not text. Unpack it, or export it as CSV or JSON lines.")
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise SpecdialError(f"Cannot read {path!s:.300}: {error.strerror}.") from error


def _rest_of_line(file: IO[bytes], path: Path) -> bytes:
    rest = file.readline(LONGEST_LINE + 1)
    if len(rest) > LONGEST_LINE:
        raise _line_too_long(path)
    return rest


def _line_too_long(path: Path) -> SpecdialError:
    return SpecdialError(
        f"{path} is above {size_text(MOST_BYTES)}, and cannot be sampled, since it has a row of "
        f"over {size_text(LONGEST_LINE)}. Check the name, or save it with one record a line."
    )


def _decode(content: bytes, path: Path) -> str:
    # With no chunks to judge, the first encoding that fits wins. Judged by its looks, the UTF-8
    # of "£5" is taken for Windows-1252.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=ENCODINGS,
        steps=1,
        chunk_size=0,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise SpecdialError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        )
    if match.encoding == "cp1252":
        warn(path, "not UTF-8, so read as Windows-1252. If that is wrong, save it as UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
