"""Checks and completes the server's arguments, before SGLang resolves those of speculation."""

from typing import Any

from specdial.releases.common import launch


def translate(args: Any) -> None:
    vars(args).update(launch.translated_fields(args))


def configure(args: Any) -> None:
    launch.require_mtp_layers(args, args.get_model_config())
    if launch.uses_switch(args):
        _configure_switch(args)


def _configure_switch(args: Any) -> None:
    settings = launch.read_settings(args)
    launch.refuse_unsupported(args)
    if args.enable_mamba_extra_buffer():  # plain and speculative steps track its states differently
        raise launch.cannot_switch("--mamba-scheduler-strategy extra_buffer")
    vars(args).update(settings.values())
    if args.max_running_requests is None and not _has_recurrent_state(args):
        args.max_running_requests = launch.lifted_cap(
            settings, args.dp_size, args.cuda_graph_max_bs
        )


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


def preview(flags: list[str]) -> launch.Preview:
    from sglang.srt.server_args import prepare_server_args
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    args = prepare_server_args(flags)
    args.check_server_args()
    algorithm = SpeculativeAlgorithm.from_string(args.speculative_algorithm)
    worker = None if algorithm.is_none() else algorithm.create_worker(args).__name__
    target = args.get_model_config()
    args.context_length = target.context_len  # as the worker does before it loads the draft
    costs = ["mixed chunked prefill stays off"]
    if args.disable_overlap_schedule:
        costs.append("overlap scheduling stays off")
    draft = launch.draft_config(args, args)
    return launch.Preview(
        args, worker, why_worker(args), target, draft, draft_backends(args), costs, args
    )
