"""vLLM's other ways to write --speculative-config on a command line."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from specdial.files import documents
from specdial.vllm_config import keys, source
from specdial.vllm_config.source import ConfigError

FLAG = "--speculative-config"
# The patches call us only for a word that starts as one of these, or as FLAG.
SYNONYMS = {
    "-sc": FLAG,
    "--spec-method": f"{FLAG}.method",
    "--spec-model": f"{FLAG}.model",
    "--spec-tokens": f"{FLAG}.{keys.TOKENS}",
}


def usual(word: str) -> str:
    """`-sc.method=mtp` becomes `--speculative-config.method=mtp`. Other words stay."""
    name, equals, value = word.partition("=")
    first, dot, rest = name.partition(".")
    first = first.replace("_", "-")
    if first != FLAG and first not in SYNONYMS:
        return word
    return SYNONYMS.get(first, FLAG) + dot + rest.replace("-", "_") + equals + value


def gathered(words: Sequence[str]) -> list[str]:
    """With one --speculative-config in place of all its parts. A single key overrides the whole."""
    others: list[str] = []
    whole, parts = None, []
    remaining = iter(words)
    for word in remaining:
        name, equals, value = usual(word).partition("=")
        flag, *path = name.split(".")
        if flag != FLAG:
            others.append(word)
            continue
        if not equals:
            value = next(remaining, "--")
            if value.startswith("--"):
                raise ConfigError(f"{word} has no value. Put one after it.")
        if path:
            parts.append((path, value))
        else:
            whole = value  # the last counts, as with any flag
    if parts:
        config = {} if whole is None else source.read(whole)
        for path, value in parts:
            _set(config, path, _value(value))
        try:
            whole = json.dumps(config, default=str)
        except RecursionError as error:
            raise documents.beyond(error, source.VALUE) from None
    return others if whole is None else [*others, FLAG, whole]


def _set(config: dict[str, Any], path: list[str], value: object) -> None:
    for key in path[:-1]:
        config = config.setdefault(key, {})
        if not isinstance(config, dict):
            raise ConfigError(f"{key} is given both a value and keys of its own. Drop one.")
    config[path[-1]] = value


def _value(text: str) -> object:
    """A number stays text, since it may be a revision. Its key's reader takes either."""
    constants = {"true": True, "false": False, "null": None, "none": None}
    if text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(json.JSONDecodeError):  # as in [ngram]
            return documents.parse_json(text, source.VALUE)
    return constants.get(text.lower(), text)
