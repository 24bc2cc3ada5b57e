"""Turns `--speculative-config` into SGLang's own arguments."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specdial.control.settings import flag
from specdial.drafts.source import uses_modelscope
from specdial.releases.common.preview import as_draft
from specdial.vllm_config.source import ConfigError
from specdial.vllm_config.translate import CONFIG, Translation, translate

logger = logging.getLogger("specdial")


def translation(server_args: Any, from_modelscope: Callable[..., str]) -> Translation:
    """SGLang looks names up on ModelScope only later, and the config needs their files now."""

    @functools.cache
    def locate(name: str, revision: str | None) -> str:
        if not uses_modelscope() or Path(name).exists():
            return name
        return from_modelscope(name, revision, server_args.download_dir)

    parameters = inspect.signature(type(server_args)).parameters
    return translate(server_args, {name: each.default for name, each in parameters.items()}, locate)


def translated_fields(server_args: Any, from_modelscope: Callable[..., str]) -> dict[str, object]:
    result = translation(server_args, from_modelscope)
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
    name = target.hf_config.architectures[0]
    if as_draft(target).hf_config.architectures[0] == name:
        raise ConfigError(
            f"this SGLang knows no MTP layers in a {name}. Use another method, such as eagle3."
        )
