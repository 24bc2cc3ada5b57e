"""Puts the CPU back end in place. Everything here runs at import or start-up."""

import importlib.util
import os
from typing import Any

from specdial.cpu import platform
from specdial.releases.common import cpu
from specdial.wrapping import on_import, replace, swapped, wrap


def install() -> None:
    cpu.install(_supply)

    @on_import("sglang.srt.server_args")
    def _(module: Any) -> None:
        wrap(module.ServerArgs, "_handle_cpu_backends", _set_defaults)
        wrap(module.ServerArgs, "_handle_attention_backend_compatibility", _keep_graphs)
        wrap(module.ServerArgs, "_handle_speculative_decoding", _allow_ngram)

    @on_import("sglang.srt.state_capturer.base")
    def _(module: Any) -> None:
        wrap(module.TopkCaptureOutput, "copy_to_cpu", _copy_the_record)

    @on_import("zmq")
    def _(module: Any) -> None:
        wrap(module.Socket, "bind_to_random_port", _on_the_hosts_address)


def _copy_the_record(stock: Any, record: Any) -> None:
    """On a CPU SGLang's move copies nothing, and the next overlapped step reuses the buffer."""
    record.topk = record.topk.clone()
    stock(record)


def _on_the_hosts_address(stock: Any, socket: Any, address: str, *args: Any, **kwargs: Any) -> Any:
    """The DP controller would listen on every interface."""
    return stock(socket, address.replace("*", os.environ["SGLANG_HOST_IP"]), *args, **kwargs)


def _set_defaults(stock: Any, args: Any) -> None:
    if args.device == "cpu":
        args.attention_backend = args.attention_backend or "torch_native"
        args.max_total_tokens = args.max_total_tokens or platform.KV_TOKENS
        args.cuda_graph_max_bs = args.cuda_graph_max_bs or platform.LARGEST_BATCH
        if not args.enable_torch_compile:  # on a CPU, later releases size graphs from this
            args.torch_compile_max_bs = args.cuda_graph_max_bs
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


def _allow_ngram(stock: Any, args: Any) -> None:
    posing = args.device == "cpu" and args.speculative_algorithm == "NGRAM"
    with swapped(args, device="cuda" if posing else args.device):
        stock(args)


def _supply(scheduler: Any) -> None:
    import torch
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.mem_cache import allocator

    from specdial.cpu import backend, slots

    flags = scheduler.server_args
    cpu.supply_attention("torch_native", backend.BatchedBackend, backend.DraftStepsBackend, flags)
    replace(
        allocator,
        alloc_extend_kernel=slots.alloc_extend_kernel,
        alloc_decode_kernel=slots.alloc_decode_kernel,
    )
    replace(dp_attention, memcpy_triton=slots.copy_rows)
    replace(torch, tensor=platform.unpinned(torch.tensor))
    if flags.enable_return_routed_experts:
        replace(torch, zeros=platform.unpinned(torch.zeros))
    # These are registered as custom operations, for GPUs only.
    replace(
        GroupCoordinator,
        all_gather_into_tensor=GroupCoordinator._all_gather_into_tensor,
        reduce_scatter_tensor=GroupCoordinator._reduce_scatter_tensor,
    )
    _supply_idle_ranks()
    _supply_speculation()
    if scheduler.spec_algorithm.is_ngram():
        _supply_ngram()
    if not scheduler.server_args.disable_cuda_graph:
        _imitate_graphs()


def _supply_idle_ranks() -> None:
    """An idle DP rank makes its empty tensors on "cuda", whatever the device."""
    from sglang.srt.managers.schedule_batch import ScheduleBatch
    from sglang.srt.speculative.eagle_info import EagleVerifyInput

    replace(ScheduleBatch, prepare_for_idle=platform.on_cpu(ScheduleBatch.prepare_for_idle))
    create = platform.on_cpu(EagleVerifyInput.create_idle_input)
    replace(EagleVerifyInput, create_idle_input=staticmethod(create))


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
    for name in {"fill_new_verified_id", "fill_bonus_tokens"} & vars(eagle_worker_v2).keys():
        setattr(eagle_worker_v2, name, slots.fill_last_accepted)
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


def _supply_ngram() -> None:
    import torch
    from sglang.srt.speculative import ngram_info, ngram_worker

    from specdial.cpu import slots, trees

    def allocate(stock: Any, worker: Any) -> None:
        worker.device = "cpu"
        stock(worker)

    @on_import("sglang.jit_kernel.utils")
    def _(module: Any) -> None:
        module.DEFAULT_CFLAGS.append("-includestddef.h")  # a header of 0.5.12 needs it on GCC 12

    wrap(ngram_worker.NGRAMWorker, "_init_preallocated_tensors", allocate)
    replace(torch.Tensor, cuda=lambda tensor: tensor)
    replace(
        ngram_info,
        assign_req_to_token_pool=slots.assign_req_to_token_pool,
        get_target_cache_loc=slots.split_verified_slots,
        TREE_SPEC_KERNEL_AVAILABLE=True,
    )
    vars(ngram_info).update(  # SGLang imports these only under CUDA
        verify_tree_greedy=trees.verify_greedy,
        tree_speculative_sampling_target_only=trees.verify_sampling,
        top_k_renorm_prob=trees.top_k_renorm_prob,
        top_p_renorm_prob=trees.top_p_renorm_prob,
    )


def _imitate_graphs() -> None:
    """Sends a CPU through the graph runners that a CUDA device gets."""
    from sglang.srt.model_executor import cuda_graph_runner, model_runner
    from sglang.srt.speculative import eagle_worker, eagle_worker_v2

    from specdial.cpu.backend import BatchedBackend, DraftStepsBackend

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
        # v2 captures the draft's extend for a few backends only, so ours pass as Triton's.
        ours = {
            "TritonMultiStepDraftBackend": DraftStepsBackend,
            "TritonAttnBackend": BatchedBackend,
        }
        either = {
            name: (backend, getattr(eagle_worker_v2, name))
            for name, backend in ours.items()
            if hasattr(eagle_worker_v2, name)
        }
        with (
            swapped(worker.target_worker, device="cuda"),
            swapped(eagle_worker_v2, _is_cuda=True, **either),
        ):
            stock(worker)

    cpu.imitate_graphs(cuda_graph_runner)
    wrap(model_runner.ModelRunner, "init_device_graphs", capture_target)
    wrap(eagle_worker.EAGLEWorker, "init_cuda_graphs", capture_draft)
    wrap(eagle_worker_v2.EagleDraftWorker, "init_cuda_graphs", capture_draft)
