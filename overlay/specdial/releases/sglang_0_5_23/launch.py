"""Checks and completes the server's arguments, before SGLang resolves those of speculation."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mamba2_config
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import publish

from specdial.catalog import methods
from specdial.control.settings import (
    MAX_BATCH,
    STOCK_DEPTH,
    STOCK_MAX_BATCH,
    flag,
)
from specdial.errors import check_all, refuse
from specdial.releases.common import config_flag, dispatch, forecast, launch, lookup_flags, refusals
from specdial.releases.common.preview import Preview, draft_config
from specdial.releases.sglang_0_5_23 import lookup_launch
from specdial.releases.sglang_0_5_23.facts import compresses, stock_cap
from specdial.releases.sglang_0_5_23.frozen_flags import check_assistant
from specdial.releases.sglang_0_5_23.widths import (
    MEGAKERNEL,
    has_room_for_width,
    is_hybrid,
    is_inkling,
)
from specdial.runtime.upkeep.choice import Facts, Verifier, wanted_off_step, why_verify
from specdial.runtime.upkeep.coverage import is_sparse
from specdial.runtime.weights import backup


def translate(server_args: Any) -> None:
    if server_args.speculative_config is not None:
        fields = config_flag.translated_fields(server_args, from_modelscope)
        declare_resolution(server_args, "specdial", **fields)
    lookup_launch.choose_method(server_args)


def from_modelscope(name: str, revision: str | None, download_dir: str | None) -> str:
    """On arguments of its own, since the server's still have to give the model its served name."""
    from sglang.srt.arg_groups.model_path_hook import handle_modelscope_paths
    from sglang.srt.server_args import ServerArgs

    asked = ServerArgs(model_path=name, revision=revision, download_dir=download_dir)
    handle_modelscope_paths(asked)
    return str(resolving_view(asked).model_path)


def configure(server_args: Any) -> None:
    args = resolving_view(server_args)
    config_flag.require_mtp_layers(args, model_config_of(server_args))
    if launch.uses_switch(args):
        _configure_switch(server_args, args)


def _configure_switch(server_args: Any, args: Any) -> None:
    check_all(
        lambda: launch.read_settings(args),
        lambda: refusals.refuse_unsupported(args),
        lambda: refusals.require_driver(args, "sglang_0_5_23"),
        lambda: refuse(map(refusals.cannot_switch, _unsupported(args))),
        lambda: launch.check_inputs(args),
    )
    settings = launch.read_settings(args)
    declare_resolution(
        server_args, "specdial", **settings.values(), **_own_range(server_args, args)
    )
    if lookup_flags.is_alone(args):
        lookup_launch.configure_alone(server_args, args)
    # With a dispatch buffer the cap waits for `review`: SGLang would check it as if all speculated.
    if args.max_running_requests is None and _may_lift(server_args) and not dispatch.room(args):
        largest = args.cuda_graph_config.decode.max_bs
        most = forecast.most_windows(args, model_config_of(server_args))
        cap = launch.lifted_cap(settings, launch.attention_ranks(args), largest, most)
        declare_resolution(server_args, "specdial", max_running_requests=cap)


def _unsupported(args: Any) -> Iterator[str]:
    """What only these releases have."""
    if args.elastic_ep_backend is not None:  # its gather drops the bits that carry the load
        yield "--elastic-ep-backend"
    method = methods.find(args.speculative_algorithm)
    if method and method.drafts_a_block and getattr(args, MEGAKERNEL, False):
        yield f"{flag(MEGAKERNEL)} with {method.label}"  # it runs whole steps by itself


def _may_lift(server_args: Any) -> bool:
    """A pipeline keeps SGLang's cap, so that its stages have no memory to set aside or agree on."""
    stands = server_args.max_running_requests is not None or resolving_view(server_args).pp_size > 1
    return not (stands or is_hybrid(server_args))


def scratch_follows_speculation(server_args: Any) -> bool:
    """Whether a hybrid's scratch for verify can be sized for the batches that speculate."""
    args, target = with_target(server_args)
    return _decodes_hybrid(args, target) and not _keeps_scratch_by_request(args)


def _keeps_scratch_by_request(args: Any) -> bool:
    return bool(args.enable_linear_replayssm_spec or args.enable_unified_memory)


def _can_size_scratch() -> bool:
    """Before 1.0.1 SGLang prices it in the middle of a method."""
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    return hasattr(KVCacheConfigurator, "_spec_intermediate_bytes")


def _decodes_hybrid(args: Any, target: Any) -> bool:
    """Of the kinds that have run here. Others keep SGLang's cap and all its scratch."""
    if is_inkling(target):
        return False
    known = hybrid_gdn_config(target) is not None or mamba2_config(target) is not None
    if not known or is_sparse(target) or args.disaggregation_mode != "null":
        return False
    if not (_keeps_scratch_by_request(args) or _can_size_scratch()):
        return False
    method = methods.named(args.speculative_algorithm)
    facts = Facts(method, target, shards_slots=args.dcp_size > 1, verifier=_verifier(args, target))
    return why_verify(facts) is None


def _hybrid_limits(server_args: Any, args: Any) -> dict[str, int]:
    """Once SGLang has resolved the backends, which decide the off step."""
    settings = launch.read_settings(args)
    changes: dict[str, int] = {}
    if not _decodes_hybrid(args, model_config_of(server_args)) or settings.reach == math.inf:
        return changes
    if scratch_follows_speculation(server_args):
        changes[MAX_BATCH] = int(settings.graph_ceiling)
    # Without the radix cache SGLang would allocate a state for every request of the cap.
    pooled = not (args.disable_radix_cache or dispatch.room(args))
    if pooled and server_args.max_running_requests is None and not lookup_flags.is_alone(args):
        largest, ranks = args.cuda_graph_config.decode.max_bs, launch.attention_ranks(args)
        changes["max_running_requests"] = launch.lifted_cap(settings, ranks, largest)
    return changes


