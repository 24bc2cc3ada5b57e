"""An installed or checked-out SGLang, and the record of what was applied to it."""

import json
import re
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from specdial.errors import SpecdialError
from specdial.patching.needs import Survey
from specdial.patching.symbols import Reader

RECORD, RECORD_FORMAT = ".specdial.json", 1

# Finds the package without running it. The first path entry would be the current folder.
_LOCATE = """
import importlib.util, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.find_spec(sys.argv[1])
print("found=" + (spec and spec.origin or ""))
"""


def locate(package: str, python: str) -> Path | None:
    """The package's folder, if that interpreter can import it."""
    try:
        command = [python, "-c", _LOCATE, package]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "strerror", None) or "it failed"
        raise SpecdialError(
            f"Cannot run {python}: {reason}. Give --python the path of a Python interpreter."
        ) from error
    found = re.search(r"^found=(.+)$", output, re.MULTILINE)
    return Path(found[1]).parent if found else None


def version_of(read: Reader) -> str:
    """What a tree calls itself. Checkouts often have none, or a stale one."""
    text = (read("_version.py") or b"").decode(errors="replace")
    found = re.search(r"""^__version__ = .*?['"](.+?)['"]""", text, re.MULTILINE)
    return found[1] if found else "unknown"


@dataclass(frozen=True)
class Record:
    """Holds the patches themselves, so that any later specdial can take them out again."""

    release: str
    untested: bool
    patches: dict[str, str]
    # The first records have neither of these.
    left_out: dict[str, str] = field(default_factory=dict)  # patches, with their conflicts
    survey: Survey | None = None

    def encode(self) -> bytes:
        return json.dumps({"format": RECORD_FORMAT, **asdict(self)}, indent=1).encode() + b"\n"


@dataclass(frozen=True)
class Tree:
    root: Path  # the sglang package

    @classmethod
    def of_python(cls, python: str = sys.executable) -> "Tree":
        found = locate("sglang", python)
        if not found:
            raise SpecdialError(
                f"{python} has no SGLang. Install it there, or name another with --python PATH "
                "or --source DIR."
            )
        return cls(found)

    @classmethod
    def of_source(cls, folder: Path) -> "Tree":
        for root in (folder / "python" / "sglang", folder / "sglang", folder):
            if (root / "srt").is_dir():
                return cls(root.resolve())
        raise SpecdialError(
            f"{folder} holds no SGLang. Give --source a checkout's root, or the folder that "
            "holds sglang/."
        )

    def read(self, path: str) -> bytes | None:
        try:
            return (self.root / path).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise SpecdialError(
                f"Cannot read {self.root / path}: {error.strerror}. Run as a user who can."
            ) from error

    @property
    def version(self) -> str:
        return version_of(self.read)

    def record(self) -> Record | None:
        content = self.read(RECORD)
        if content is None:
            return None
        try:
            fields = json.loads(content)
            if fields["format"] <= RECORD_FORMAT:
                survey = Survey(**fields["survey"]) if fields.get("survey") else None
                patches, left_out = dict(fields["patches"]), dict(fields.get("left_out", {}))
                return Record(fields["release"], fields["untested"], patches, left_out, survey)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise SpecdialError(
                f"{self.root / RECORD} is damaged. Delete it and run the command again."
            ) from error
        raise SpecdialError(f"A newer specdial wrote {self.root / RECORD}. Upgrade specdial.")
