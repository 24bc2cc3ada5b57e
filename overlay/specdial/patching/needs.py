"""What an adapter needs of SGLang, by feature. `needs/common.txt` explains the format."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from specdial.catalog.supported import version_key
from specdial.errors import SpecdialError
from specdial.patching.symbols import Function, Place, Reader, Symbol, Symbols

REFUSED = "refused"  # the section of the flags and variables under which specdial does not start
ANY_NAME, THE_REST = "_", "..."

_SECTION = re.compile(r"\[([\w,-]+)(?: from (\S+))?(?: before (\S+))?\]")
_OWNER = re.compile(r"(\S+\.py)(?: (\w+))?:")
_NAME = re.compile(r"([\w|]+)(?:\(([^()]*)\))?")


@dataclass(frozen=True)
class Need:
    feature: str
    path: str  # relative to the sglang package
    owner: str  # a class, or "" for the file itself
    names: tuple[str, ...]  # any one of them will do. With none, the file only has to exist.
    call: tuple[str, ...] | None = None  # what we pass. A keyword ends in "=".
    first: str | None = None  # the first release that it is asked of
    before: str | None = None  # the first that it is no longer asked of

    def is_for(self, release: str) -> bool:
        key = version_key(release)
        return key >= version_key(self.first or "0") and (
            self.before is None or key < version_key(self.before)
        )

    def problem(self, symbols: Symbols) -> str | None:
        if symbols.read(self.path) is None:
            return f"{self.path} is gone"
        if not self.names:
            return None
        label = f"{self.path}: {self.owner + '.' if self.owner else ''}{self.names[0]}"
        found = [each for name in self.names for each in symbols.find(self.path, self.owner, name)]
        if not found:
            return f"{label} is gone"
        misfits = [self.call is not None and _misfit(self.call, each, symbols) for each in found]
        return f"{label} {misfits[0]}" if all(misfits) else None


def _misfit(call: tuple[str, ...], symbol: Symbol, symbols: Symbols) -> str | None:
    """Why that call would fail, or would give an argument to the wrong parameter."""
    keywords = [each.removesuffix("=") for each in call if each.endswith("=")]
    positional = [each for each in call if not each.endswith("=") and each != THE_REST]
    if isinstance(symbol, Place):
        generated = symbol.definition.has_fields and "__init__" not in symbol.definition.members
        if not generated and (constructors := symbols.member(symbol, "__init__")):
            return _misfit(call, constructors[0], symbols)
        unknown = [name for name in keywords if not symbols.member(symbol, name)]
        return f"does not take {unknown[0]}" if unknown else None
    if not isinstance(symbol, Function):
        return None
    for ours, theirs in zip(positional, symbol.positional, strict=False):
        if ours not in (theirs, ANY_NAME):
            return f"takes {theirs} where specdial passes {ours}"
    surplus = [] if symbol.any_positional else positional[len(symbol.positional) :]
    surplus += [] if symbol.any_named else [name for name in keywords if name not in symbol.named]
    if surplus:
        return f"does not take {surplus[0]}"
    unfilled = symbol.required - {*symbol.positional[: len(positional)], *keywords}
    return f"also requires {min(unfilled)}" if unfilled and THE_REST not in call else None


def parse(text: str) -> Iterator[Need]:
    section = None
    uncommented = re.sub(r"#.*", "", text)
    for line in filter(None, map(str.strip, re.sub(r"\n[ ]+", " ", uncommented).splitlines())):
        if header := _SECTION.fullmatch(line):
            section = header
            continue
        owner = _OWNER.match(line)
        if not (section and owner) or _NAME.sub("", line[owner.end() :]).strip():
            raise SpecdialError(f"This is no need of a feature: {line}. Reinstall specdial.")
        for feature in section[1].split(","):
            need = Need(feature, owner[1], owner[2] or "", (), None, section[2], section[3])
            named = [_named(need, name) for name in _NAME.finditer(line, owner.end())]
            yield from named or [need]


def _named(need: Need, name: re.Match[str]) -> Need:
    call = None if name[2] is None else tuple(name[2].replace(",", " ").split())
    return replace(need, names=tuple(name[1].split("|")), call=call)


@dataclass(frozen=True)
class Survey:
    """Which needs a tree does not meet. It takes seconds, so a tree's record keeps it."""

    unmet: dict[str, list[str]]  # by feature
    files: list[str]  # that were looked for
    digest: str  # of those files, and of the needs

    @classmethod
    def of(cls, needs: list[Need], read: Reader, earlier: "Survey | None" = None) -> "Survey":
        if earlier and earlier.digest == _digest(needs, earlier.files, read):
            return earlier
        symbols = Symbols(read)
        unmet: dict[str, list[str]] = {}
        for need in needs:
            if problem := need.problem(symbols):
                unmet.setdefault(need.feature, []).append(problem)
        files = sorted(symbols.sources)
        return cls(unmet, files, _digest(needs, files, read))


def _digest(needs: list[Need], files: list[str], read: Reader) -> str:
    digest = hashlib.sha256(repr(needs).encode())
    for path in files:
        content = read(path)
        digest.update(b"absent" if content is None else hashlib.sha256(content).digest())
    return digest.hexdigest()
