"""Reads the server's arguments. `args` is anything that has their values as attributes."""

import functools
import logging
import math
from typing import Any

from sglang.srt.environ import envs

from specdial.catalog import methods
from specdial.control.settings import (
    FIELDS,
    OWN_DEPTH,
    STATE,
    STOCK_DEPTH,
    STOCK_MAX_BATCH,
    THRESHOLD,
    Settings,
    SettingsError,
    flag,
)
from specdial.errors import SpecdialError
from specdial.releases.common import lookup_flags
from specdial.runtime.live import check_at_the_route
from specdial.runtime.reports.state_file import require_writable
from specdial.runtime.upkeep.coverage import ERNIE, attention_ranks, is_sparse
from specdial.wrapping import on_import

logger = logging.getLogger("specdial")

LATENT_DEPTH = 5  # the deepest that SGLang's own recipes ask of the kernels for MLA


def uses_switch(args: Any) -> bool:
    given = any(getattr(args, field) is not None for field in (*FIELDS, STATE))
    return given or lookup_flags.asked(args) == lookup_flags.ON


def full_shape(args: Any) -> tuple[Any, Any, Any]:
    """The configured depth, tokens verified and top-k."""
    steps, tokens = args.speculative_num_steps, args.speculative_num_draft_tokens
    method = methods.find(args.speculative_algorithm)
    if method is None:  # it is about to be refused
        return steps, tokens, args.speculative_eagle_topk
    return method.shape(steps, tokens, args.speculative_eagle_topk)


def read_settings(args: Any) -> Settings:
    if getattr(args, STATE, None) is not None and all(getattr(args, f) is None for f in FIELDS):
        raise SpecdialError(f"{flag(STATE)} needs {flag(THRESHOLD)} auto. Add that, or remove it.")
    if (
        all(getattr(args, f) is None for f in FIELDS)
        and lookup_flags.asked(args) == lookup_flags.ON
    ):
        raise lookup_flags.needs_a_setting()
    try:
        settings = Settings.parse({field: getattr(args, field) for field in FIELDS})
        if (depth := full_shape(args)[0]) is not None:  # SGLang may choose it later
            settings.check_depth(depth)
        return settings
    except SettingsError as error:
        raise SpecdialError(str(error)) from None


def is_layered(args: Any) -> bool:
    """Whether it runs multi-layer EAGLE. Under another method SGLang ignores the flag."""
    eagle = str(args.speculative_algorithm).upper() in ("EAGLE", "EAGLE3", "NEXTN")
    return eagle and bool(args.enable_multi_layer_eagle)


def has_lower_depths(args: Any) -> bool:
    """Or else it is on or off. SGLang says that ERNIE 5.5's backends cannot draft at another."""
    method = methods.named(args.speculative_algorithm)
    is_fixed = method.drafts_in_steps and args.attention_backend == ERNIE
    return method.has_lower_depths and not is_fixed


def has_room_beyond_context(target: Any) -> bool:
    """For the drafts of a request's last steps. Before 1.0.1, MLA's page tables have none."""
    if not has_latent_attention(target):
        return True
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

    return hasattr(ReqToTokenPool, "row_width")


def own_range(args: Any, target: Any) -> dict[str, int]:
    """The arguments of a deep chain, for `auto` or a schedule that it has learnt."""
    method, config = methods.named(args.speculative_algorithm), target.hf_text_config
    given = (args.speculative_num_steps, args.speculative_num_draft_tokens) != (None, None)
    if given or args.speculative_eagle_topk not in (None, 1):
        return {}
    if not (method.drafts_in_steps and has_lower_depths(args)):
        return {}
    if config.model_type == "iquest_q1":  # its draft says how deep it was trained to go
        return {}
    settings = read_settings(args)
    if settings.auto and not has_room_beyond_context(target):  # it would take some of the context
        return {}
    depth = max((depth for _, depth in settings.schedule), default=0)
    if settings.auto:
        depth = LATENT_DEPTH if has_latent_attention(target) or is_sparse(target) else OWN_DEPTH
    if depth <= STOCK_DEPTH:
        return {}
    return {
        "speculative_num_steps": depth,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": depth + 1,
    }


def check_inputs(args: Any) -> None:
    """The state file now, and each live change as it comes."""
    if getattr(args, STATE) is not None:
        require_writable(getattr(args, STATE))
    _check_requests()


@functools.cache
def _check_requests() -> None:
    on_import("sglang.srt.managers.tokenizer_manager")(check_at_the_route)


def attention_tp_size(args: Any) -> int:
    return max(int(args.tp_size // attention_ranks(args) // args.attn_cp_size), 1)


def alignment(args: Any) -> int:
    """SGLang keeps every graph size that is a multiple of this."""
    gathers = attention_ranks(args) > 1 or args.moe_a2a_backend != "none" or args.moe_dense_tp_size
    halves = 2 if args.enable_two_batch_overlap else 1
    return int(halves * (attention_tp_size(args) if gathers else 1) * args.attn_cp_size)


def decode_backend(args: Any) -> str:
    return str(args.decode_attention_backend or args.attention_backend)


def verify_backend(args: Any) -> str:
    if args.speculative_attention_mode == "decode":
        return decode_backend(args)
    return str(args.prefill_attention_backend or args.attention_backend)


def has_latent_attention(config: Any) -> bool:
    return bool(config.attention_arch.name == "MLA")


def is_set(variable: str) -> bool:
    return hasattr(envs, variable) and bool(getattr(envs, variable).get())


def lifted_cap(settings: Settings, ranks: int, largest_graph: int, most: float = math.inf) -> int:
    """`most` is how many requests a rank can take."""
    if is_set("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"):  # it needs a graph for every batch
        most = min(most, largest_graph)
    cap = max(ranks * int(min(settings.request_cap(largest_graph), most)), STOCK_MAX_BATCH)
    logger.warning(
        "specdial: max_running_requests is %d, in place of SGLang's default for speculation. "
        "Set --max-running-requests to choose another.",
        cap,
    )
    return cap
