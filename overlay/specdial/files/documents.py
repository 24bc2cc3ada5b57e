"""JSON and YAML, within limits that keep whatever walks or prints a value quick."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from specdial.errors import SpecdialError
from specdial.files.text import MOST_BYTES, Sample, limited, read_text, size_text, warn
from specdial.quoting import shown

MOST_DEPTH = 64
MOST_DIGITS = 100
MOST_VALUES = 5_000_000
MOST_CONFIG_BYTES = 128 << 10  # PyYAML takes seconds for more
MOST_CONFIG_VALUES = 20_000  # with each alias written out

_TOO_DEEP = f"is nested more than {MOST_DEPTH} deep"
_TOO_LONG = f"has a number of more than {MOST_DIGITS} digits"
_LARGEST = 10**MOST_DIGITS
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class LimitError(SpecdialError):
    def __init__(self, place: object, fault: str) -> None:
        super().__init__(f"{place} {fault}, which is beyond specdial's limits. Check it.")

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecdialError, self.args


def require_modest(value: Any, place: object, most: int = MOST_VALUES) -> None:
    """Refuses what is nested too deep, is too large once written out, or has an endless number."""
    for level in _levels(value, _members, place, most):
        if any(type(each) is int and abs(each) >= _LARGEST for each in level):
            raise LimitError(place, _TOO_LONG)


def _levels(
    root: Any, inside: Callable[[Any], Iterable[Any]], place: object, most: int
) -> Iterator[list[Any]]:
    level, left = [root], most
    for _ in range(MOST_DEPTH + 1):
        yield level
        level = list(itertools.islice(itertools.chain.from_iterable(map(inside, level)), left + 1))
        left -= len(level)
        if left < 0:
            raise LimitError(place, f"holds more than {most:,} values once written out")
        if not level:
            return
    raise LimitError(place, _TOO_DEEP)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return itertools.chain(value, value.values())
    return value if isinstance(value, (list, tuple, set)) else ()


def _nodes(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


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


def parse_json(
    content: str | bytes, place: object, most: int = MOST_VALUES, quiet: bool = False
) -> Any:
    """Leaves JSONDecodeError and UnicodeDecodeError to the caller, who knows the way out."""
    try:
        value = json.loads(content, object_pairs_hook=None if quiet else Repeats(place).build)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise
    except (RecursionError, ValueError) as error:
        raise _beyond(error, place) from None
    require_modest(value, place, most)
    return value


def _beyond(error: Exception, place: object) -> LimitError:
    """Python's own limits are far above ours, and only its limit on digits is a bare ValueError."""
    return LimitError(place, _TOO_DEEP if isinstance(error, RecursionError) else _TOO_LONG)


def parse_yaml(text: str, place: object) -> Any:
    repeats = Repeats(place)
    try:
        # Before any value is built, since a merge key copies what its alias stands for.
        root = yaml.compose(text, yaml.SafeLoader)
        for level in _levels(root, _nodes, place, MOST_CONFIG_VALUES):
            for node in level:
                if isinstance(node, yaml.MappingNode):
                    repeats.check(key.value for key, _ in node.value if type(key.value) is str)
                elif node and node.tag.endswith(":int") and len(node.value) > MOST_DIGITS:
                    raise LimitError(place, _TOO_LONG)
        return yaml.SafeLoader("").construct_document(root) if root else None
    except RecursionError as error:
        raise _beyond(error, place) from None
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
            raise _beyond(error, place) from None
        item = None if item is None else item + 1
        any_row = True
        yield value, place
    if item is not None and not sample.cut:
        raise SpecdialError(f"{name}, line {line}: not valid JSON (no closing ]). Is it cut short?")


def _past_separators(text: str, position: int) -> int:
    match = _BETWEEN_ROWS.match(text, position)
    assert match is not None
    return match.end()
