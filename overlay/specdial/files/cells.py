"""Columns of numbers and of times, however they are spelt. A doubt is always named."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from specdial.errors import SpecdialError
from specdial.numbers import number_or_nan
from specdial.quoting import shown

MOST_SECONDS = 366 * 86400  # from a file's first time to its last
LONGEST_CELL = 60  # characters, of a number or a time

# In seconds, by a word of a column's header.
UNITS = {
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "µs", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
    **dict.fromkeys(("day", "days"), 86400.0),
}
_NO_UNIT = re.compile(r"(of|the)_(day|hour|minute)(?!s)")  # as in "time of day"
_EPOCH = (1e9, 4e9)  # Unix time from 2001 to 2096, which tells its own unit
_SERIAL_DAYS = (40_000, 60_000)  # what spreadsheets make of the years 2009 to 2064

EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_SPELLINGS = {  # by decimal mark
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}
# pandas takes much more than this for a time, and reads some of it wrongly, such as GMT+1.
_MOMENT = re.compile(
    r"(?:(?P<day>.*?\d)[T ,]+)??"
    r"(?P<hour>[01]?\d|2[0-3])(?P<rest>:\d\d(?P<second>:\d\d([.,]\d+)?)?) ?(?P<half>[AP]M)? ?"
    r"(?P<zone>Z|UTC|GMT|(?P<offset>[-+]\d\d(:?\d\d)?))?",
    re.IGNORECASE,
)
_A_MOMENT = "a time like 2026-01-31 18:17:03"
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"),
)

Sensible = Callable[[list[float]], bool]  # It says whether a column can hold these values.
Unit = Callable[[list[float]], float | None]  # It gives the seconds in a unit of these times.


class Column(NamedTuple):
    header: str
    cells: Sequence[str]
    place: Callable[[int], str]  # of a row, by its index

    def refuse(self, index: int, expected: str, advice: str = "") -> SpecdialError:
        found = shown(self.cells[index].strip(), 40)
        return SpecdialError(f"{self.place(index)}: expected {expected}, not {found}.{advice}")


def words_of(header: str) -> list[str]:
    return re.findall(r"[^\W_]+", header)


def _plain(cell: str) -> str:
    """With ordinary digits and spaces."""
    cell = cell.strip()
    return unicodedata.normalize("NFKC", cell) if len(cell) <= LONGEST_CELL else "?"


class Numbers:
    """Reads the numbers of one file. What 1,000 means is shown by its other cells, or else by the
    one reading that makes sense of the column. Otherwise it is refused."""

    def __init__(self, columns: Iterable[Column], delimiter: str) -> None:
        """JSON has no delimiter."""
        self.delimiter = delimiter
        cells = (_plain(cell) for each in columns for cell in each.cells if not cell.isdigit())
        self.mark = next(filter(None, map(_decimal_mark, cells)), None if delimiter else ".")

    def read(self, column: Column, sensible: Sensible = lambda _: True) -> list[float]:
        """NaN for a cell that is no number."""
        return self._read(column, sensible, "" if self.delimiter == "," else ".,")

    def counts(self, column: Column) -> list[float]:
        """A count seldom has three decimals, so 2.000 is in doubt between commas too."""
        return self._read(column, _are_whole, "." if self.delimiter == "," else ".,")

    def _read(self, column: Column, sensible: Sensible, doubted: str) -> list[float]:
        texts = list(map(_plain, column.cells))
        doubts = (EITHER_WAY.fullmatch(text) for text in texts if not self.mark)
        if doubt := next((each for each in doubts if each and each[1] in doubted), None):
            marks = [mark for mark in ".," if sensible([_number(text, mark) for text in texts])]
            if len(marks) != 1:
                text, mark = doubt[0], doubt[1]
                raise SpecdialError(
                    f"{column.place(texts.index(text))}: {text} may mean {_number(text, mark):g} "
                    f"or {text.replace(mark, '')}. Save the file without thousands separators, "
                    f"or if it has none, write {text}0 here."
                )
            self.mark = marks[0]
        return [_number(text, self.mark or ".") for text in texts]


def _are_whole(values: list[float]) -> bool:
    return not any(value % 1 > 0 for value in values)


def _number(text: str, mark: str) -> float:
    if text.isdigit():
        return number_or_nan(text)
    if not _SPELLINGS[mark].fullmatch(text):
        return math.nan
    return number_or_nan(re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", "."))


def _decimal_mark(text: str) -> str | None:
    """If this cell shows it."""
    marks = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


def seconds(
    column: Column, numbers: Numbers, unit: Unit, sensible: Sensible = lambda _: True
) -> list[float]:
    """After the earliest. `unit` is asked about numbers that show none, and None refuses them."""
    if ":" in column.cells[0]:
        times = _moments(column)
    else:
        times = _counted(column, numbers.read(column, sensible), unit)
    first = min(times)
    last = max(range(len(times)), key=times.__getitem__)
    if times[last] - first > MOST_SECONDS:
        raise SpecdialError(
            f"{column.place(last)}: {shown(column.cells[last].strip())} is more than a year after "
            "the first time. Check it, or name the unit in the header, as in time_ms."
        )
    return [round(time - first, 6) for time in times]


def _counted(column: Column, values: list[float], usual: Unit) -> list[float]:
    for index, value in enumerate(values):
        if not math.isfinite(value):
            raise column.refuse(index, "a time, as a number or like 2026-01-31 18:17:03")
    first = min(values)
    words = words_of(_NO_UNIT.sub("", column.header))
    named = (UNITS[word] for word in reversed(words) if word in UNITS)
    epoch = (each for each in (1, 1e-3, 1e-6, 1e-9) if _EPOCH[0] <= first * each < _EPOCH[1])
    unit = next(named, None) or next(epoch, None)
    span = max(values) - first
    may_be_dates = _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and first % 1 and span < 31
    if unit is None and not may_be_dates:
        unit = usual(values)
    if unit is None:
        name = column.header or "time"
        days = f", or {name}_days for a spreadsheet's dates" if may_be_dates else ""
        raise SpecdialError(
            f"{column.place(0)}: cannot tell whether {shown(name)}, which spans {span:g}, counts "
            f"seconds. Name its unit in the header or key: {name}_s or {name}_ms{days}."
        )
    return [(value - first) * unit for value in values]


def _moments(column: Column) -> list[float]:
    import pandas

    days, clocks, zoned = [], [], set()
    for index, cell in enumerate(column.cells):
        parts = _MOMENT.fullmatch(_plain(cell))
        if not parts or not (parts["day"] or parts["second"]):  # 01:30 may be minutes and seconds
            raise column.refuse(index, _A_MOMENT)
        zoned.add(bool(parts["zone"]))
        if len(zoned) > 1:
            raise SpecdialError(
                f"{column.place(index)}: only some times have a zone. Give it to all, or to none."
            )
        days.append(parts["day"] or "")
        clocks.append(_iso_clock(parts))
    read = pandas.to_datetime(clocks, format="ISO8601", utc=True, errors="coerce")
    if read.hasnans:
        raise column.refuse(read.isna().argmax(), _A_MOMENT)
    times = (read - read[0]).total_seconds().to_numpy()
    if any(days):
        return (86400 * _day_numbers(column, days) + times).tolist()
    if (jumps := abs(times[1:] - times[:-1]) > 12 * 3600).any():
        raise SpecdialError(
            f"{column.place(jumps.argmax() + 1)}: the times may pass midnight here. Write them "
            "with their dates, like 2026-01-31 18:17:03."
        )
    return times.tolist()


def _iso_clock(parts: re.Match[str]) -> str:
    """pandas reads any other spelling, such as AM and PM, many times more slowly."""
    hour = int(parts["hour"])
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].upper() == "PM")
    return f"1970-01-01 {hour:02}{parts['rest'].replace(',', '.')}{parts['offset'] or 'Z'}"


def _day_numbers(column: Column, days: list[str]) -> Any:
    """An array, counted from the first row's day, in the one way of writing that fits all rows."""
    import pandas

    readings = [pandas.to_datetime(days, format=form, errors="coerce") for form in _DAYS]
    numbers = [(each - each[0]).days.to_numpy() for each in readings if not each.hasnans]
    if not numbers:
        raise column.refuse(max(each.isna().argmax() for each in readings), _A_MOMENT)
    if (doubts := numbers[0] != numbers[-1]).any():
        raise SpecdialError(
            f"{column.place(doubts.argmax())}: {shown(days[doubts.argmax()])} may start with the "
            "day or with the month. Write dates like 2026-01-31."
        )
    return numbers[0]
