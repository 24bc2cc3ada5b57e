"""Checks of the server's arguments. `args` is anything that has their values as attributes."""

import copy
import functools
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.control.settings import (
    FIELDS,
    LOOKUP,
    OWN_DEPTH,
    SCHEDULE,
    STATE,
    STOCK_DEPTH,
    STOCK_MAX_BATCH,
    THRESHOLD,
    Settings,
    SettingsError,
    flag,
)
from specdial.drafts.source import uses_modelscope
from specdial.errors import SpecdialError, check_all, refuse
from specdial.releases.common import lookup_flags
from specdial.runtime.live import check_at_the_route
from specdial.runtime.reports.state_file import require_writable
from specdial.runtime.upkeep.choice import Verifier
from specdial.runtime.upkeep.coverage import attention_ranks, is_sparse
from specdial.vllm_config.source import ConfigError
from specdial.vllm_config.translate import CONFIG, Translation, translate
from specdial.wrapping import on_import

logger = logging.getLogger("specdial")

ALGORITHMS = tuple(method.algorithm for method in methods.every())
UNSUPPORTED = (
    "speculative_adaptive",
    "enable_multi_layer_eagle",
    "enable_lora",  # its graph metadata is shared, and holds one draft width
    "lora_paths",
    "enable_paged_experts",  # sized for one draft width
    "enable_pdmux",
    "enable_hisparse",
)
# With these, DP ranks could not take one decision for one step.
UNSUPPORTED_VARIABLES = (
    "SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION",
)
LATENT_DEPTH = 5  # the deepest that SGLang's own recipes ask of the kernels for MLA
# For MLA these take no mask, so each node of a tree would see its siblings: wrong tokens.
MASKLESS = ("flashinfer", "trtllm_mla", "flashmla", "cutlass_mla", "cutedsl_mla", "nsa", "dsa")


def uses_switch(args: Any) -> bool:
    given = any(getattr(args, field) is not None for field in (*FIELDS, STATE))
    return given or lookup_flags.asked(args) == lookup_flags.ON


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


def _as_draft(target: Any) -> Any:
    # A copy, since some releases share one config between all who read a path, and this edits it.
    draft = copy.deepcopy(target)
    draft.is_draft_model = True
    draft._config_draft_model()
    return draft


def require_mtp_layers(args: Any, target: Any) -> None:
    """Without a class for them, SGLang would load the whole target again as its own draft."""
    if getattr(args, CONFIG) is None or args.speculative_draft_model_path != args.model_path:
        return
    if args.speculative_algorithm.upper() not in ("NEXTN", "EAGLE"):
        return
    name = target.hf_config.architectures[0]
    if _as_draft(target).hf_config.architectures[0] == name:
        raise ConfigError(
            f"this SGLang knows no MTP layers in a {name}. Use another method, such as eagle3."
        )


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
    if not (method.drafts_in_steps and method.has_lower_depths):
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


def cannot_switch(what: str) -> SpecdialError:
    return SpecdialError(f"specdial cannot switch under {what}. Remove that, or {flag(THRESHOLD)}.")


def refuse_unsupported(args: Any) -> None:
    settings = [flag(field) for field in UNSUPPORTED if getattr(args, field, False)]
    if args.pp_size > 1:
        settings.append("--pp-size above 1")
    settings += filter(_is_set, UNSUPPORTED_VARIABLES)
    check_all(lambda: _require_method(args), lambda: refuse(map(cannot_switch, settings)))


def _require_method(args: Any) -> None:
    if args.speculative_algorithm is None:
        given = flag(SCHEDULE if getattr(args, SCHEDULE) else THRESHOLD)
        raise SpecdialError(
            f"{given} has no speculation to control. Add --speculative-algorithm "
            "(for example EAGLE3, with --speculative-draft-model-path), or remove the flag. With "
            f"no draft, SGLang 1.0.1 guesses by lookup alone, unless {flag(LOOKUP)} is off."
        )
    if args.speculative_algorithm.upper() not in ALGORITHMS:
        raise SpecdialError(
            f"specdial cannot switch --speculative-algorithm {args.speculative_algorithm}. "
            f"Use one of {', '.join(ALGORITHMS)}, or remove {flag(THRESHOLD)}."
        )


def require_driver(args: Any, adapter: str) -> None:
    method = methods.find(args.speculative_algorithm)
    if method and adapter not in method.drivers:
        raise _other_release(method)


def require_release(args: Any, release: str) -> None:
    """An adapter's driver may serve only its later releases."""
    method = methods.find(args.speculative_algorithm)
    if method and uses_switch(args) and not RELEASES[release].switches(method):
        raise _other_release(method)


