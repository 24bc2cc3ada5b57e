"""Checks and completes the server's arguments, before SGLang resolves those of speculation."""

import copy
from types import SimpleNamespace
from typing import Any

from specdial.control.settings import STOCK_MAX_BATCH
from specdial.errors import check_all
from specdial.releases.common import config_flag, dispatch, launch, refusals
from specdial.releases.common.preview import Preview, draft_config
from specdial.runtime.weights import backup

LIFTS_LATER, STOCK_CAP = "_specdial_lifts_cap", "_specdial_stock_cap"
OWN_RANGE = "_specdial_own_range"
# v2 captures the draft's extend for these only. The last is the CPU back end's.
V2_EXTEND_GRAPHS = ("triton", "trtllm_mla", "torch_native")


def translate(args: Any) -> None:
    vars(args).update(config_flag.translated_fields(args, from_modelscope))


def from_modelscope(name: str, revision: str | None, download_dir: str | None) -> str:
    """On arguments of its own, since the server's still have to give the model its served name."""
    from sglang.srt.server_args import ServerArgs

    if not hasattr(ServerArgs, "_handle_modelscope_paths"):  # 0.5.9 asks the library directly
        from modelscope import snapshot_download

        return str(snapshot_download(name, cache_dir=download_dir, revision=revision))
    asked = SimpleNamespace(model_path=name, revision=revision, download_dir=download_dir)
    asked.tokenizer_path = asked.speculative_draft_model_path = None
    ServerArgs._handle_modelscope_paths(asked)
    return str(asked.model_path)


def configure(args: Any) -> None:
    config_flag.require_mtp_layers(args, args.get_model_config())
    if launch.uses_switch(args):
        _configure_switch(args)


def _configure_switch(args: Any) -> None:
    check_all(
        lambda: launch.read_settings(args),
        lambda: refusals.refuse_unsupported(args),
        lambda: refusals.require_driver(args, "sglang_0_5_9"),
        lambda: _refuse_extra_buffer(args),
        lambda: launch.check_inputs(args),
    )
    settings = launch.read_settings(args)
    vars(args).update(settings.values())
    # Not where a wider draft would mean fewer requests at once.
    if not (_has_recurrent_state(args) or dispatch.room(args)):
        deep = launch.own_range(args, args.get_model_config())
        vars(args).update({**deep, OWN_RANGE: settings.auto and bool(deep)})
    setattr(args, STOCK_CAP, args.max_running_requests or STOCK_MAX_BATCH)
    if args.max_running_requests is None and not _has_recurrent_state(args):
        if dispatch.room(args):
            setattr(args, LIFTS_LATER, True)  # the limit depends on the draft's width
        else:
            ranks = launch.attention_ranks(args)
            args.max_running_requests = launch.lifted_cap(settings, ranks, args.cuda_graph_max_bs)


def _refuse_extra_buffer(args: Any) -> None:
    if args.enable_mamba_extra_buffer():  # plain and speculative steps track its states differently
        raise refusals.cannot_switch("--mamba-scheduler-strategy extra_buffer")


def review(args: Any) -> None:
    target, lifts = args.get_model_config(), vars(args).pop(LIFTS_LATER, False)
    refusals.refuse_resolved(args, target)
    refusals.require_driver(args, "sglang_0_5_9")  # SGLang may have chosen another method
    tree = args.speculative_eagle_topk > 1
    if tree and args.page_size > 1 and launch.has_latent_attention(target):
        cause = "its KV cache cannot move accepted tokens between pages"
        raise refusals.tree_refusal(args, target, cause, "--page-size 1")
    vars(args).update(dispatch.limits(args, graph_sizes(args), args.cuda_graph_max_bs, lifts))
    vars(args).update(backup.flags(args))


def graph_sizes(args: Any) -> list[int]:
    return [] if args.disable_cuda_graph else list(args.cuda_graph_bs)


def _has_recurrent_state(args: Any) -> bool:
    """A hybrid (Mamba) model keeps a state for every draft token of every possible request."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    runner = object.__new__(ModelRunner)  # SGLang's list of hybrid models is in its properties
    runner.model_config, runner.is_draft_worker = args.get_model_config(), False
    runner._linear_attn_registry_cache = None
    return runner.mambaish_config is not None


def with_target(args: Any) -> tuple[Any, Any]:
    """The arguments as far as they are resolved, and the target's ModelConfig."""
    return args, args.get_model_config()


def why_worker(args: Any) -> str:
    overlap = "off" if args.disable_overlap_schedule else "on"
    return f"overlap scheduling is {overlap} (see SGLANG_ENABLE_SPEC_V2)"


def draft_backends(args: Any) -> list[str]:
    own = args.speculative_draft_attention_backend
    return [own] if own else list(args.get_attention_backends())


def preview(flags: list[str]) -> Preview:
    from sglang.srt.server_args import prepare_server_args

    args = prepare_server_args(flags)
    args.check_server_args()
    return describe(args)


def describe(args: Any) -> Preview:
    from sglang.srt.layers.attention import triton_backend
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    algorithm = SpeculativeAlgorithm.from_string(args.speculative_algorithm)
    worker = None if algorithm.is_none() else algorithm.create_worker(args).__name__
    target, args = args.get_model_config(), copy.copy(args)
    args.context_length = target.context_len  # as the worker does before it loads the draft
    costs = ["mixed chunked prefill stays off"]
    if args.disable_overlap_schedule:
        costs.append("overlap scheduling stays off")
    draft, backends = draft_config(args, args, target), draft_backends(args)
    v2 = str(worker).endswith("V2")
    return Preview(
        args=args,
        worker=worker,
        why=why_worker(args),
        target=target,
        draft=draft,
        backends=backends,
        costs=costs,
        server_args=args,
        graph_sizes=graph_sizes(args),
        extend_graphs=not v2 or backends[0] in V2_EXTEND_GRAPHS,
        spare_backend=v2,
        stock_cap=getattr(args, STOCK_CAP, STOCK_MAX_BATCH),
        own_range=getattr(args, OWN_RANGE, False),
        splits_latent=hasattr(triton_backend, "_mla_decode_kv_splits_cap"),
    )
