"""Reads a server's command line as an operator pastes it, without SGLang."""

import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from specdial.errors import SpecdialError
from specdial.files.documents import read_yaml
from specdial.vllm_config import spellings

SYNONYMS = {"pipeline_parallel_size": "pp_size"}
# SGLang takes the start of a flag for the whole, and its own recipes shorten these.
SHORTENED = ("model_path", "speculative_algorithm", "speculative_draft_model_path", "pp_size")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Line(NamedTuple):
    flags: list[str]
    variables: dict[str, str]  # that were set in front of the launcher


def split(words: list[str], model_may_lead: bool = True) -> Line:
    """Takes `NAME=VALUE python -m sglang.launch_server`, `sglang serve` and the like away.

    `model_may_lead` says whether this release has `sglang serve MODEL`.
    """
    if len(words) == 1 and not re.match(r"--[\w.-]+=", words[0]):  # the line is in quotes
        try:
            words = shlex.split(words[0].replace("\\\n", ""))
        except ValueError as error:
            raise SpecdialError(f"Cannot read the command: {error}. Check its quotes.") from None
    if not words or words[0].startswith("--"):
        return Line(words, {})
    for end, word in enumerate(words, 1):
        is_serve = word == "serve" and Path(words[end - 2]).name == "sglang"
        if is_serve or word == "sglang.launch_server":
            matches = filter(None, map(_ASSIGNMENT.fullmatch, words[:end]))
            flags = words[end:]
            if is_serve and model_may_lead and flags and not flags[0].startswith("-"):
                flags = ["--model-path", *flags]
            return Line(flags, {match[1]: match[2] for match in matches})
    if words[0].startswith("-"):
        return Line(words, {})
    raise SpecdialError(
        f"{words[0]!r:.80} is no server flag. Give the flags alone, or a whole command with "
        "`python -m sglang.launch_server` or `sglang serve`."
    )


def given(flags: list[str]) -> dict[str, Any]:
    """The first value of each flag, by its field, over those of `--config`. A bare flag is True."""
    values: dict[str, Any] = {}
    words = spellings.gathered(flags)
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            values[_field(name)] = value if equals else following.startswith("--") or following
    if isinstance(path := values.get("config"), str):
        stored = read_yaml(Path(path))
        if isinstance(stored, dict):
            return {_field(str(name)): value for name, value in stored.items()} | values
    return values


def _field(name: str) -> str:
    field = name.lstrip("-").replace("-", "_")
    whole = (each for each in SHORTENED if len(field) > 1 and each.startswith(field))
    return next(whole, SYNONYMS.get(field, field))
