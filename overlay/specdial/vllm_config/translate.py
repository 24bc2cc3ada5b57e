"""Turns a config into values for SGLang's fields."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from specdial.catalog import methods
from specdial.control.settings import (
    AUTO,
    LOOKUP,
    SCHEDULE,
    THRESHOLD,
    SettingsError,
    flag,
    parse_schedule,
)
from specdial.drafts import identify
from specdial.vllm_config import draft, keys, load, method, ngram, source, subfolder
from specdial.vllm_config.source import ConfigError

CONFIG = "speculative_config"
ALGORITHM, PATH = "speculative_algorithm", "speculative_draft_model_path"
REVISION, QUANTIZATION = "speculative_draft_model_revision", "speculative_draft_model_quantization"
WIDTH = "speculative_num_draft_tokens"
FROZEN = "FROZEN_KV_MTP"
# From a model's name and revision to the folder, or the name on the Hub, that SGLang will read.
Locate = Callable[[str, str | None], str]


@dataclass
class Translation:
    config: dict[str, Any]
    method: str = ""
    detected_from: str | None = None
    fields: dict[str, object] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def flags(self) -> list[str]:
        pairs = ([flag(name), str(value)] for name, value in self.fields.items())
        return [word for pair in pairs for word in pair if word != "True"]

    def describe(self) -> str:
        how = f" (method {self.method}, from {self.detected_from})" if self.detected_from else ""
        return shlex.join(self.flags) + how

    def stored(self) -> str:
        """One line that needs no file, for processes that resolve the arguments again."""
        return json.dumps(self.config, default=str)


def translate(
    args: Any, defaults: Mapping[str, object], locate: Locate = lambda name, _: name
) -> Translation:
    """`args` has the server's arguments as attributes, and `defaults` their values when unset."""
    config = source.read(getattr(args, CONFIG))
    result = Translation(config, warnings=keys.screen(config))
    model, revision = _choose_method(result, args, locate)
    place = model and locate(model, revision)
    tokens = method.tokens(config, result.method, place, revision)
    fields = result.fields
    soft: dict[str, object] = {}  # these give way to the operator's own flags
    fields[ALGORITHM] = method.ALGORITHMS[result.method]
    control = load.control(config, tokens)
    if result.method == method.SUFFIX:
        fields.update({WIDTH: tokens + 1, LOOKUP: "on"})
        if not control and getattr(args, SCHEDULE) is None:
            soft[THRESHOLD] = AUTO
        result.warnings.append("suffix looks in each request's own text only, and shares none")
        unused, why = [*keys.DRAFT, *keys.SAMPLING, *keys.LOOKUP], "suffix has no such setting"
    elif model is None:
        fields[WIDTH] = tokens + 1  # SGLang counts the token that is already chosen
        asked, soft = ngram.fields(config, args, tokens, result.warnings)
        fields.update(asked)
        unused, why = [*keys.DRAFT, *keys.SAMPLING], "ngram has no draft model"
    else:
        soft = _draft_fields(result, args, model, revision, tokens, locate)
        unused, why = list(keys.LOOKUP), "only ngram looks text up"
    result.warnings += [keys.ignored(key, why) for key in unused if key in config]
    fields.update(control)
    _refuse_clashes(fields, args, defaults)
    fields.update({k: v for k, v in soft.items() if getattr(args, k) in (defaults[k], v)})
    return result


def _draft_fields(
    result: Translation, args: Any, model: str, revision: str | None, tokens: int, locate: Locate
) -> dict[str, object]:
    """Sets what the config asks for. Returns the defaults that go with it."""
    config, fields = result.config, result.fields
    stored = identify.config_of(locate(model, revision), revision) or {}
    is_assistant = identify.kind_by_config(stored) == identify.ASSISTANT
    if is_assistant and result.method not in ("mtp", "eagle"):
        raise ConfigError(f"{model} is a Gemma 4 assistant. Use method mtp, not {result.method}.")
    if is_assistant and str(getattr(args, ALGORITHM)).upper() == FROZEN:
        fields[ALGORITHM] = FROZEN  # as SGLang would make it
    # By its folder, since 0.5.9 fetches a draft from ModelScope only after the draft check.
    in_flags = model in (str(args.model_path), getattr(args, PATH))
    fields[PATH] = model if in_flags else locate(model, revision)
    if result.method not in method.BLOCKS:
        fields.update({"speculative_num_steps": tokens, "speculative_eagle_topk": 1})
    fields[WIDTH] = tokens + 1
    if result.method == identify.DSPARK:  # or else the checkpoint's size would contradict that
        fields[method.BLOCKS[result.method]] = tokens
    fields.update(draft.fields(config, args, result.warnings))
    algorithm = FROZEN if is_assistant else str(fields[ALGORITHM])
    fields.update(draft.sampling(config, args, None, result.warnings, algorithm))

    soft: dict[str, object] = {}
    if revision and REVISION not in fields:
        soft[REVISION] = revision
    # A draft inherits --quantization in SGLang. In vLLM, only one that is part of the target does.
    if result.method in method.BLOCKS:
        inherits = model == str(args.model_path) or bool(stored.get("quantization_config"))
    else:
        inherits = result.method == "mtp" and not is_assistant
    if args.quantization and not inherits and QUANTIZATION not in fields:
        soft[QUANTIZATION] = "unquant"
    return soft


