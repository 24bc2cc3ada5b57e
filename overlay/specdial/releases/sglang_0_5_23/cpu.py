"""Puts the CPU back end in place. Everything here runs at import or start-up."""

import os
from typing import Any

from specdial.cpu import platform
from specdial.releases.common import cpu
from specdial.releases.sglang_0_5_23 import cpu_blocks
from specdial.wrapping import on_import, replace, swapped, wrap, wrap_everywhere


def install() -> None:
    cpu.install(_supply)
    platform.complete_torchvision()
    cpu_blocks.install()
    on_import("torch")(_supply_models)
    os.environ.setdefault("SGLANG_NATIVE_MOVE_KV_CACHE", "1")

    @on_import("sgl_kernel")
    def _(module: Any) -> None:
        from specdial.cpu import sgl_kernel

        vars(module).update({name: getattr(sgl_kernel, name) for name in sgl_kernel.__all__})

    @on_import("sglang.kernels.ops.sampling.murmur_hash")
    def _(module: Any) -> None:
        from specdial.cpu import seeds

        replace(module, murmur_hash32=seeds.murmur_hash32)

    @on_import("sglang.srt.mem_cache.pool_host.common")
    def _(module: Any) -> None:
        replace(module, _cuda_host_register=platform.do_nothing)  # only a GPU's driver can pin

    @on_import("sglang.srt.state_capturer.base")
    def _(module: Any) -> None:
        wrap(module.BaseHostCache, "__init__", _unpinned)

    @on_import("sglang.srt.arg_groups.cuda_graph_hook")
    def _(module: Any) -> None:
        wrap(module, "parse_cuda_graph_config", _set_defaults)

    @on_import("sglang.srt.arg_groups.attention_hook")
    def _(module: Any) -> None:
        replace(module, _attention_backend_platform_fallbacks=_keep_backend)

    @on_import("sglang.srt.arg_groups.speculative_hook")
    def _(module: Any) -> None:
        replace(module, _disable_overlap_schedule_for_cpu=platform.do_nothing)


def _supply_models(_: Any) -> None:
    from specdial.releases.sglang_0_5_23 import cpu_models

    cpu_models.install()


def _unpinned(stock: Any, *args: Any, **kwargs: Any) -> None:
    """0.5.19 asks torch itself for pinned memory."""
    import torch

    with swapped(torch, zeros=platform.unpinned(torch.zeros)):
        stock(*args, **kwargs)


def _keep_backend(view: Any) -> dict[str, Any]:
    """SGLang would give up its CPU backend, whose place ours takes, on a CPU without AMX."""
    return {}


def _set_defaults(stock: Any, server_args: Any) -> Any:
    from sglang.srt.arg_groups.overrides import declare_resolution

    if server_args.device == "cpu":
        defaults = {
            "attention_backend": "intel_amx",
            "max_total_tokens": platform.KV_TOKENS,
            "cuda_graph_max_bs_decode": platform.LARGEST_BATCH,
            "disable_decode_cuda_graph": not platform.imitating_graphs(),
            "disable_prefill_cuda_graph": True,
        }
        unset = {key: value for key, value in defaults.items() if not getattr(server_args, key)}
        if not server_args.enable_torch_compile:  # before 1.0.1 this sizes the graphs of a CPU
            largest = server_args.cuda_graph_max_bs_decode or platform.LARGEST_BATCH
            unset["torch_compile_max_bs"] = largest
        declare_resolution(server_args, "specdial.cpu", **unset)
        platform.prepare_launch(server_args.tp_size * server_args.dp_size * server_args.pp_size)
    return stock(server_args)


def _supply(scheduler: Any) -> None:
    from sglang.srt.configs.hybrid_arch import mambaish_config
    from sglang.srt.managers import overlap_utils
    from sglang.srt.mem_cache import allocation
    from sglang.srt.runtime_context import get_spec
    from sglang.srt.speculative import eagle_utils

    from specdial.cpu import backend, interpreter, sgl_kernel

    flags = scheduler.server_args
    if flags.enable_lora or flags.lora_paths:
        from specdial.releases.sglang_0_5_23 import cpu_lora

        cpu_lora.supply()
    cpu.supply_attention("intel_amx", backend.StagedBackend, backend.StagedDraftStepsBackend, flags)
    if mambaish_config(scheduler.model_config) or get_spec().speculative_use_rejection_sampling:
        interpreter.install()  # their rarer kernels are SGLang's own
    replace(overlap_utils, gather_spec_extras=sgl_kernel.gather_rows)
    replace(allocation, get_last_loc_triton=allocation.get_last_loc_torch)
    # As on a GPU: full tree masks, and a verify that samples. Upstream's CPU verify is greedy.
    replace(eagle_utils, _is_cpu=False)
    if hasattr(eagle_utils, "sgl_verify_tree_greedy_cpu"):
        _keep_tree_kernels(eagle_utils)
    else:
        vars(eagle_utils).update(sgl_kernel.SAMPLING)
    if scheduler.spec_algorithm.is_ngram():
        from sglang.srt.speculative import ngram_worker

        replace(ngram_worker, _is_cpu=False)
    if scheduler.spec_algorithm.is_dflash_family():
        cpu_blocks.supply()
    if platform.imitating_graphs():
        _imitate_graphs()


def _keep_tree_kernels(eagle_utils: Any) -> None:
    """Before 0.5.23 the same variable picks the kernels that build a tree and verify it."""

    def on_cpu(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with swapped(eagle_utils, _is_cpu=True):
            return stock(*args, **kwargs)

    wrap_everywhere(eagle_utils, "build_tree_kernel_efficient", on_cpu)
    wrap(eagle_utils, "verify_tree_greedy_func", on_cpu)


def _imitate_graphs() -> None:
    """Sends a CPU through the graph runners that a CUDA device gets."""
    from sglang.srt.model_executor import model_runner as recapturing
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner import decode_cuda_graph_runner
    from sglang.srt.speculative import eagle_worker_v2

    def capture_target(stock: Any, *, model_runner: Any, **kwargs: Any) -> Any:
        capture = stock(model_runner=model_runner, **kwargs)
        runner = decode_cuda_graph_runner.DecodeCudaGraphRunner(model_runner)
        return type(capture)(
            runner=runner, memory_phase=capture.memory_phase, memory_usage_gb=0, capture_time=0
        )

    def capture_draft(stock: Any, worker: Any) -> None:
        with (
            swapped(worker.target_worker, device="xpu"),
            swapped(eagle_worker_v2, _is_cpu=False, _is_xpu=True),
        ):
            stock(worker)

    cpu.imitate_graphs(decode_cuda_graph_runner)
    for module in (cuda_graph_setup, recapturing):
        wrap(module, "capture_decode_graph", capture_target)
    wrap(eagle_worker_v2.EagleDraftWorker, "_capture_cuda_graphs", capture_draft)
