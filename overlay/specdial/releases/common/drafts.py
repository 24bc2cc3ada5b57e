"""Runs the draft check on a server's arguments."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.environ import envs

from specdial.catalog.loaders import LONGER_CONTEXT
from specdial.catalog.supported import LOADERS
from specdial.drafts.review import Serving
from specdial.drafts.startup import SKIP, Verdict, judge
from specdial.drafts.target import Target
from specdial.errors import SpecdialError

logger = logging.getLogger("specdial")

# These read the files that the check reads.
LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors")
CHECKED = ("EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK", "FROZEN_KV_MTP")


def verdict(release: str, args: Any, target: Any) -> Verdict | None:
    """`target` is its ModelConfig. None if the server has no draft that the rules know."""
    algorithm, draft = str(args.speculative_algorithm).upper(), args.speculative_draft_model_path
    if (
        args.speculative_skip_draft_check
        or algorithm not in CHECKED
        or (args.speculative_draft_load_format or args.load_format) not in LOAD_FORMATS
        or (algorithm != "EAGLE3" and draft in (None, args.model_path))  # part of the target
    ):
        return None
    if draft is None:
        return Verdict("EAGLE3 has no draft. Add --speculative-draft-model-path.", [], stops=True)

    def read_target() -> Target:
        config = {**target.hf_config.to_dict(), "text_config": target.hf_text_config.to_dict()}
        found = Target.of(args.model_path, args.revision, config)
        found = replace(found, dtype=str(target.dtype).removeprefix("torch."))
        return found if args.context_length else replace(found, context=target.context_len)

    serving = Serving(
        algorithm,
        target.context_len,
        any_context=getattr(envs, LONGER_CONTEXT).get(),
        dtype=args.dtype,
        window=getattr(args, "speculative_draft_window_size", None),
        quantization=args.speculative_draft_model_quantization,
        package=_package(args),
    )
    overrides = json.loads(args.json_model_override_args)  # SGLang gives them to the draft too
    revision = args.speculative_draft_model_revision
    return judge(draft, revision, read_target, LOADERS[release], serving, overrides)


def _package(args: Any) -> Path | None:
    """None if the source of SGLang's class for the target may not tell what the worker finds."""
    if args.model_impl.lower() not in ("auto", "sglang"):
        return None
    if args.pp_size > 1:  # a later stage can do without the target's embedding
        return None
    return Path(sglang.__file__).parent


def require_sound(release: str, args: Any, target: Any) -> None:
    found = verdict(release, args, target)
    if found and found.stops:
        raise SpecdialError(f"{found.text}\nTo start all the same, pass {SKIP}.")
    if found and found.warns:
        logger.warning("specdial: %s", found.text)
