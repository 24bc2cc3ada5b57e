"""Reads the value of --speculative-config, in whichever form it came."""

import ast
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.files import documents, read_text
from specdial.files.documents import MOST_CONFIG_BYTES, LimitError
from specdial.quoting import abridged, shown

EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 3}'
VALUE = "the value of --speculative-config"


class ConfigError(SpecdialError):
    def __init__(self, problem: str) -> None:
        super().__init__(abridged(f"--speculative-config: {problem}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return SpecdialError, self.args


def read(value: object) -> dict[str, Any]:
    """Keys that are null are left out, since that is how vLLM writes a default."""
    if isinstance(value, str | Path):
        text = str(value).strip()
        value = _inline(text) if text.startswith(("{", "[")) else _file(text)
    if not isinstance(value, Mapping) or not value:
        raise ConfigError(f"it must hold keys and values, like {EXAMPLE}, not {shown(value)}.")
    for key in ("speculative_config", "speculative-config"):  # a whole file of `vllm serve`
        if key in value:
            inner = value[key]
            return read(_inline(inner) if isinstance(inner, str) else inner)
    config = {str(key).strip().replace("-", "_"): item for key, item in value.items()}
    if len(config) < len(value):
        raise ConfigError("a key is there twice, in two spellings. Keep one.")
    return {key: item for key, item in config.items() if item is not None}


def _inline(text: str, place: object = VALUE) -> Any:
    if len(text) > MOST_CONFIG_BYTES:
        raise LimitError(place, f"has more than {MOST_CONFIG_BYTES:,} characters")
    try:
        return documents.parse_json(text, place)
    except json.JSONDecodeError as error:
        # Model cards show Python, and older releases pass a YAML mapping on as its repr.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _python(text, place)
        near = text[max(error.pos - 40, 0) : error.pos + 30]
        raise ConfigError(
            f"not valid JSON ({error.msg}, at character {error.pos + 1}, in {shown(near)}). "
            f"In a shell, put it in single quotes: '{EXAMPLE}'."
        ) from None


def _python(text: str, place: object) -> Any:
    tree = ast.parse(text, mode="eval")
    value = ast.literal_eval(tree)
    repeats = documents.Repeats(place)
    for node in ast.walk(tree):
        if isinstance(node, ast.Dict):
            repeats.check(str(key.value) for key in node.keys if isinstance(key, ast.Constant))
    return value


def _file(name: str) -> Any:
    path = Path(name).expanduser()
    with contextlib.suppress(OSError):
        if not name or not path.exists():
            raise ConfigError(f"{shown(name)} is neither a file nor JSON like {EXAMPLE}.")
    try:
        text = read_text(path, MOST_CONFIG_BYTES)
        with contextlib.suppress(ConfigError):  # first, since YAML forbids JSON's tabs
            return _inline(text.strip(), path)
        return documents.parse_yaml(text, path)
    except SpecdialError as error:
        raise ConfigError(str(error)) from None
