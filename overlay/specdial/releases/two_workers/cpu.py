"""Puts the CPU back end in place. Everything here runs at import or start-up."""

import contextlib
import importlib.util
from types import SimpleNamespace
from typing import Any

from specdial.cpu import platform
from specdial.wrapping import on_import, replace, swapped, wrap


def install() -> None:
    platform.prepare_process()

    @on_import("sglang.srt.server_args")
    def _(module: Any) -> None:
        wrap(module.ServerArgs, "_handle_cpu_backends", _set_defaults)
        wrap(module.ServerArgs, "_handle_attention_backend_compatibility", _keep_graphs)

    @on_import("sglang.srt.managers.scheduler")
    def _(module: Any) -> None:
        wrap(module.Scheduler, "init_model_worker", _supply_kernels)


def _set_defaults(stock: Any, args: Any) -> None:
    if args.device == "cpu":
        args.attention_backend = args.attention_backend or "torch_native"
        args.max_total_tokens = args.max_total_tokens or platform.KV_TOKENS
        args.cuda_graph_max_bs = args.cuda_graph_max_bs or platform.LARGEST_BATCH
        args.disable_cuda_graph |= not platform.imitating_graphs()
        if args.grammar_backend is None and not importlib.util.find_spec("xgrammar"):
            args.grammar_backend = "none"
        platform.prepare_launch(args.tp_size)
    stock(args)


def _keep_graphs(stock: Any, args: Any) -> None:
    """SGLang's torch_native backend has no graphs, but the one that replaces it has."""
    disabled = args.disable_cuda_graph
    stock(args)
    if args.device == "cpu":
        args.disable_cuda_graph = disabled


def _supply_kernels(stock: Any, scheduler: Any) -> None:
    if scheduler.server_args.device == "cpu":
        _supply_attention()
        _supply_speculation()
        if not scheduler.server_args.disable_cuda_graph:
            _imitate_graphs()
    stock(scheduler)


def _supply_attention() -> None:
    import torch
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.mem_cache import allocator, memory_pool
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    from specdial.cpu import slots, trees
    from specdial.cpu.backend import BatchedBackend, DraftStepsBackend

    ATTENTION_BACKENDS["torch_native"] = BatchedBackend
    replace(
        DraftBackendFactory,
        create_decode_backend=lambda self: DraftStepsBackend(
            self.draft_model_runner, self.topk, self.speculative_num_steps
        ),
        create_draft_extend_backend=lambda self: BatchedBackend(self.draft_model_runner),
    )
    replace(
        allocator,
        alloc_extend_kernel=slots.alloc_extend_kernel,
        alloc_decode_kernel=slots.alloc_decode_kernel,
    )
    replace(memory_pool.MHATokenToKVPool, _init_kv_copy_and_warmup=platform.do_nothing)
    replace(torch.Tensor, record_stream=platform.do_nothing)
    replace(torch.cuda, synchronize=platform.do_nothing)

    @on_import("sglang.srt.constrained.xgrammar_backend")
    def _(module: Any) -> None:
        replace(module.XGrammarGrammar, apply_vocab_mask=staticmethod(trees.apply_token_bitmask))


def _supply_speculation() -> None:
    from sglang.srt.speculative import (
        eagle_info,
        eagle_info_v2,
        eagle_utils,
        eagle_worker,
        eagle_worker_v2,
        spec_utils,
    )

    from specdial.cpu import slots, trees

    replace(spec_utils, assign_req_to_token_pool=slots.assign_req_to_token_pool)
    replace(eagle_worker, assign_draft_cache_locs=slots.assign_draft_cache_locs)
    replace(eagle_worker_v2, fill_new_verified_id=slots.fill_last_accepted)
    replace(
        eagle_info,
        align_evict_mask_to_page_size=slots.align_evict_mask_to_page_size,
        create_extend_after_decode_spec_info=slots.create_extend_after_decode_spec_info,
        TREE_SPEC_KERNEL_AVAILABLE=True,  # or v1 verifies greedily at any temperature
    )
    replace(
        eagle_info_v2,
        assign_draft_cache_locs_page_size_1=slots.assign_draft_cache_locs_page_size_1,
        assign_extend_cache_locs_func=slots.read_slots,
    )
    # SGLang imports these only under CUDA, so they are additions.
    eagle_utils.sgl_build_tree_kernel_efficient = trees.build_tree
    for module in (eagle_info, eagle_info_v2):
        replace(module, verify_tree_greedy_func=trees.verify_greedy)
        module.tree_speculative_sampling_target_only = trees.verify_sampling
        module.top_k_renorm_prob = trees.top_k_renorm_prob
        module.top_p_renorm_prob = trees.top_p_renorm_prob


def _imitate_graphs() -> None:
    """Sends a CPU through the graph runners that a CUDA device gets."""
    from sglang.srt.model_executor import cuda_graph_runner, model_runner
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.speculative import eagle_worker, eagle_worker_v2

    from specdial.cpu import graphs
    from specdial.cpu.backend import DraftStepsBackend

    def capture_target(stock: Any, runner: Any) -> None:
        def build(_: Any) -> Any:
            with swapped(runner.server_args, enable_torch_compile=False):
                return cuda_graph_runner.CudaGraphRunner(runner)

        # On a CPU SGLang builds a graph runner only to compile.
        wanted = not runner.server_args.disable_cuda_graph
        with (
            swapped(runner.server_args, enable_torch_compile=wanted),
            swapped(model_runner, CPUGraphRunner=build),
        ):
            stock(runner)

    def capture_draft(stock: Any, worker: Any) -> None:
        with (
            swapped(worker.target_worker, device="cuda"),
            swapped(eagle_worker_v2, _is_cuda=True, TritonMultiStepDraftBackend=DraftStepsBackend),
        ):
            stock(worker)

    graphs.install()
    no_stream = contextlib.nullcontext(SimpleNamespace(stream=None))
    replace(cuda_graph_runner, graph_capture=lambda: no_stream)
    replace(ForwardMode, is_cpu_graph=ForwardMode.is_cuda_graph)
    wrap(model_runner.ModelRunner, "init_device_graphs", capture_target)
    wrap(eagle_worker.EAGLEWorker, "init_cuda_graphs", capture_draft)
    wrap(eagle_worker_v2.EagleDraftWorker, "init_cuda_graphs", capture_draft)
