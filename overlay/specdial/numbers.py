"""The one parser of whole numbers, for flags and config files."""

import argparse
import math
import re
from collections.abc import Callable

from specdial.quoting import shown


def whole_number(value: object, least: int = 0) -> int | None:
    """None unless it is one, and `least` or more. The caller words the error."""
    if isinstance(value, list | tuple | dict) or (isinstance(value, int) and abs(value) >= 10**9):
        return None  # `str` may fail on these, or never end
    text = str(value).strip()
    # Nine digits hold any count, and fit the 32-bit integers that counts end up in.
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or int(text) < least:
        return None
    return int(text)


def count_argument(least: int, below: float = math.inf) -> Callable[[str], int]:
    """A `type` for argparse. Like `int`, it allows 1_000."""

    def parse(text: str) -> int:
        number = whole_number(text.replace("_", ""), least)
        if number is None or number >= below:
            span = "up" if below == math.inf else f"to {below - 1:.0f}"
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {least} {span}, not {shown(text)}"
            )
        return number

    return parse


def number_or_nan(text: str) -> float:
    """NaN fails every test of a range, so one message serves for text and for a wrong number."""
    try:
        return float(text)
    except ValueError:
        return float("nan")
