"""The result file. It holds every burst, and no prompt, key or address."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec

from specdial.errors import SpecdialError
from specdial.files import read_text
from specdial.files.documents import parse_json
from specdial.quoting import shown
from specdial.tools.bench.records import (
    Burst,
    CrossCheck,
    Resume,
    RunSettings,
    Seconds,
    Summary,
    Timeline,
    VariantFacts,
)

FORMAT = 2
READABLE = (1, FORMAT)  # format 2 only adds keys
WHOLE_ANSWERS = {"latency_ms", "held", "cut"}  # A burst has all of these, or none.


@dataclass
class Result:
    settings: RunSettings
    complete: bool = False
    seconds: Seconds | None = None  # that the whole run took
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
        if any(len(WHOLE_ANSWERS & burst.keys()) in (1, 2) for burst in self.bursts):
            raise ValueError(f"a burst has only some of {', '.join(sorted(WHOLE_ANSWERS))}")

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
        advice = "is not a result of `specdial bench`. Name the JSON file that it wrote."
        try:
            content = parse_json(text, path)
            version = content["format"]
        except (json.JSONDecodeError, TypeError, KeyError):
            raise SpecdialError(f"{path} {advice}") from None
        if version not in READABLE:
            raise SpecdialError(
                f"{path} has format {shown(version, 40)}, and this specdial reads up to {FORMAT}. "
                "Use the version that wrote it."
            )
        try:
            result = msgspec.convert(content, cls)
        except msgspec.ValidationError as error:
            raise SpecdialError(
                f"{path} has a missing or wrong value ({error}), so it {advice}"
            ) from None
        if "trace" not in result.settings:  # The other settings may be missing.
            raise SpecdialError(f"{path} {advice}")
        return result
