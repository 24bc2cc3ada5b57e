"""Completes the arguments of a server that looks up guesses, with a draft or without one."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from specdial.catalog import features
from specdial.control.settings import LOOKUP, LOOKUP_DEPTHS, MAX_BATCH, STOCK_DEPTH, THRESHOLD, flag
from specdial.errors import SpecdialError
from specdial.releases.common import launch, lookup_flags
from specdial.releases.sglang_0_5_23.widths import WHOLE_STEP_KERNELS, has_room_for_width, is_hybrid
from specdial.runtime.upkeep.coverage import is_sparse

ALONE_DEPTH = 8  # of lookup alone under a threshold, as vLLM has it
HYBRID_BATCH = 8  # requests that speculate by lookup alone. Each needs a state for every guess.
MOST_PLAIN_CAP = 4096  # that SGLang picks without speculation


def choose_method(server_args: Any) -> None:
    """Our flags on a server with no speculative method ask for lookup alone."""
    args = resolving_view(server_args)
    has_draft = args.speculative_draft_model_path is not None
    if launch.uses_switch(args) and args.speculative_algorithm is None and not has_draft:
        if lookup_flags.asked(args) != lookup_flags.OFF:
            declare_resolution(server_args, "specdial", **lookup_flags.ALONE)
    elif lookup_flags.is_alone(args):
        declare_resolution(server_args, "specdial", **lookup_flags.ALONE)
    if lookup_flags.is_alone(args):  # SGLang picks its attention backend by this.
        declare_resolution(server_args, "specdial", speculative_eagle_topk=1)


def configure_alone(server_args: Any, args: Any) -> None:
    """The arguments of lookup alone, which must cost a plain server as little as can be."""
    if launch.attention_ranks(args) > 1:
        raise SpecdialError(
            "Without a draft, specdial cannot speculate under DP attention. Add a "
            f"--speculative-algorithm that has one, or remove {flag(THRESHOLD)}."
        )
    settings, changes = launch.read_settings(args), {}
    if args.speculative_num_draft_tokens is None:
        wanted = max((depth for _, depth in settings.schedule), default=0)
        usual = LOOKUP_DEPTHS[-1] if settings.auto else ALONE_DEPTH
        depth = wanted or min(usual, _deepest(server_args, args))
        changes["speculative_num_draft_tokens"] = depth + 1
    if settings.auto and not settings.max_batch and is_hybrid(server_args):
        changes[MAX_BATCH] = HYBRID_BATCH
    declare_resolution(server_args, "specdial", **changes)
    if has_plain_cap(server_args):  # Under another name, since it is the cap without our flags too.
        declare_resolution(server_args, "plain server", max_running_requests=MOST_PLAIN_CAP)


def has_plain_cap(server_args: Any) -> bool:
    """Whether the server takes a plain one's cap, as it sizes its KV cache."""
    args = resolving_view(server_args)
    chosen = server_args.max_running_requests is not None
    return lookup_flags.is_alone(args) and not chosen and has_room_for_width(server_args, args)


def _deepest(server_args: Any, args: Any) -> int:
    """The most guesses that we verify unasked."""
    target = model_config_of(server_args)
    if not has_room_for_width(server_args, args):
        return STOCK_DEPTH
    if launch.has_latent_attention(target) or is_sparse(target):
        return launch.LATENT_DEPTH
    return LOOKUP_DEPTHS[-1]


def wide_depths(server_args: Any, args: Any) -> list[int]:
    """For `auto`, in EAGLE's worker. A watermark has limits of its own."""
    if lookup_flags.asked(args) != lookup_flags.ON or args.disaggregation_mode == "prefill":
        return []
    if args.speculative_algorithm not in ("EAGLE", "EAGLE3", "STANDALONE"):
        return []
    if not launch.read_settings(args).auto or args.enable_watermark:
        return []
    if not has_room_for_width(server_args, args):
        return []
    depths = {min(depth, _deepest(server_args, args)) for depth in LOOKUP_DEPTHS}
    return sorted(depth for depth in depths if depth > args.speculative_num_steps)


def why_off(server_args: Any, args: Any) -> str | None:
    """None if lookup is on. `server_args` keeps what was given."""
    if not hasattr(args, LOOKUP):
        return lookup_flags.TOO_EARLY
    whole = (field for field in WHOLE_STEP_KERNELS if getattr(args, field, False))
    obstacle = next((f"{flag(field)} makes its own guesses" for field in whole), None)
    obstacle = features.why_not(features.LOOKUP) or obstacle
    is_on = lookup_flags.asked(args) == lookup_flags.ON
    wish = lookup_flags.ON if is_on else lookup_flags.asked(server_args)
    return lookup_flags.why_off(args, wish, launch.read_settings(args).auto, obstacle)


def review(server_args: Any, args: Any) -> None:
    """Turns lookup on or off, once SGLang has resolved the method."""
    if hasattr(args, LOOKUP):
        lookup = lookup_flags.OFF if why_off(server_args, args) else lookup_flags.ON
        declare_resolution(server_args, "specdial", **{LOOKUP: lookup})
