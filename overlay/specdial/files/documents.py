"""JSON and YAML. A fault gets one message, with its line."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from specdial.errors import SpecdialError
from specdial.files.text import MOST_BYTES, Sample, limited, read_text, size_text, warn
from specdial.quoting import shown

MOST_CONFIG_BYTES = 128 << 10  # PyYAML takes seconds for more
MOST_CONFIG_VALUES = 20_000  # with each alias written out

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class LimitError(SpecdialError):
    def __init__(self, place: object, fault: str) -> None:
        super().__init__(f"{place} {fault}, which is beyond specdial's limits. Check it.")

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecdialError, self.args


class Repeats:
    """Warns of keys that an object has twice. Parsers keep the last value, and say nothing."""

    def __init__(self, place: object) -> None:
        self.place = place
        self.told: set[str] = set()

    def check(self, keys: Iterable[str]) -> None:
        for key, count in Counter(keys).items():
            if count > 1 and key not in self.told and len(self.told) < 10:
                self.told.add(key)
                warn(self.place, f"the key {shown(key)} is repeated, and its last value is used.")

    def build(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            self.check(key for key, _ in pairs)
        return built


def parse_json(content: str | bytes, place: object, quiet: bool = False) -> Any:
    """Leaves JSONDecodeError and UnicodeDecodeError to the caller, who knows the way out."""
    try:
        return json.loads(content, object_pairs_hook=None if quiet else Repeats(place).build)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise
    except (RecursionError, ValueError) as error:
        raise beyond(error, place) from None


def beyond(error: Exception, place: object) -> LimitError:
    """For Python's own limits. Only its limit on digits is a bare ValueError."""
    deep = isinstance(error, RecursionError)
    return LimitError(place, "is nested too deep" if deep else "has a number with too many digits")


def parse_yaml(text: str, place: object) -> Any:
    repeats = Repeats(place)
    try:
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:
            if isinstance(node, yaml.MappingNode):
                repeats.check(key.value for key, _ in node.value if type(key.value) is str)
                nodes.extend(itertools.chain.from_iterable(node.value))
            elif isinstance(node, yaml.SequenceNode):
                nodes.extend(node.value)
            if len(nodes) > MOST_CONFIG_VALUES:  # An alias can stand for itself.
                raise LimitError(place, f"holds more than {MOST_CONFIG_VALUES:,} values")
        return yaml.safe_load(text)
    except RecursionError as error:
        raise beyond(error, place) from None
    except LimitError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # All but the first are PyYAML's for a value that does not fit its type, like 2026-13-45.
        mark = getattr(error, "problem_mark", None)
        where = f"{place}, line {mark.line + 1}" if mark else place
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
        raise SpecdialError(f"{where}: not valid YAML or JSON ({problem:.100}). Mend it.") from None


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MOST_CONFIG_BYTES), path)


def json_rows(text: str, path: Path) -> list[tuple[Any, str]]:
    """Any sequence of JSON values, on one line each or not. An array stands for its items."""
    return list(rows_of(Sample(text, str(path))))


def rows_of(sample: Sample, advice: str = "Mend the line.") -> Iterator[tuple[Any, str]]:
    """The same, one by one, each with its place. `advice` is for a line that is not JSON."""
    return limited(_rows(sample, advice), sample.name)


def _rows(sample: Sample, advice: str) -> Iterator[tuple[Any, str]]:
    text, name = sample.text, sample.name
    decoder = json.JSONDecoder(object_pairs_hook=Repeats(name).build)
    item: int | None = None  # how many of an open array's items have been read
    start, end, line = 0, 0, 1
    any_row = False
    while (position := _past_separators(text, end)) < len(text):
        line += text.count("\n", start, position)
        start = position
        if text[start] == ("[" if item is None else "]"):
            item = 0 if item is None else None
            end = start + 1
            continue
        place = f"{name}, line {line}" if item is None else f"{name}, line {line}, item {item + 1}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if not (sample.cut and (error.pos >= len(text) - 1 or "Unterminated" in error.msg)):
                raise SpecdialError(
                    f"{name}, line {error.lineno}: not valid JSON ({error.msg}). {advice}"
                ) from None
            if not any_row:
                raise LimitError(place, f"is one record of over {size_text(MOST_BYTES)}") from None
            return
        except (RecursionError, ValueError) as error:
            raise beyond(error, place) from None
        item = None if item is None else item + 1
        any_row = True
        yield value, place
    if item is not None and not sample.cut:
        raise SpecdialError(f"{name}, line {line}: not valid JSON (no closing ]). Is it cut short?")


def _past_separators(text: str, position: int) -> int:
    match = _BETWEEN_ROWS.match(text, position)
    assert match is not None
    return match.end()
