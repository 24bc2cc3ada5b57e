"""What SGLang's readers of the cap see once a launch is resolved and our hooks are in place."""

import importlib
import os
import weakref
from types import SimpleNamespace

import torch

from specdial import hooks
from specdial.releases import adapters
from specdial.wrapping import swapped, wrap
from support import HAS_V1, RELEASE
from support.forked import call_in_fork


def _prepared(read, flags, variables):
    os.environ.update(variables)
    # A model may have imported a reader by name before the hooks are in place.
    if not HAS_V1:
        importlib.import_module("sglang.srt.models.dspark")
    preview = adapters.launch(RELEASE).preview(["--device", "cpu", *map(str, flags)])
    if preview.args.speculative_disable_batch_threshold is not None:
        scheduler = SimpleNamespace(server_args=preview.server_args, init_all_cuda_graphs=print)
        hooks.prepare(RELEASE, scheduler)
    return read(preview)


def after_launch(read, flags, variables=()):
    """`read` takes the launch's preview, in a process that has no weights and no workers."""
    return call_in_fork(_prepared, read, flags, dict(variables))


def lookup_of(preview):
    return preview.lookup, preview.method_name, preview.widest


def gather_rows(preview):
    from sglang.srt.distributed.device_communicators import triton_symm_mem_ag, vocab_gather
    from sglang.srt.models import dspark
    from sglang.srt.runtime_context import get_schedule, get_spec

    rows = {
        "logits": triton_symm_mem_ag.recommended_max_tokens(include_prefill=False, floor=128),
        "dspark's logits": dspark.recommended_max_tokens(include_prefill=False),
        "dspark's steps": vocab_gather._default_symm_rows(),
    }
    return rows, (get_schedule().max_running_requests, get_spec().speculative_num_draft_tokens)


def activation_reserve(preview):
    from sglang.srt.mem_cache import kv_cache_configurator

    return kv_cache_configurator.pre_capture_activation_reserve_mb(80 * 1024)


def hidden_gather_rows(preview):
    from sglang.srt.layers import logits_processor
    from sglang.srt.runtime_context import get_parallel

    spanning = {"lm_head_vp_group": object, "lm_head_vp_spans_replicas": lambda: True}
    group = SimpleNamespace(world_size=1, rank_in_group=0)
    with swapped(logits_processor, **spanning), get_parallel().override(tp_group=group):
        return logits_processor.LogitsProcessor(preview.target.hf_config)._lm_head_vp_slot_rows


def reduced_rows(preview):
    from sglang.srt.distributed.device_communicators.pcie_ipc_ar import PcieIpcCommunicator

    communicator = SimpleNamespace(disabled=False, _workspace=None, _device="cpu")
    communicator._ensure_workspace = len
    PcieIpcCommunicator.prepare(communicator, hidden=8, max_rows=_verified_rows(preview))
    return communicator._max_rows


def indexer_merge_rows(preview):
    """Of the buffers through which context-parallel ranks agree on the indexer's top-k."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa import dsa_dcp_sharded

    seen = []

    def note(group, rows, *args):
        seen.append(rows)

    note.create, rows = note, _verified_rows(preview)
    buffers = dict.fromkeys(["DcpTopKMerge", "DcpCandidateAllGather", "DcpFusedTopK"], note)
    parallel = SimpleNamespace(dcp_group=None, attn_dcp_rank=0)
    with swapped(dsa_dcp_sharded, get_parallel=lambda: parallel, **buffers):
        dsa_backend.init_dcp_topk_merge(rows, 2048)
        dsa_backend.init_dcp_candidate_all_gather(rows, 2048)
        dsa_backend.init_dcp_fused_topk(rows, 2048, 64, 4096)
    return seen


def _verified_rows(preview):
    return preview.args.max_running_requests * preview.args.speculative_num_draft_tokens


def ngram_rows(preview):
    from sglang.srt.layers.n_gram_embedding import NgramEmbedding

    layer = SimpleNamespace(n_grams=2)
    NgramEmbedding.init_buffers(layer, preview.args.max_running_requests, 512, "cpu")
    return len(layer.oe_n_gram_ids)


def triton_scratch(preview, module, function, kernel):
    """The requests that each verify's scratch had room for, and how many scratches stay alive."""
    module = importlib.import_module(f"sglang.kernels.ops.attention.{module}")
    rooms, alive = [], weakref.WeakSet()

    def run(scratch, *args, **kwargs):
        rooms.append(len(scratch.att_out))
        alive.add(scratch)

    getattr(module, kernel).__call__ = run
    for requests, width in [(3, 4), (5, 2)]:
        new, old = torch.zeros(requests * width, 4, 64), torch.zeros(16, 1, 64)
        pointers, slots = torch.arange(requests + 1), torch.arange(requests)
        tensors = (new, new[:, :1], new[:, :1], new, old, old, pointers * width, pointers, slots)
        cap = preview.args.max_running_requests
        assert getattr(module, function)(*tensors, None, True, None, width, 1, 1, max_bs=cap)
    return rooms, len(alive)


def kda_fuses_accept(preview):
    from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend

    return KDAAttnBackend._can_fuse_accept_state(SimpleNamespace(is_flashinfer=lambda: True))


def tuning_passes(probe, requests):
    """The mode and tokens of each real pass, when FlashInfer's tuner starts with such a verify."""
    from sglang.srt.model_executor.runner import base_runner

    target, passes = probe.scheduler.tp_worker.model_runner, []
    runner, width = target.eager_runner, target.decode_num_tokens_per_req()

    def note(stock, tokens, positions, batch, **kwargs):
        passes.append((batch.forward_mode.name, len(tokens)))
        return stock(tokens, positions, batch, **kwargs)

    with (
        swapped(base_runner, run_flashinfer_autotune_forward=lambda _, run, **__: run()),
        swapped(target.model, forward=target.model.forward),
    ):
        wrap(target.model, "forward", note)
        buffers = runner._alloc_dummy_decode_buffers(requests, num_tokens_per_req=width)
        runner._flashinfer_autotune(buffers=buffers, batch_size=requests)
    return passes