def _other_release(method: methods.Method) -> SpecdialError:
    able = [each.version for each in RELEASES.values() if each.switches(method)]
    return SpecdialError(
        f"specdial can switch {method.label} only on SGLang {', '.join(able)}. Use such a "
        f"release, or remove {flag(THRESHOLD)}."
    )


def _is_set(variable: str) -> bool:
    return hasattr(envs, variable) and bool(getattr(envs, variable).get())


def refuse_resolved(args: Any, target: Any) -> None:
    """What SGLang chose itself, after `refuse_unsupported` had passed the user's own flags."""
    settings = read_settings(args)
    chosen = [flag(field) for field in UNSUPPORTED if getattr(args, field, False)]
    if args.speculative_algorithm not in ALGORITHMS:
        chosen.append(f"--speculative-algorithm {args.speculative_algorithm}")
    if chosen:
        raise SpecdialError(
            f"SGLang chose {chosen[0]} for this model and platform, and specdial cannot switch "
            f"under that. Remove {flag(THRESHOLD)}."
        )
    method, full = methods.named(args.speculative_algorithm), full_shape(args)[0]
    if not method.has_lower_depths and {depth for _, depth in settings.schedule} - {0, full}:
        raise SpecdialError(
            f"{method.label} is either on or off. Use only the depths 0 and {full} in "
            f"{flag(SCHEDULE)}."
        )
    backend = verify_backend(args)
    if args.speculative_eagle_topk > 1 and has_latent_attention(target) and backend in MASKLESS:
        cause = f"the {backend} backend would verify it as a chain"
        raise tree_refusal(args, target, cause, "--attention-backend triton with --page-size 1")


def tree_refusal(args: Any, target: Any, cause: str, way_out: str) -> SpecdialError:
    chain = methods.named(args.speculative_algorithm).chain_flag
    sparse = getattr(target.hf_config, "index_topk", None)  # SGLang fixes its page size
    advice = chain if sparse else f"{chain}, or {way_out}"
    return SpecdialError(
        f"A target with MLA cannot verify a tree of drafts here: {cause}. Use {advice}."
    )


def lifted_cap(settings: Settings, ranks: int, largest_graph: int, most: float = math.inf) -> int:
    """`most` is how many requests a rank can take."""
    if _is_set("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"):  # it needs a graph for every batch
        most = min(most, largest_graph)
    cap = max(ranks * int(min(settings.request_cap(largest_graph), most)), STOCK_MAX_BATCH)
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
    graph_sizes: Sequence[int] = ()  # none without graphs
    one_worker: bool = False  # the later generation of SGLang
    verifier: Verifier | None = None  # for a worker that only knows how to verify
    extend_graphs: bool = True  # whether the draft's extend has graphs
    spare_backend: bool = False  # whether each depth has one more backend for the draft
    splits_latent: bool = True  # whether Triton's backend cuts an MLA context into more parts
    stock_cap: int = STOCK_MAX_BATCH  # on requests, without our flags
    # For a hybrid, from the bytes after the weights, the cap and whether our flags are absent: the
    # bytes that its states leave, and the requests that a rank has states for.
    after_states: Callable[[float, int, bool], tuple[float, int]] | None = None
    own_range: bool = False  # whether `auto` chose the full depth
    lookup: bool = False  # whether it guesses from the requests' own text
    why_no_lookup: Callable[[], str | None] = lambda: lookup_flags.TOO_EARLY
    wide_depths: Sequence[int] = ()  # beyond the draft's, for lookup's guesses

    @property
    def method_name(self) -> str:
        """As the status gives it. SGLang takes lookup alone for n-gram."""
        alone = lookup_flags.is_alone(self.args)
        return methods.LOOKUP_ALONE if alone else str(self.args.speculative_algorithm)

    @property
    def widest(self) -> int:
        """The most tokens that a step verifies for a request."""
        return max(self.args.speculative_num_draft_tokens, *(d + 1 for d in (0, *self.wide_depths)))


def draft_config(server_args: Any, args: Any, target: Any) -> Any:
    from sglang.srt.configs.model_config import ModelConfig

    path, method = args.speculative_draft_model_path, methods.find(args.speculative_algorithm)
    if args.speculative_algorithm is None or (method and method.upkeep == methods.TRIE):
        return None
    if path in (None, args.model_path):  # with no path, SGLang's worker loads the target's
        return _as_draft(target)
    return ModelConfig.from_server_args(
        server_args,
        model_path=args.speculative_draft_model_path,
        model_revision=args.speculative_draft_model_revision,
        is_draft_model=True,
    )
