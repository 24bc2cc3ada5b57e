"""An operator's server flags, taken apart so that each variant can have its share."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdial.catalog import methods
from specdial.control.config_file import typed_schedule
from specdial.control.settings import (
    FIELDS,
    LOOKUP,
    SCHEDULE,
    STATE,
    THRESHOLD,
    Settings,
    SettingsError,
    flag,
)
from specdial.errors import SpecdialError
from specdial.files import documents, read_text
from specdial.numbers import whole_number
from specdial.releases.common import lookup_flags
from specdial.vllm_config import keys, load, source, spellings
from specdial.vllm_config.method import SUFFIX

CONFIG = "--speculative-config"
ALGORITHM = "--speculative-algorithm"
# Each server gets its own.
PRIVATE = ("--host", "--port", "--nccl-port", "--api-key", "--admin-api-key")
ADAPTIVE = ("--speculative-adaptive", "--speculative-adaptive-config")
SPECULATIVE = re.compile(r"--(speculative-|enable-multi-layer-eagle)")
SECRET = re.compile(r"key|secret|passw|credential|header|(?<!per)-token$|extra-config|://.*@")
DEFAULT_DEPTH = 3
DRAFT = "--speculative-draft-model-path"
STEPS = "--speculative-num-steps"
DRAFT_TOKENS = "--speculative-num-draft-tokens"
SHAPE = (STEPS, DRAFT_TOKENS, "--speculative-eagle-topk")

Options = dict[str, list[str]]


@dataclass(frozen=True)
class Flags:
    common: Options
    speculation: Options  # without anything that follows the load
    control: Settings | None  # the operator's own threshold, schedule or auto
    algorithm: str  # empty if only SGLang can tell
    depth: int
    lookup: Options  # our flag, which only the variants that switch may get

    @property
    def has_stock(self) -> bool:
        """Whether SGLang speculates under these flags without specdial."""
        return self.algorithm != methods.LOOKUP_ALONE

    @property
    def fix_lookup(self) -> bool:
        """Whether `auto` would look up as a threshold does. Unasked, it looks up more."""
        method = methods.find(self.algorithm)
        return self.has_stock and bool(self.lookup or (method and method.upkeep == methods.TRIE))

    @property
    def fix_the_shape(self) -> bool:
        """Whether `auto` would draft as deep as a threshold does, and not pick its own chain."""
        method = methods.find(self.algorithm)
        if method and not method.drafts_in_steps:
            return True
        return bool(self.speculation.keys() & {STEPS, CONFIG})

    def shown(self) -> str:
        """For a result file, so without what may be a secret."""
        options = {**self.common, **self.speculation, **self.lookup}
        for name, values in options.items():
            if values and (SECRET.search(name) or re.search(r"://\S*@", " ".join(values))):
                options[name] = ["REDACTED"]
        return shlex.join(words(options))


def words(options: Options) -> list[str]:
    return [word for name, values in options.items() for word in (name, *values)]


def split(arguments: list[str]) -> Options:
    options: Options = {}
    values: list[str] | None = None
    for word in map(spellings.usual, arguments):
        if word == "--":
            continue
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            if name.startswith("--speculative-al") and ALGORITHM.startswith(name):
                name = ALGORITHM  # SGLang's own examples shorten it
            values = options[name] = [value] if equals else []
        elif values is None:
            raise SpecdialError(f"{word!r} is not a flag. Name the model with --model-path.")
        else:
            values.append(word)
    return options


def _from_yaml(path: Path) -> Options:
    text = read_text(path, documents.MOST_CONFIG_BYTES)
    content = documents.parse_yaml(text, path) or {}
    if not isinstance(content, dict):
        raise SpecdialError(f"{path} must hold flags and values, like `model-path: MODEL`.")
    for key, value in content.items():
        if flag(str(key)) == flag(SCHEDULE) and isinstance(value, int):
            content[key] = typed_schedule(text, value) or value
        if flag(str(key)) == flag(LOOKUP) and isinstance(value, bool):  # YAML's on and off
            content[key] = lookup_flags.ON if value else lookup_flags.OFF
    return {
        flag(str(key).strip()): [] if value is True else _as_words(value)
        for key, value in content.items()
        if value is not None and value is not False and value != []
    }


def _as_words(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]


def _number(name: str, value: object) -> int:
    number = whole_number(value)
    if number is None:
        raise SpecdialError(f"{name} must be a whole number, not {value!r}.")
    return number


def _depth(algorithm: str, speculation: Options) -> int:
    def given(name: str) -> int | None:
        return _number(name, "".join(speculation[name])) if speculation.get(name) else None

    method = methods.find(algorithm) or methods.named("EAGLE")
    depth = method.shape(given(STEPS), given(DRAFT_TOKENS), None).depth
    return DEFAULT_DEPTH if depth is None else depth


def _algorithm_of(vllm_name: object) -> str:
    if vllm_name == SUFFIX:
        return methods.LOOKUP_ALONE
    named = (each for each in methods.every() if each.vllm_name and each.vllm_name == vllm_name)
    return next((each.algorithm for each in named), "")


def parse(arguments: list[str]) -> Flags:
    options = split(arguments)
    if "--config" in options:
        options = {**_from_yaml(Path(" ".join(options.pop("--config")))), **options}
    options = split(spellings.gathered(words(options)))
    if not options.keys() & {"--model-path", "--model"}:
        raise SpecdialError("Give your server's flags, --model-path among them, or --url.")
    for name in (*PRIVATE, *ADAPTIVE, flag(STATE)):  # a benchmark must not teach a live server
        options.pop(name, None)
    control: dict[str, object] = {
        field: " ".join(options.pop(flag(field))) for field in FIELDS if flag(field) in options
    }
    lookup = {name: options.pop(name) for name in options.keys() & {flag(LOOKUP)}}
    speculation = {name: options.pop(name) for name in list(options) if SPECULATIVE.match(name)}
    algorithm = "".join(speculation.get(ALGORITHM, [])).upper()
    depth = _depth(algorithm, speculation)
    if CONFIG in speculation:
        config = source.read(" ".join(speculation[CONFIG]))
        algorithm = algorithm or _algorithm_of(config.get("method"))
        depth = _number("num_speculative_tokens", config.get("num_speculative_tokens", depth))
        control = {**load.control(config, depth), **control}
        kept = {key: config[key] for key in config if key not in (keys.DISABLE, keys.RANGES)}
        speculation[CONFIG] = [json.dumps(kept, default=str)]
    elif not algorithm:
        wish = lookup_flags.SPELLINGS.get("".join(lookup.get(flag(LOOKUP), [])).lower())
        if wish == lookup_flags.OFF or DRAFT in speculation:
            raise SpecdialError(f"There is no speculation to compare. Add {ALGORITHM} or {CONFIG}.")
        algorithm = methods.LOOKUP_ALONE
    if control and control.keys() <= {FIELDS[-1]}:
        control[THRESHOLD] = "auto"
    try:
        settings = Settings.parse(control) if control else None
    except SettingsError as error:
        raise SpecdialError(str(error)) from None
    return Flags(options, speculation, settings, algorithm, depth, lookup)
