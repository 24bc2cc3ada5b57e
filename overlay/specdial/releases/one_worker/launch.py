"""Checks and completes the server's arguments, before SGLang resolves those of speculation."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import publish

from specdial.releases.common import launch

FIXED_DEPTH = {"Ernie5_5_MoeForCausalLM"}


def translate(server_args: Any) -> None:
    declare_resolution(server_args, "specdial", **launch.translated_fields(server_args))


def configure(server_args: Any) -> None:
    args = resolving_view(server_args)
    launch.require_mtp_layers(args, model_config_of(server_args))
    if launch.uses_switch(args):
        _configure_switch(server_args, args)


def _configure_switch(server_args: Any, args: Any) -> None:
    settings = launch.read_settings(args)
    launch.refuse_unsupported(args)
    if args.elastic_ep_backend is not None:  # its gather drops the bits that carry the load
        raise launch.cannot_switch("--elastic-ep-backend")
    for name in set(model_config_of(server_args).hf_config.architectures) & FIXED_DEPTH:
        raise launch.cannot_switch(f"{name}, whose draft runs at one depth only")
    declare_resolution(server_args, "specdial", **settings.values())
    if args.max_running_requests is None and mambaish_config(model_config_of(server_args)) is None:
        ranks = max(args.dp_size, args.attn_dp_size)
        cap = launch.lifted_cap(settings, ranks, args.cuda_graph_config.decode.max_bs)
        declare_resolution(server_args, "specdial", max_running_requests=cap)


def with_target(server_args: Any) -> tuple[Any, Any]:
    """The arguments as far as they are resolved, and the target's ModelConfig."""
    return resolving_view(server_args), model_config_of(server_args)


def why_worker(args: Any) -> str:
    overlap = "off" if args.disable_overlap_schedule else "on"
    return f"this release has no other (overlap scheduling is {overlap})"


def preview(flags: list[str]) -> launch.Preview:
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    server_args = prepare_server_args(flags)
    server_args.resolve_once()
    publish(server_args, role="tokenizer")
    server_args.check_server_args()
    args = resolving_view(server_args)
    algorithm = SpeculativeAlgorithm.from_string(args.speculative_algorithm)
    worker = None if algorithm.is_none() else algorithm.create_worker(server_args).__name__
    own, shared = args.speculative_draft_attention_backend, args.attention_backend
    phases = (args.prefill_attention_backend, args.decode_attention_backend)
    backends = [own or name or shared for name in phases]
    costs = ["an off step is a one-node verify, which uses the verify attention kernels"]
    costs *= algorithm.is_ngram() or args.attn_dp_size > 1 or args.enable_two_batch_overlap
    target, draft = model_config_of(server_args), launch.draft_config(server_args, args)
    return launch.Preview(
        args, worker, why_worker(args), target, draft, backends, costs, server_args
    )
