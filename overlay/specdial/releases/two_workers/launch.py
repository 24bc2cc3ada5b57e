"""Checks and completes the server's arguments, before SGLang resolves those of speculation."""

import logging
from typing import Any

from sglang.srt.environ import envs

from specdial.control.settings import THRESHOLD, Settings, SettingsError, flag
from specdial.errors import SpecdialError

logger = logging.getLogger("specdial")

ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")


def configure(args: Any) -> None:
    try:
        settings = Settings.parse(vars(args))
    except SettingsError as error:
        raise SpecdialError(str(error)) from None
    _refuse_unsupported(args)
    vars(args).update(settings.values())
    if args.max_running_requests is None and not _has_recurrent_state(args):
        ranks = args.dp_size
        args.max_running_requests = ranks * settings.request_cap(args.cuda_graph_max_bs)
        logger.warning(
            "specdial: max_running_requests is %d, in place of SGLang's default for "
            "speculation. Set --max-running-requests to choose another.",
            args.max_running_requests,
        )


def _refuse_unsupported(args: Any) -> None:
    if args.speculative_algorithm is None:
        raise SpecdialError(
            f"{flag(THRESHOLD)} has no speculation to control. Add --speculative-algorithm "
            "(for example EAGLE3, with --speculative-draft-model-path), or remove the flag."
        )
    if args.speculative_algorithm not in ALGORITHMS:
        raise SpecdialError(
            f"specdial cannot switch --speculative-algorithm {args.speculative_algorithm}. "
            f"Use one of {', '.join(ALGORITHMS)}, or remove {flag(THRESHOLD)}."
        )
    for field in ("enable_multi_layer_eagle", "enable_pdmux"):
        if getattr(args, field):
            raise SpecdialError(f"specdial cannot switch under {flag(field)}. Remove one of them.")
    if args.enable_dp_attention and envs.SGLANG_SCHEDULER_SKIP_ALL_GATHER.get():
        raise SpecdialError(
            "With SGLANG_SCHEDULER_SKIP_ALL_GATHER, ranks cannot agree on when to switch. Unset it."
        )


def _has_recurrent_state(args: Any) -> bool:
    """A hybrid (Mamba) model keeps a state for every draft token of every possible request."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    runner = object.__new__(ModelRunner)  # SGLang's list of hybrid models is in its properties
    runner.model_config, runner.is_draft_worker = args.get_model_config(), False
    return runner.mambaish_config is not None
