"""A draft under review. A rule that reports a fault also repairs it in `config` and `tensors`,
so `check` and `convert` cannot disagree.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specdial.catalog.loaders import LATENT3, Loader
from specdial.drafts.identify import EAGLE3, OTHER_TITLES
from specdial.drafts.source import Source
from specdial.drafts.target import Target
from specdial.drafts.tensors import Array, Tensor
from specdial.quoting import abridged

CRASH, SILENT, SUSPECT = "crash", "silent", "suspect"  # the last rests on a heuristic
STAMP, STAMP_FORMAT = "specdial", 1  # the key of a converted config that holds what was decided

NO_START = "The server stops while it starts."
USELESS = "The server starts, but its accept length is near 1."
WORSE = "The server starts, but accepts fewer tokens than the draft could give."
OUT_OF_RANGE = "Its accept length is near 1, and it stops as soon as a drafted id is out of range."
CONVERT = "Convert the draft."
ASK_PUBLISHER = "Export the draft again, or ask its publisher."
OTHER_TARGET = "Give it the target that it was trained for, or use another draft."


class Finding(NamedTuple):
    code: str
    severity: str
    problem: str
    effect: str
    fix: str = CONVERT

    @property
    def repairable(self) -> bool:
        return self.fix.startswith(CONVERT)


class Serving(NamedTuple):
    """The server's flags that bear on a draft. None is unknown, or SGLang's default."""

    algorithm: str | None = None
    context: int | None = None
    any_context: bool = False  # SGLang has been told to overlook a short draft
    dtype: str | None = None
    window: int | None = None
    quantization: str | None = None
    package: Path | None = None  # the folder `sglang`, if its own class will serve the target


@dataclass
class Review:
    source: Source
    target: Target
    loader: Loader
    serving: Serving
    method: str | None
    dialect: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # by canonical name
    stamp: dict[str, Any]
    architecture: str = ""  # the class that can serve it
    made: dict[str, Array] = field(default_factory=dict)  # tensors that repairs add
    ids: Array | None = None  # the target's id of each draft token, if that can be told
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # worth knowing, but no fault

    def found(
        self, code: str, severity: str, problem: str, effect: str, fix: str = CONVERT
    ) -> bool:
        """False for a suspicion that the user has dismissed, which is then not to be repaired."""
        if severity == SUSPECT and self.method not in OTHER_TITLES:
            if code in self.stamp.get("dismissed", ()):
                return False
            fix += f" If the draft is right as it is, convert it with --dismiss {code}."
        self.findings.append(Finding(code, severity, *map(abridged, (problem, effect, fix))))
        return True

    @property
    def is_eagle3(self) -> bool:
        return self.method == EAGLE3

    @property
    def is_latent(self) -> bool:
        return self.architecture == LATENT3

    @property
    def nested(self) -> dict[str, Any]:
        return self.config.get("eagle_config") or {}

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def sglang(self) -> str:
        return f"SGLang {self.loader.release}"

    def rows(self, name: str) -> int | None:
        tensor = self.tensors.get(name)
        return tensor.shape[0] if tensor and tensor.shape else None

    def has(self, module: str) -> bool:
        """Quantised or not."""
        return any(
            name.startswith(f"{module}.") and not name.endswith(".bias") for name in self.tensors
        )
