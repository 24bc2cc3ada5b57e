"""The launches that specdial refuses in every release. `args` is as in `launch`."""

from typing import Any

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.control.settings import LOOKUP, SCHEDULE, THRESHOLD, flag
from specdial.errors import SpecdialError, check_all, refuse
from specdial.releases.common import lookup_flags
from specdial.releases.common.launch import (
    full_shape,
    has_latent_attention,
    has_lower_depths,
    is_layered,
    is_set,
    read_settings,
    uses_switch,
    verify_backend,
)

ALGORITHMS = tuple(method.algorithm for method in methods.every())
UNSUPPORTED = (
    "speculative_adaptive",
    "enable_paged_experts",  # sized for one draft width
    "enable_pdmux",
    "enable_hisparse",
)
# With these, DP ranks could not take one decision for one step.
UNSUPPORTED_VARIABLES = (
    "SGLANG_SCHEDULER_SKIP_ALL_GATHER",
    "SGLANG_ENABLE_DP_SPEC_PREFILL_COORDINATION",
)
# For MLA these take no mask, so each node of a tree would see its siblings: wrong tokens.
MASKLESS = ("flashinfer", "trtllm_mla", "flashmla", "cutlass_mla", "cutedsl_mla", "nsa", "dsa")


def cannot_switch(what: str) -> SpecdialError:
    return SpecdialError(f"specdial cannot switch under {what}. Remove that, or {flag(THRESHOLD)}.")


def refuse_unsupported(args: Any) -> None:
    settings = [flag(field) for field in UNSUPPORTED if getattr(args, field, False)]
    only_prefills = getattr(args, "disaggregation_mode", None) == "prefill"
    if args.pp_size > 1 and (lookup_flags.is_alone(args) or not only_prefills):
        settings.append("--pp-size above 1, except on a PD prefill server that has a draft")
    settings += filter(is_set, UNSUPPORTED_VARIABLES)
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
    if not has_lower_depths(args) and {depth for _, depth in settings.schedule} - {0, full}:
        raise SpecdialError(
            f"{method.label} is either on or off here. Use only the depths 0 and {full} in "
            f"{flag(SCHEDULE)}."
        )
    if is_layered(args) and args.speculative_eagle_topk > 1:
        raise SpecdialError(
            f"specdial cannot switch multi-layer EAGLE with a tree. Use {method.chain_flag}."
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