def _own_range(server_args: Any, args: Any) -> dict[str, int]:
    if not has_room_for_width(server_args, args):
        return {}
    return launch.own_range(args, model_config_of(server_args))


def review(server_args: Any) -> None:
    args = resolving_view(server_args)
    if args.speculative_algorithm == "FROZEN_KV_MTP":
        check_assistant(args)
    refusals.refuse_resolved(args, model_config_of(server_args))
    _refuse_variants(server_args, args)
    lookup_launch.review(server_args, args)
    if changes := backup.flags(args):
        declare_resolution(server_args, "specdial", **changes)
    # Some models have a cap of their own, which stands.
    lifts = _may_lift(server_args) and args.max_running_requests == STOCK_MAX_BATCH
    largest = args.cuda_graph_config.decode.max_bs
    if changes := dispatch.limits(args, graph_sizes(args), largest, lifts):
        declare_resolution(server_args, "specdial", **changes)
    if changes := _hybrid_limits(server_args, args):
        declare_resolution(server_args, "specdial", **changes)
    if lookup_flags.is_alone(args) and is_hybrid(server_args) and MAX_BATCH not in changes:
        raise lookup_flags.cannot_run_alone(
            "this hybrid launch would keep a state for every guess of every request, and so run "
            "fewer requests at once"
        )


def _refuse_variants(server_args: Any, args: Any) -> None:
    """For a block draft SGLang picks the worker by the checkpoint. DMTP has one of its own."""
    method = methods.named(args.speculative_algorithm)
    if not method.drafts_a_block:
        return
    worker = _worker(server_args, args)
    if worker not in method.drivers["sglang_0_5_23"]:
        raise refusals.cannot_switch(f"SGLang's {worker}, which this {method.label} draft takes")


def _worker(server_args: Any, args: Any) -> str | None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    algorithm = SpeculativeAlgorithm.from_string(args.speculative_algorithm)
    return None if algorithm.is_none() else str(algorithm.create_worker(server_args).__name__)


def graph_sizes(args: Any) -> list[int]:
    config = args.cuda_graph_config.decode
    return [] if config.backend == Backend.DISABLED else list(config.bs)


def with_target(server_args: Any) -> tuple[Any, Any]:
    """The arguments as far as they are resolved, and the target's ModelConfig."""
    return resolving_view(server_args), model_config_of(server_args)


def why_worker(args: Any) -> str:
    overlap = "off" if args.disable_overlap_schedule else "on"
    return f"this release has one worker for each method (overlap scheduling is {overlap})"


def preview(flags: list[str]) -> Preview:
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()  # as a launch does, since they may add a method
    server_args = prepare_server_args(flags)
    server_args.resolve_once()
    server_args.check_server_args()  # it still changes LoRA's arguments, so it comes first
    publish(server_args, role="tokenizer")
    return describe(server_args)


def describe(server_args: Any) -> Preview:
    args = resolving_view(server_args)
    own, shared = args.speculative_draft_attention_backend, args.attention_backend
    phases = (args.prefill_attention_backend, args.decode_attention_backend)
    backends = [own or name or shared for name in phases]
    target = model_config_of(server_args)
    draft = draft_config(server_args, args, target)
    return Preview(
        args=args,
        worker=_worker(server_args, args),
        why=why_worker(args),
        target=target,
        draft=draft,
        backends=backends,
        costs=[],
        server_args=server_args,
        graph_sizes=graph_sizes(args),
        one_worker=True,
        stock_cap=stock_cap(server_args),
        own_range=_chose_range(server_args, args),
        lookup=lookup_flags.asked(args) == lookup_flags.ON,
        why_no_lookup=functools.partial(lookup_launch.why_off, server_args, args),
        wide_depths=lookup_launch.wide_depths(server_args, args),
        verifier=_verifier(args, target),
        after_states=functools.partial(_after_states, server_args)
        if is_hybrid(server_args)
        else None,
    )


def _after_states(
    server_args: Any, available: float, cap: int, as_stock: bool
) -> tuple[float, int]:
    from specdial.releases.sglang_0_5_23 import states  # it imports the kernels of a hybrid

    args, target = with_target(server_args)
    rows = getattr(args, MAX_BATCH) if scratch_follows_speculation(server_args) else None
    return states.left_for_kv(args, target, rows, available, cap, as_stock)


def _chose_range(server_args: Any, args: Any) -> bool:
    """`server_args` keeps what was given."""
    if server_args.speculative_num_steps is not None or not launch.uses_switch(args):
        return False
    chain = args.speculative_eagle_topk == 1 and args.speculative_algorithm != "NGRAM"
    deep = chain and args.speculative_num_steps > STOCK_DEPTH and args.speculative_config is None
    return bool(deep and launch.read_settings(args).auto)


def _verifier(args: Any, target: Any) -> Verifier:
    return Verifier(
        backend=launch.decode_backend(args),
        compresses=compresses(target),
        host_cursors=args.enable_linear_replayssm,
        ngram_embeddings=target.use_ngram_embedding,
        two_batch_overlap=args.enable_two_batch_overlap,
        plan_stream=envs.SGLANG_ENABLE_OVERLAP_PLAN_STREAM.get(),
        wanted=wanted_off_step(),
    )
