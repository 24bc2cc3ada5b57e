"""Reads the signatures of hooked names from SGLang's source, without importing it."""

import ast
from collections.abc import Iterator
from functools import lru_cache


def signature(source: bytes | None, name: str) -> str | None:
    """A function's parameters, "" for any other name, and None if it is not defined."""
    return _definitions(source).get(name) if source else None


@lru_cache(maxsize=64)
def _definitions(source: bytes) -> dict[str, str]:
    try:
        return dict(_walk(ast.parse(source).body, ""))
    except SyntaxError:
        return {}


def _walk(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield prefix + node.name, ""
            yield from _walk(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name, _parameters(node.args)
        elif isinstance(node, ast.AnnAssign):
            yield prefix + ast.unparse(node.target), ""
        elif isinstance(node, ast.Assign):
            yield from ((prefix + ast.unparse(target), "") for target in node.targets)
        elif isinstance(node, ast.If | ast.Try):
            yield from _walk([*node.body, *node.orelse], prefix)


def _parameters(args: ast.arguments) -> str:
    """Names, order and optionality matter to a caller; annotations and default values do not."""
    names = [arg.arg for arg in (*args.posonlyargs, *args.args)]
    required = len(names) - len(args.defaults)
    parts = [name + "=" * (index >= required) for index, name in enumerate(names)]
    if args.vararg or args.kwonlyargs:
        parts.append("*" + (args.vararg.arg if args.vararg else ""))
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    parts += [arg.arg + "=" * (default is not None) for arg, default in keywords]
    if args.kwarg:
        parts.append("**" + args.kwarg.arg)
    return f"({', '.join(parts)})"
