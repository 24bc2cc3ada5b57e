"""The result file. It holds every burst, and no prompt, key or address."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import UnionType
from typing import Any

from specdial.errors import SpecdialError
from specdial.files import documents, read_text
from specdial.tools.bench.records import (
    Burst,
    CrossCheck,
    Resume,
    RunSettings,
    Summary,
    Timeline,
    VariantFacts,
)

FORMAT = 2
READABLE = (1, FORMAT)  # format 2 only adds keys
# The keys that a file's bursts must have. The records' annotations check nothing at run time.
BURST_FIELDS: dict[str, type | UnionType] = {
    "part": str,
    "variant": str,
    "load": int | float,
    "round": int,
    "rate": int | float,
    "tpot_ms": list,
    "ttft_ms": list,
    "verifies": int,
    "accepted": int,
}


@dataclass
class Result:
    settings: RunSettings
    complete: bool = False
    notes: list[str] = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)  # of variants that alternated
    variants: dict[str, VariantFacts] = field(default_factory=dict)
    cross_check: CrossCheck | None = None
    resume: Resume | None = None
    summary: Summary = field(default_factory=lambda: Summary())
    bursts: list[Burst] = field(default_factory=list)
    timelines: dict[str, Timeline] = field(default_factory=dict)  # by variant

    def __post_init__(self) -> None:
        self.path: Path | None = None

    def claim(self, path: Path) -> None:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise SpecdialError(f"{path} exists. Name another --out, or remove it.") from None
        except OSError as error:
            raise SpecdialError(f"Cannot write {path}: {error.strerror}. Name another.") from None
        self.path = path

    def save(self) -> None:
        """Through a second file, so that an interruption leaves the last version whole."""
        assert self.path is not None
        partial = self.path.with_name(f".{self.path.name}.partial")
        content = {"format": FORMAT, **asdict(self)}
        partial.write_text(json.dumps(content, separators=(",", ":")) + "\n")
        partial.replace(self.path)

    @classmethod
    def read(cls, path: Path) -> "Result":
        text = read_text(path)
        try:
            content = documents.parse_json(text, path)
            version = content.pop("format")
            if version in READABLE:
                result = cls(**content)
                if all(map(_is_burst, result.bursts)) and result.settings["trace"]:
                    return result
                raise ValueError
        except documents.LimitError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            raise SpecdialError(
                f"{path} is not a result of `specdial bench`. Name the JSON file that it wrote."
            ) from None
        raise SpecdialError(
            f"{path} has format {version!r:.40}, and this specdial reads up to {FORMAT}. Use the "
            "version that wrote it."
        )


@contextmanager
def stored(path: Path) -> Iterator[Result]:
    """A result to work on. Most of its values are first looked at there, so faults show late."""
    result = Result.read(path)
    try:
        yield result
    except SpecdialError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise SpecdialError(
            f"{path} has a missing or wrong value ({error!r:.100}). Name the file as "
            "`specdial bench` wrote it."
        ) from error


def _is_burst(burst: Any) -> bool:
    typed = all(isinstance(burst[name], kind) for name, kind in BURST_FIELDS.items())
    if not typed or not 1e-9 < burst.get("speed", 1) < 1e12:
        return False
    return 1e-9 < burst["rate"] < 1e12 and 0 < burst["load"] < 10**6