def _choose_method(result: Translation, args: Any, locate: Locate) -> tuple[str | None, str | None]:
    """Sets the method. Returns the draft and its revision, if the method has one."""
    config, target = result.config, locate(str(args.model_path), args.revision)
    revision = keys.text("revision", config["revision"]) if "revision" in config else None
    model = _named_draft(config, args, target, revision)
    named_ngram = model in ("ngram", "[ngram]")
    if "method" in config:
        result.method = method.known(keys.text("method", config["method"]))
    elif named_ngram or (model is None and config.keys() & keys.LOOKUP):
        result.method = "ngram"
    elif model is not None:
        place = locate(model, revision)
        result.method, result.detected_from = method.detect(place, revision, target)
    elif method.detect(target, args.revision, target)[0] == "mtp":
        result.method, result.detected_from = "mtp", "the target's config"
    elif _holds_dspark(args, target):
        result.method, result.detected_from = identify.DSPARK, "the target's config"
    else:
        raise ConfigError(f"it needs a method or a model, as in {source.EXAMPLE}.")
    if result.method in method.BLOCKS and not hasattr(args, method.BLOCKS[result.method]):
        raise ConfigError(
            f"this SGLang release has no {method.ALGORITHMS[result.method]}, which method "
            f"{result.method} needs. Use a later release, or another method."
        )

    if result.method in ("ngram", method.SUFFIX):
        if model not in (None, result.method) and not named_ngram:
            raise ConfigError(
                f"method {result.method} has no draft model, but {model!r} is given. Drop one."
            )
        return None, None
    if model is None:
        model = _default_draft(result.method, args, target, revision)
        if model == str(args.model_path):
            revision = revision or args.revision
    if model is None or named_ngram:
        raise ConfigError(f'method {result.method} needs a draft. Add "model": "FOLDER or NAME".')
    return model, revision


def _named_draft(
    config: Mapping[str, Any], args: Any, target: str, revision: str | None
) -> str | None:
    if "subfolder" in config:
        if "model" in config:
            raise ConfigError("subfolder is the target's, so it excludes model. Drop one.")
        name = keys.text("subfolder", config["subfolder"])
        if folder := subfolder.find(args, target, name, revision):
            return folder
        raise ConfigError(
            f"no draft was found in the subfolder {name!r:.60} of {args.model_path}. Correct "
            'that, or name the draft with "model".'
        )
    model = keys.text("model", config["model"]) if "model" in config else getattr(args, PATH)
    return None if model is None else str(model)


def _holds_dspark(args: Any, target: str) -> bool:
    return identify.bundles_dspark(identify.config_of(target, args.revision) or {})


def _default_draft(name: str, args: Any, target: str, revision: str | None) -> str | None:
    """The target's own layers, or else its subfolder that is named after the method."""
    if name in ("mtp", "dfly") or (name == identify.DSPARK and _holds_dspark(args, target)):
        return str(args.model_path)
    return subfolder.find(args, target, name, revision)


def _canonical(name: str, value: object) -> object:
    if name == ALGORITHM:
        record = methods.find(value)
        return record.resolves_to if record and record.resolves_to else str(value).upper()
    if name == SCHEDULE:
        try:
            return parse_schedule(value)
        except SettingsError:
            return value
    return str(value)


def _refuse_clashes(fields: Mapping[str, object], args: Any, unset: Mapping[str, object]) -> None:
    for name, value in fields.items():
        rivals = (THRESHOLD, SCHEDULE) if name in (THRESHOLD, SCHEDULE) else (name,)
        for rival in rivals:
            given = getattr(args, rival)
            same = rival == name and _canonical(name, given) == _canonical(name, value)
            if given != unset[rival] and not same:
                raise ConfigError(
                    f"it means {flag(name)} {value}, which clashes with {flag(rival)} {given}. "
                    "Remove that flag, or change the config."
                )
