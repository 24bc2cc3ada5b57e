"""Checks of the server's arguments. `args` is anything that has their values as attributes."""

import copy
import inspect
import logging
from dataclasses import dataclass
from typing import Any

from sglang.srt.environ import envs

from specdial.control.settings import FIELDS, SCHEDULE, THRESHOLD, Settings, SettingsError, flag
from specdial.errors import SpecdialError
from specdial.vllm_config.source import ConfigError
from specdial.vllm_config.translate import CONFIG, Translation, translate

logger = logging.getLogger("specdial")

ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM")
UNSUPPORTED = (
    "speculative_adaptive",
    "enable_multi_layer_eagle",
    "enable_lora",  # its graph metadata is shared, and holds one draft width
    "lora_paths",
    "enable_paged_experts",  # sized for one draft width
    "enable_pdmux",
    "enable_hisparse",
    "enable_dp_attention_local_control_broadcast",
    "speculative_use_rejection_sampling",
    "speculative_use_block_verification",  # it turns rejection sampling on
)
# With these, DP ranks could not take one decision for one step.
UNSUPPORTED_VARIABLES = (
    "SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION",
)


def uses_switch(args: Any) -> bool:
    return any(getattr(args, field) is not None for field in FIELDS)


def translation(server_args: Any) -> Translation:
    parameters = inspect.signature(type(server_args)).parameters
    return translate(server_args, {name: each.default for name, each in parameters.items()})


def translated_fields(server_args: Any) -> dict[str, object]:
    result = translation(server_args)
    for warning in result.warnings:
        logger.warning("specdial: %s: %s.", flag(CONFIG), warning)
    logger.warning("specdial: %s became %s", flag(CONFIG), result.describe())
    return {**result.fields, CONFIG: result.stored()}


def require_mtp_layers(args: Any, target: Any) -> None:
    """Without a class for them, SGLang would load the whole target again as its own draft."""
    if getattr(args, CONFIG) is None or args.speculative_draft_model_path != args.model_path:
        return
    if args.speculative_algorithm.upper() not in ("NEXTN", "EAGLE"):
        return
    # A copy, since some releases share one config between all who read a path, and this edits it.
    name, draft = target.hf_config.architectures[0], copy.deepcopy(target)
    draft.is_draft_model = True
    draft._config_draft_model()
    if draft.hf_config.architectures[0] == name:
        raise ConfigError(
            f"this SGLang knows no MTP layers in a {name}. Use another method, such as eagle3."
        )


def full_shape(args: Any) -> tuple[Any, Any, Any]:
    """The configured depth, tokens verified and top-k. N-gram's depth is its draft tokens."""
    tokens = args.speculative_num_draft_tokens
    if str(args.speculative_algorithm).upper() == "NGRAM":
        return tokens and tokens - 1, tokens, 1
    return args.speculative_num_steps, tokens, args.speculative_eagle_topk


def read_settings(args: Any) -> Settings:
    try:
        settings = Settings.parse({field: getattr(args, field) for field in FIELDS})
        if (depth := full_shape(args)[0]) is not None:  # SGLang may choose it later
            settings.check_depth(depth)
        return settings
    except SettingsError as error:
        raise SpecdialError(str(error)) from None


def cannot_switch(what: str) -> SpecdialError:
    return SpecdialError(f"specdial cannot switch under {what}. Remove that, or {flag(THRESHOLD)}.")


def refuse_unsupported(args: Any) -> None:
    if args.speculative_algorithm is None:
        given = flag(SCHEDULE if getattr(args, SCHEDULE) else THRESHOLD)
        raise SpecdialError(
            f"{given} has no speculation to control. Add --speculative-algorithm "
            "(for example EAGLE3, with --speculative-draft-model-path), or remove the flag."
        )
    if args.speculative_algorithm.upper() not in ALGORITHMS:
        raise SpecdialError(
            f"specdial cannot switch --speculative-algorithm {args.speculative_algorithm}. "
            f"Use one of {', '.join(ALGORITHMS)}, or remove {flag(THRESHOLD)}."
        )
    for field in UNSUPPORTED:
        if getattr(args, field, False):
            raise cannot_switch(flag(field))
    if args.pp_size > 1:
        raise cannot_switch("--pp-size above 1")
    for name in UNSUPPORTED_VARIABLES:
        if hasattr(envs, name) and getattr(envs, name).get():
            raise cannot_switch(name)


def lifted_cap(settings: Settings, ranks: int, largest_graph: int) -> int:
    cap = ranks * settings.request_cap(largest_graph)
    logger.warning(
        "specdial: max_running_requests is %d, in place of SGLang's default for speculation. "
        "Set --max-running-requests to choose another.",
        cap,
    )
    return cap


@dataclass(frozen=True)
class Preview:
    """What a server would get, worked out from its flags and the models' configs."""

    args: Any  # resolved
    worker: str | None
    why: str
    target: Any  # ModelConfig
    draft: Any  # ModelConfig, or None
    backends: list[str]
    costs: list[str]  # what this release loses under speculation, even while off
    server_args: Any = None  # as given, where the release keeps that apart


def draft_config(server_args: Any, args: Any) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    if args.speculative_draft_model_path is None:
        return None
    return ModelConfig.from_server_args(
        server_args,
        model_path=args.speculative_draft_model_path,
        model_revision=args.speculative_draft_model_revision,
        is_draft_model=True,
    )
