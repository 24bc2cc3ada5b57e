"""Finds where the overlay's source uses a name that may be SGLang's."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

OVERLAY = Path(__file__).resolve().parents[2] / "specdial"
# What handles SGLang's objects on every release.
SHARED = (
    "hooks.py",
    "releases/*.py",
    "releases/common/**/*.py",
    "runtime/**/*.py",
    "cpu/backend.py",
)
WRAPPERS, SETTERS = ("wrap", "wrap_everywhere"), ("replace", "swapped")
# The overlay's names for SGLang's chief objects, which arrive untyped. Their attributes count too.
OBJECTS = {
    "args",
    "server_args",
    "scheduler",
    "worker",
    "drafter",
    "runner",
    "batch",
    "req",
    "result",
}


class Use(NamedTuple):
    name: str
    line: int
    module: str | None = None  # of SGLang's, if the name is imported from it
    is_sglangs: bool = False  # for certain, even if the overlay has a namesake
    at_import: bool = False  # whether the file cannot be imported without it


def files_for(adapter: str) -> list[Path]:
    globs = [*SHARED, f"releases/{adapter}/**/*.py"]
    return sorted({file for glob in globs for file in OVERLAY.glob(glob)})


def scan(file: Path) -> Iterator[Use]:
    tree = ast.parse(file.read_bytes())
    packages = {}  # by the name that an import binds
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            packages.update({each.asname or each.name: _package(each.name) for each in node.names})
        elif isinstance(node, ast.ImportFrom):
            package = _package(node.module or "")
            packages.update({each.asname or each.name: package for each in node.names})
            for each in node.names if package == "sglang" else ():
                yield Use(each.name, node.lineno, node.module, True, node in tree.body)
    for node in ast.walk(tree):
        for owner, name, how in _reached(node):
            parts = ast.unparse(owner).split(".")
            if packages.get(parts[0], "specdial") not in ("sglang", "specdial") or parts == [
                "self"
            ]:
                continue
            if how in WRAPPERS or (len(parts) == 1 and packages.get(parts[0]) == "sglang"):
                yield Use(name, owner.lineno, is_sglangs=True)
            elif how in SETTERS or parts[-1] in OBJECTS:
                yield Use(name, owner.lineno)


def _reached(node: ast.AST) -> Iterator[tuple[ast.expr, str, str | None]]:
    """An object, a name on it, and the function of ours that changes it."""
    match node:
        case ast.Attribute():
            yield node.value, node.attr, None
        case ast.Call(func=ast.Name(id=called), args=[owner, ast.Constant(value=str(name)), *_]):
            if called in WRAPPERS:
                yield owner, name, called
        case ast.Call(func=ast.Name(id=called), args=[owner]) if called in SETTERS:
            yield from ((owner, each.arg, called) for each in node.keywords if each.arg)


def _package(module: str) -> str:
    return module.partition(".")[0]
