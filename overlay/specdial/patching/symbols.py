"""Finds names and signatures in SGLang's source, without importing it."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

Reader = Callable[[str], bytes | None]  # a file of the sglang package, or None if it is absent

# From 0.5.20, ServerArgs is put together at run time from the classes in these modules.
FLAGS, FLAG_GROUPS = "ServerArgs", "sglang.srt.arg_groups.fields."
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Function(NamedTuple):
    positional: tuple[str, ...]  # without `self`
    named: frozenset[str]
    required: frozenset[str]
    any_positional: bool
    any_named: bool


class Imported(NamedTuple):
    module: str  # it starts with dots if it is relative
    name: str


class Class(NamedTuple):
    bases: list[str]
    members: "Scope"
    has_fields: bool  # whether a decorator, such as `dataclass`, may give it a constructor


class Place(NamedTuple):
    """A class, and the file in which the names of its bases are looked up."""

    path: str
    definition: Class


# Platforms may each define a name. None stands for a value, and for another library's name.
Scope = dict[str, list[Function | Imported | Class | None]]
Symbol = Function | Place | None


class Symbols:
    """Follows imports and base classes, so a name that has only moved is still found."""

    def __init__(self, read: Reader) -> None:
        self._read = read
        self.sources: dict[str, bytes | None] = {}

    def read(self, path: str) -> bytes | None:
        if path not in self.sources:
            self.sources[path] = self._read(path)
        return self.sources[path]

    def find(self, path: str, owner: str, name: str) -> list[Symbol]:
        """Each definition of a name, in a class of the file or, with no owner, in the file."""
        if not owner:
            return list(self._global(path, name))
        classes = (each for each in self._global(path, owner) if isinstance(each, Place))
        found = [symbol for place in classes for symbol in self.member(place, name)]
        if not found and owner == FLAGS:
            found = [each for group in self._groups(path) for each in self.find(path, group, name)]
        return found

    def member(self, place: Place, name: str) -> list[Symbol]:
        if own := place.definition.members.get(name):
            return [each if isinstance(each, Function) else None for each in own]
        bases = (each for base in place.definition.bases for each in self._global(place.path, base))
        parents = (each for each in bases if isinstance(each, Place) and each != place)
        return next(filter(None, (self.member(parent, name) for parent in parents)), [])

    def file_of(self, module: str) -> str | None:
        package, *parts = module.split(".")
        paths = ("/".join(parts) + ".py", "/".join([*parts, "__init__.py"]))
        existing = (path for path in paths if self.read(path) is not None)
        return next(existing, None) if package == "sglang" else None

    def _groups(self, path: str) -> list[str]:
        return [
            name
            for name, (first, *_) in scope_of(self.read(path) or b"").items()
            if isinstance(first, Imported) and first.module.startswith(FLAG_GROUPS)
        ]

    def _global(self, path: str, name: str, trail: tuple[str, ...] = ()) -> Iterator[Symbol]:
        if path in trail:
            return
        scope = scope_of(self.read(path) or b"")
        for each in scope.get(name) or scope.get("*", []):
            if not isinstance(each, Imported):
                yield Place(path, each) if isinstance(each, Class) else each
                continue
            module, wanted = _absolute(each.module, path), name if each.name == "*" else each.name
            source = self.file_of(module)
            found = list(self._global(source, wanted, (*trail, path))) if source else []
            yield from found or [None] * (each.name != "*")


def _absolute(module: str, path: str) -> str:
    levels = len(module) - len(module.lstrip("."))
    parents = ["sglang", *path.split("/")][:-levels] if levels else []
    return ".".join(filter(None, [*parents, module.lstrip(".")]))


@lru_cache(maxsize=2048)
def scope_of(source: bytes) -> Scope:
    try:
        return _scope(ast.parse(source).body, in_class=False)
    except (SyntaxError, ValueError):
        return {}


def _scope(body: list[ast.stmt], in_class: bool) -> Scope:
    scope: Scope = defaultdict(list)
    for node in _statements(body):
        if isinstance(node, ast.ClassDef):
            bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
            members = _scope(node.body, in_class=True)
            scope[node.name].append(Class(bases, members, bool(node.decorator_list)))
        elif isinstance(node, _FUNCTIONS):
            scope[node.name].append(_function(node, in_class))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported = Imported("." * node.level + (node.module or ""), alias.name)
                scope[alias.asname or alias.name].append(imported)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                scope[alias.asname or alias.name].append(None)
        for target in _targets(node):
            if isinstance(target, ast.Name):
                scope[target.id].append(None)
    for name in _set_on_self(body) if in_class else ():
        scope.setdefault(name, [None])
    return dict(scope)


def _set_on_self(body: list[ast.stmt]) -> Iterator[str]:
    for method in _statements(body):
        for node in _statements(method.body) if isinstance(method, _FUNCTIONS) else ():
            for target in _targets(node):
                if isinstance(target, ast.Attribute) and getattr(target.value, "id", "") == "self":
                    yield target.attr


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Of one scope, with those under `if`, `try` and the like."""
    for node in body:
        yield node
        if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            continue
        runs = getattr(getattr(node, "test", None), "id", "") != "TYPE_CHECKING"
        for block in ("body", "orelse", "finalbody", "handlers", "cases")[not runs :]:
            yield from _statements(getattr(node, block, []))


def _targets(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        yield node.target
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            yield from target.elts if isinstance(target, ast.Tuple) else [target]


def _function(node: ast.FunctionDef | ast.AsyncFunctionDef, in_class: bool) -> Function:
    args = node.args
    is_bound = in_class and "staticmethod" not in map(ast.unparse, node.decorator_list)
    positional = [arg.arg for arg in (*args.posonlyargs, *args.args)][is_bound:]
    keywords = dict(zip((arg.arg for arg in args.kwonlyargs), args.kw_defaults, strict=True))
    required = positional[: max(len(positional) - len(args.defaults), 0)]
    required += [name for name, default in keywords.items() if default is None]
    named = frozenset([*positional, *keywords])
    return Function(
        tuple(positional), named, frozenset(required), bool(args.vararg), bool(args.kwarg)
    )
