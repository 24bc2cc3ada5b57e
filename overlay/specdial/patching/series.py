"""The patch series that ship with specdial, one for each supported release."""

import email
import hashlib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from specdial.catalog.features import CORE
from specdial.catalog.supported import RELEASES, version_key
from specdial.errors import SpecdialError
from specdial.patching import diff, needs
from specdial.patching.symbols import Reader

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the patches inside the package; a clone has them at its top level.
ROOT = _PACKAGE / "patches" if (_PACKAGE / "patches").is_dir() else _PACKAGE.parents[1] / "patches"


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def feature_of(patch: str) -> str:
    return email.message_from_string(patch).get("Feature", CORE)


@cache
def needs_of(adapter: str) -> list[needs.Need]:
    files = (ROOT / "needs" / f"{name}.txt" for name in ("common", adapter))
    return [need for file in files for need in needs.parse(file.read_text(encoding="utf-8-sig"))]


@dataclass(frozen=True)
class Series:
    folder: Path

    @property
    def release(self) -> str:
        return self.folder.name.removeprefix("sglang-")

    def _lines(self, name: str) -> list[str]:
        lines = (self.folder / name).read_text(encoding="utf-8-sig").splitlines()
        return [line.strip() for line in lines if line.strip() and not line.startswith("#")]

    @cached_property
    def files(self) -> dict[str, Path]:
        """Each patch's, by name. A line such as ../sglang-1.0.1/NAME borrows another series'."""
        return {Path(line).name: (self.folder / line).resolve() for line in self._lines("series")}

    @cached_property
    def patches(self) -> dict[str, str]:
        return {name: self.text_of(file) for name, file in self.files.items()}

    def text_of(self, file: Path) -> str:
        """A patch passes its release to `specdial.hooks`, so a borrowed one gets this release."""
        owner = Series(file.parent).release
        return file.read_text(encoding="utf-8-sig").replace(f'"{owner}"', f'"{self.release}"')

    @cached_property
    def hunks(self) -> list[diff.Hunk]:
        return [hunk for patch in self.patches.values() for hunk in diff.parse(patch)]

    @cached_property
    def retired(self) -> list[diff.Hunk]:
        """Those of earlier versions of specdial, which a tree without its record may still hold."""
        files = self.folder.glob("retired.diff")
        return [hunk for file in files for hunk in diff.parse(file.read_text(encoding="utf-8-sig"))]

    @cached_property
    def needs(self) -> list[needs.Need]:
        """Of the features that this release has."""
        release = RELEASES[self.release]
        every, lacking = needs_of(release.adapter), release.lacking
        return [each for each in every if each.is_for(self.release) and each.feature not in lacking]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {path: digest for digest, path in map(str.split, self._lines("fingerprints"))}

    def differing_files(self, read: Reader) -> list[str]:
        known = self.fingerprints.items()
        return [path for path, digest in known if fingerprint(read(path) or b"") != digest]

    def edited_share(self, read: Reader) -> float:
        return len(self.differing_files(read)) / len(self.fingerprints)


def shipped() -> list[Series]:
    """Oldest first."""
    series = [Series(folder) for folder in ROOT.glob("sglang-*")]
    return sorted(series, key=lambda one: version_key(one.release))


def for_release(release: str) -> Series:
    by_release = {series.release: series for series in shipped()}
    if release not in by_release:
        raise SpecdialError(
            f"specdial has no patches for SGLang {release}. It supports {', '.join(by_release)}."
        )
    return by_release[release]
