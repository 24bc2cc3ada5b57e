"""Lets all depths share the attention tables that are as wide as the context.

SGLang writes such a table before every replay, and only one depth runs in a step. So just before a
runner captures its graphs, its backend's tables are moved into memory that the depths share.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import (
    EAGLEDraftExtendCudaGraphRunner,
)
from torch import Tensor

from specdial.runtime.graphs import backend_memory as kinds
from specdial.runtime.graphs import footprint
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.memory import PROPOSAL, TARGET, extending, shared_tables
from specdial.runtime.upkeep.forward_fill import INNER
from specdial.wrapping import wrap

# Each with its kind. A backend that serves only prefills has none.
Tables = Iterator[tuple[str, Tensor | None]]
FLASH_ATTENTION_STEPS = (
    "decode_cuda_graph_metadata",
    "target_verify_metadata",
    "draft_extend_metadata",
    "draft_decode_metadata_topk_normal",
    "target_verify_metadata_topk_normal",
)


def _mask(backend: Any) -> Tables:
    yield kinds.MASK, getattr(backend, "cuda_graph_custom_mask", None)
    yield kinds.MASK, getattr(getattr(backend, "_verify_mask", None), "buffer", None)


def _flash_attention(backend: Any) -> Tables:
    for name in FLASH_ATTENTION_STEPS:
        buffers = getattr(backend, name, {})
        yield kinds.PAGES, buffers.get("page_table")
        yield kinds.PAGES, buffers.get("page_table_draft_decode")
        yield kinds.WINDOW_PAGES, buffers.get("swa_page_table")
    yield from _mask(backend)


def _flash_attention_steps(backend: Any) -> Tables:
    """Each step's table holds the same slots, as far as that step reads."""
    for step in backend.attn_backends:
        yield from _flash_attention(step)


def _sparse(backend: Any, step: int = 0) -> Tables:
    yield (
        f"{kinds.ROWS} {step}",
        getattr(backend, "decode_cuda_graph_metadata", {}).get("page_table"),
    )


def _sparse_steps(backend: Any) -> Tables:
    for step, each in enumerate(backend.attn_backends):
        yield from _sparse(each, step)


def _triton(backend: Any) -> Tables:
    yield kinds.LONG_INDICES, getattr(backend, "cuda_graph_kv_indices", None)
    yield from _mask(backend)


def _flashinfer(backend: Any) -> Tables:
    """It has a table for each wrapper, and sliding layers have a wrapper of their own."""
    both = kinds.INDICES, kinds.WINDOW_INDICES
    yield from zip(both, getattr(backend, "cuda_graph_kv_indices", ()), strict=False)
    yield from _mask(backend)


def _indices(backend: Any) -> Tables:
    yield kinds.INDICES, getattr(backend, "cuda_graph_kv_indices", None)


# By exact name, since a subclass may keep something in a table from one step to the next.
BACKENDS: dict[str, Callable[[Any], Tables]] = {
    "FlashAttentionBackend": _flash_attention,
    "FlashAttentionMultiStepBackend": _flash_attention_steps,
    "DeepseekSparseAttnBackend": _sparse,
    "DeepseekSparseAttnMultiStepBackend": _sparse_steps,
    "TritonAttnBackend": _triton,
    "TritonMultiStepDraftBackend": _triton,
    "FlashInferAttnBackend": _flashinfer,
    "FlashInferMultiStepDraftBackend": _indices,
    "FlashInferMLAAttnBackend": _indices,
    "FlashInferMLAMultiStepDraftBackend": _indices,
    "TRTLLMMLABackend": _indices,
    "TRTLLMMLAMultiStepDraftBackend": _indices,
    "CuteDslMLABackend": _indices,
    "CuteDslMLAMultiStepDraftBackend": _indices,
}


def _backends(backend: Any) -> Iterator[Any]:
    yield backend
    for name in INNER:
        inner = vars(backend).get(name)
        if hasattr(inner, "init_cuda_graph_state"):  # FlashInfer's has a kernel's name there
            yield from _backends(inner)


class SharedTables:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.memory: dict[tuple[str, str], Tensor] = {}
        wrap(DecodeCudaGraphRunner, "capture", self._capture)

    def _capture(self, stock: Any, runner: Any) -> None:
        owner = PROPOSAL if runner.model_runner.is_draft_worker else TARGET
        if isinstance(runner, EAGLEDraftExtendCudaGraphRunner):
            owner = extending(0)
        elif hasattr(runner, "step"):  # It has one layer of multi-layer EAGLE's draft.
            owner = extending(runner.step)
        self.share(owner, runner.attn_backend, runner.model_runner)
        stock(runner)

    def share(self, owner: str, root: Any, model_runner: Any) -> None:
        """A table that is larger than was planned keeps its own memory."""
        if not self.capture.setup.shares_tables:
            return
        context = model_runner.req_to_token_pool.req_to_token.shape[1]
        sizes = shared_tables(self.capture.plan, self.capture.setup, context)
        for backend in _backends(root):
            for kind, table in BACKENDS.get(type(backend).__name__, lambda _: iter(()))(backend):
                key = owner, kind
                if table is None or table.untyped_storage().nbytes() > sizes.get(key, 0):
                    continue
                if key not in self.memory:
                    self.memory[key] = table.new_zeros(sizes[key], dtype=torch.uint8)
                _move(table, self.memory[key], root)


def _move(table: Tensor, memory: Tensor, backend: Any) -> None:
    """With every view of it that the backend holds."""
    address = table.untyped_storage().data_ptr()
    for view in list(footprint.tensors([backend])):
        if view.untyped_storage().data_ptr() == address:
            view.set_(memory.untyped_storage(), view.storage_offset(), view.size(), view.stride())
