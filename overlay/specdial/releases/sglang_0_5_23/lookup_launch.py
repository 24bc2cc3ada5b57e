"""Completes the arguments of a server that looks up guesses, with a draft or without one."""

import functools
import math
from typing import Any

from sglang.srt.arg_groups import model_override_base, speculative_hook
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend

from specdial.catalog import features
from specdial.control.settings import LOOKUP, LOOKUP_DEPTHS, MAX_BATCH, STOCK_DEPTH, flag
from specdial.releases.common import launch, lookup_flags
from specdial.releases.common.lookup_flags import cannot_run_alone, is_alone
from specdial.releases.sglang_0_5_23.facts import PLAIN_SERVER, compresses
from specdial.releases.sglang_0_5_23.widths import (
    WHOLE_STEP_KERNELS,
    has_buffers_by_request,
    has_room_for_width,
    is_hybrid,
)
from specdial.runtime.upkeep.coverage import is_sparse
from specdial.wrapping import wrap

ALONE_DEPTH = 8  # of lookup alone under a threshold, as vLLM has it
HYBRID_BATCH = 4  # requests that speculate by lookup alone. Each needs a state for every guess.
MOST_PLAIN_CAP = 4096  # that SGLang picks for a rank without speculation


def choose_method(server_args: Any) -> None:
    """Our flags on a server with no speculative method ask for lookup alone."""
    args = resolving_view(server_args)
    if features.LOOKUP in features.lacking:
        return
    if is_alone(args) or (launch.uses_switch(args) and lookup_flags.is_implied(args)):
        declare_resolution(server_args, "specdial", **lookup_flags.ALONE)
        declare_resolution(server_args, "specdial", speculative_eagle_topk=1)
        _resolve_as_plain()


@functools.cache
def _resolve_as_plain() -> None:
    """With pages SGLang would pick another attention backend, and its trie takes no idle rank."""

    def is_chain(stock: Any, args: Any) -> bool:
        return is_alone(args) or bool(stock(args))

    def has_idle_ranks(stock: Any, args: Any) -> bool:
        return not is_alone(args) and bool(stock(args))

    wrap(model_override_base, "is_no_spec_infer_or_topk_one", is_chain)
    wrap(speculative_hook, "attn_dp_enabled_of", has_idle_ranks)


def configure_alone(server_args: Any, args: Any) -> None:
    """The arguments of lookup alone, which must cost a plain server as little as can be."""
    _refuse_other_work(args, model_config_of(server_args))
    settings, changes = launch.read_settings(args), {}
    if args.speculative_num_draft_tokens is None:
        wanted = max((depth for _, depth in settings.schedule), default=0)
        usual = LOOKUP_DEPTHS[-1] if settings.auto else ALONE_DEPTH
        depth = wanted or min(usual, _deepest(server_args, args))
        changes["speculative_num_draft_tokens"] = depth + 1
    if is_hybrid(server_args) and not settings.max_batch and settings.reach < math.inf:
        changes[MAX_BATCH] = int(settings.reach) or HYBRID_BATCH
    declare_resolution(server_args, "specdial", **changes)
    if args.max_running_requests is not None:
        return
    uncached = is_hybrid(server_args) and args.disable_radix_cache
    if uncached or has_buffers_by_request(server_args, args):
        reason = "this launch must then set memory aside for each request that may run"
        raise cannot_run_alone(reason, "Set --max-running-requests")
    cap = MOST_PLAIN_CAP * launch.attention_ranks(args)
    declare_resolution(server_args, PLAIN_SERVER, max_running_requests=cap)


def _refuse_other_work(args: Any, target: Any) -> None:
    """SGLang would find these out only once it has loaded the weights, or not at all."""
    if not target.is_generation or args.is_embedding:
        raise cannot_run_alone("this model generates no text")
    if args.dllm_algorithm is not None:
        raise cannot_run_alone("a diffusion model does not decode token by token")
    if target.is_encoder_decoder:
        raise cannot_run_alone("SGLang cannot verify guesses for a model with cross-attention")
    if getattr(target.hf_text_config, "ple_layer_ids", None):
        raise cannot_run_alone("SGLang verifies only a draft's guesses for this model", "Add one")
    if compresses(target) and envs.SGLANG_OPT_USE_ONLINE_COMPRESS.get():
        raise cannot_run_alone(
            "SGLANG_OPT_USE_ONLINE_COMPRESS cannot take a guess back", "Unset it"
        )
    graphs = args.cuda_graph_config.decode.backend != Backend.DISABLED
    if graphs and (args.enable_lora or args.lora_paths) and args.lora_backend == "torch_native":
        reason = "the graphs of --lora-backend torch_native hold one token for each request"
        raise cannot_run_alone(reason, "Choose another backend")
    if args.speculative_ngram_external_corpus_path is not None:
        raise cannot_run_alone("it takes no corpus", "Add --speculative-algorithm NGRAM")


def _deepest(server_args: Any, args: Any) -> int:
    """The most guesses that we verify unasked."""
    target = model_config_of(server_args)
    if compresses(target) or not has_room_for_width(server_args, args):
        return STOCK_DEPTH
    if launch.has_latent_attention(target) or is_sparse(target):
        return launch.LATENT_DEPTH
    return LOOKUP_DEPTHS[-1]


def wide_depths(server_args: Any, args: Any) -> list[int]:
    """For `auto`, in EAGLE's worker."""
    if lookup_flags.asked(args) != lookup_flags.ON or args.disaggregation_mode == "prefill":
        return []
    if args.speculative_algorithm not in ("EAGLE", "EAGLE3", "STANDALONE"):
        return []
    if not (launch.read_settings(args).auto and has_room_for_width(server_args, args)):
        return []
    # SGLang sizes these by the draft's own width.
    target = model_config_of(server_args)
    if args.enable_watermark or args.kv_canary != "none" or compresses(target):
        return []
    depths = {min(depth, _deepest(server_args, args)) for depth in LOOKUP_DEPTHS}
    return sorted(depth for depth in depths if depth > args.speculative_num_steps)


def why_off(server_args: Any, args: Any) -> str | None:
    """None if lookup is on. `server_args` keeps what was given."""
    whole = (field for field in WHOLE_STEP_KERNELS if getattr(args, field, False))
    obstacle = next((f"{flag(field)} makes its own guesses" for field in whole), None)
    obstacle = features.why_not(features.LOOKUP) or obstacle
    is_on = lookup_flags.asked(args) == lookup_flags.ON
    wish = lookup_flags.ON if is_on else lookup_flags.asked(server_args)
    return lookup_flags.why_off(args, wish, launch.read_settings(args).auto, obstacle)


def review(server_args: Any, args: Any) -> None:
    """Turns lookup on or off, once SGLang has resolved the method."""
    lookup = lookup_flags.OFF if why_off(server_args, args) else lookup_flags.ON
    declare_resolution(server_args, "specdial", **{LOOKUP: lookup})
