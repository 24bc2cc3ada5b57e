"""Finds in the overlay's source every name that may be SGLang's.

Most of SGLang's objects arrive untyped, so this errs on the side of too many names.
"""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from specdial.catalog.supported import RELEASES

OVERLAY = Path(__file__).resolve().parents[2] / "specdial"
# What handles SGLang's objects on every release.
SHARED = (
    "catalog/methods.py",
    "releases/*.py",
    "releases/common/**/*.py",
    "runtime/**/*.py",
    "control/switch.py",
    "cpu/backend.py",
    "tools/gpucheck/audit.py",
    "../specdial_dev/cpu/wiring.py",
)


@dataclass
class Usage:
    imports: set[tuple[str, str]] = field(default_factory=set)  # a module, and a name from it
    modules: set[str] = field(default_factory=set)  # imported whole, or named in a string
    attributes: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # keywords of calls, and strings

    @property
    def names(self) -> set[str]:
        return self.attributes | self.words

    def mentions(self, name: str) -> bool:
        return name in self.names or any(name == imported for _, imported in self.imports)


def files_for(release: str) -> list[Path]:
    """A release that has no adapter yet may get any of them."""
    records = [RELEASES[release]] if release in RELEASES else RELEASES.values()
    adapters = {record.adapter for record in records}
    globs = [*SHARED, *(f"releases/{adapter}/**/*.py" for adapter in adapters)]
    return sorted({file for glob in globs for file in OVERLAY.glob(glob)})


def scan(files: Iterable[Path]) -> Usage:
    usage = Usage()
    for file in files:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        foreign = _note_imports(nodes, usage)
        for node in nodes:
            _note_names(node, foreign, usage)
    return usage


def _note_imports(nodes: list[ast.AST], usage: Usage) -> set[str]:
    """Returns the names that stand for other libraries, such as `torch`."""
    foreign = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                if _package(alias.name) == "sglang":
                    usage.modules.add(alias.name)
                elif _package(alias.name) != "specdial":
                    foreign.add(alias.asname or _package(alias.name))
        elif isinstance(node, ast.ImportFrom) and _package(node.module or "") == "sglang":
            usage.imports.update((str(node.module), alias.name) for alias in node.names)
    return foreign


def _note_names(node: ast.AST, foreign: set[str], usage: Usage) -> None:
    match node:
        case ast.Attribute(value=ast.Name(id="self")):
            pass
        case ast.Attribute() if _root(node) not in foreign:
            usage.attributes.add(node.attr)
        case ast.Call():  # as in `swapped(module, NAME=...)`, or a dataclass's fields
            usage.words.update(keyword.arg for keyword in node.keywords if keyword.arg)
        case ast.Constant(value=str(text)) if text.isidentifier():  # for `wrap` and `getattr`
            usage.words.add(text)
        case ast.Constant(value=str(text)) if text.startswith("sglang."):  # for `on_import`
            usage.modules.add(text)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None
