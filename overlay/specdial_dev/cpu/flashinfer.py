"""Stand-ins for FlashInfer's wrappers, over the torch kernels in `flashinfer_kernels`.

SGLang's fast plans write to a wrapper's private fields, so those have FlashInfer's names. The
wrappers take float32 too, which FlashInfer does not, so that tokens can be compared exactly.
"""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from specdial.cpu import graphs
from specdial_dev.cpu import contract
from specdial_dev.cpu import flashinfer_kernels as kernels
from specdial_dev.cpu.contract import require

PLAN_BYTES = 8 << 20  # what each of FlashInfer's wrappers allocates
# These choose how work is shared out, or are given again with each run.
_NO_EFFECT = {
    *("non_blocking", "fixed_split_size", "disable_split_kv", "uniform_q_len"),
    *("causal", "window_left"),
}


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _NO_EFFECT and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"The CPU version of FlashInfer has no {name}")


def _copy_into(buffer: Tensor, values: Tensor, name: str) -> None:
    detail = f"{name} has {len(values)} entries, and its buffer {len(buffer)}"
    require(len(values) <= len(buffer), "graph buffer", detail)
    buffer[: len(values)] = values


def _write_host_plan(_: Any, workspace: Tensor, __: Any, qo_indptr: Tensor, *rest: Any) -> None:
    """The compiled planner, which SGLang's `fast_prefill_plan` calls directly."""
    kv_indptr, kv_lens = rest[:2]
    same = kv_indptr.diff().tolist() == kv_lens.tolist()
    require(same, "planned lengths", "the host's kv_indptr and kv_lens differ")
    kernels.write_plan(workspace, qo_indptr.diff(), kv_lens)


class Wrapper:
    # Whether q may have rows beyond the plan's. Later releases of FlashInfer refuse them.
    allows_spare_rows: ClassVar = False

    def __init__(self, workspace: Tensor, layout: str, use_cuda_graph: bool = False) -> None:
        if layout != "NHD":
            raise NotImplementedError(f"The CPU version of FlashInfer has no {layout} layout")
        self.device, self.is_cuda_graph_enabled = workspace.device, use_cuda_graph
        self._float_workspace_buffer, self._pin_memory_int_workspace_buffer = workspace, None
        self._int_workspace_buffer = torch.empty(PLAN_BYTES, dtype=torch.uint8)
        self._backend, self._window_left = "fa2", -1
        self._cached_module: Any = None
        self._max_total_num_rows: int | None = None
        self._qo_indptr_buf: Any = None
        self._paged_kv_indptr_buf: Any = None
        self._paged_kv_indices_buf: Any = None
        self._paged_kv_last_page_len_buf: Any = None
        self._custom_mask_buf: Any = None
        self._mask_indptr_buf: Any = None

    def _plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        heads: tuple[int, int, int],
        q_type: torch.dtype,
        kv_type: torch.dtype | None,
    ) -> None:
        self._qo_indptr_last = contract.integers("qo_indptr", qo_indptr)[-1]
        contract.integers("kv_indptr", kv_indptr, len(qo_indptr))
        kernels.write_plan(self._int_workspace_buffer, qo_indptr.diff(), kv_indptr.diff())
        self._heads, self._cached_module = heads, SimpleNamespace(plan=_write_host_plan)
        self._cached_q_data_type, self._cached_kv_data_type = q_type, kv_type or q_type

    def _check_graph(self, indices: Tensor, last_page_len: Tensor) -> None:
        batch, fixed = len(last_page_len), len(self._paged_kv_last_page_len_buf)
        require(batch == fixed, "graph batch", f"{batch} requests, in a wrapper for {fixed}")
        room = len(self._paged_kv_indices_buf)
        detail = f"kv_indices has {len(indices)} entries, and its buffer {room}"
        require(len(indices) <= room, "graph buffer", detail)

    def _set_pages(self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, size: int) -> None:
        if size != 1:
            raise NotImplementedError("The CPU version of FlashInfer has pages of one token only")
        if self.is_cuda_graph_enabled:
            self._check_graph(indices, last_page_len)
            self._paged_kv_indptr_buf.copy_(indptr)
            self._paged_kv_indices_buf[: len(indices)] = indices
            self._paged_kv_last_page_len_buf.copy_(last_page_len)
        else:
            self._paged_kv_indptr_buf, self._paged_kv_indices_buf = indptr, indices
            self._paged_kv_last_page_len_buf = last_page_len

    def _run(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        require(self._cached_module, "plan first", "the wrapper was run before it was planned")
        types = q.dtype, k.dtype, v.dtype
        planned = self._cached_q_data_type, self._cached_kv_data_type, self._cached_kv_data_type
        require(types == planned, "value type", f"q, k and v are {types}, and planned {planned}")
        heads = q.shape[1], k.shape[-2], q.shape[2]
        require(heads == self._heads, "planned heads", f"{heads}, and planned {self._heads}")
        exact = len(q) == self._qo_indptr_last or self.allows_spare_rows
        require(exact, "planned rows", f"q has {len(q)} rows, and the plan {self._qo_indptr_last}")
        pages = mask = None
        if self._paged_kv_indices_buf is not None:
            pages = self._paged_kv_indices_buf, self._paged_kv_last_page_len_buf
            k, v = (cache.squeeze(1) if cache.dim() == 4 else cache for cache in (k, v))
        if self._custom_mask_buf is not None:  # even if the last plan had no mask
            mask = self._custom_mask_buf, self._mask_indptr_buf
        lengths = self._int_workspace_buffer, self._qo_indptr_buf, self._paged_kv_indptr_buf
        fixed = kernels.Options(**options)
        return graphs.launch(kernels.attention, q, k, v, *lengths, pages, mask, fixed)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(self, workspace: Tensor, layout: str, backend: str = "auto") -> None:
        super().__init__(workspace, layout)

    def begin_forward(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        heads = num_qo_heads, num_kv_heads, head_dim_qk
        self._plan(qo_indptr, kv_indptr, heads, q_data_type, kv_data_type)
        self._qo_indptr_buf, self._paged_kv_indptr_buf = qo_indptr, kv_indptr

    def forward_return_lse(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return self._run(q, k, v, **options)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._run(q, k, v, **options)[0]


class PagedWrapper(Wrapper):
    def forward_return_lse(self, q: Tensor, cache: tuple[Tensor, Tensor], **options: Any) -> Any:
        return self._run(q, *cache, **options)

    def forward(self, q: Tensor, cache: tuple[Tensor, Tensor], **options: Any) -> Tensor:
        return self._run(q, *cache, **options)[0]


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self,
        workspace: Tensor,
        layout: str,
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(workspace, layout, use_cuda_graph)
        self._qo_indptr_buf, self._paged_kv_indptr_buf = qo_indptr_buf, paged_kv_indptr_buf
        self._paged_kv_indices_buf = paged_kv_indices_buf
        self._paged_kv_last_page_len_buf = paged_kv_last_page_len_buf
        self._custom_mask_buf, self._mask_indptr_buf = custom_mask_buf, mask_indptr_buf

    def begin_forward(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype | None = None,
        custom_mask: Tensor | None = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        heads = num_qo_heads, num_kv_heads, head_dim_qk
        self._plan(qo_indptr, kv_indptr, heads, q_data_type, kv_data_type)
        self._set_pages(kv_indptr, kv_indices, last_page_len, page_size)
        self._window_left = options.get("window_left", -1)
        mask = None
        if custom_mask is not None:
            mask = kernels.pack_mask(custom_mask, qo_indptr.diff() * kv_indptr.diff())
        if not self.is_cuda_graph_enabled:
            self._qo_indptr_buf = qo_indptr
            self._custom_mask_buf, self._mask_indptr_buf = mask or (None, None)
            return
        rows = self._qo_indptr_last
        most = self._max_total_num_rows = self._max_total_num_rows or rows
        require(rows <= most, "graph rows", f"{rows} queries, where the first plan had {most}")
        self._qo_indptr_buf.copy_(qo_indptr)
        if mask:
            buffered = self._custom_mask_buf is not None
            require(buffered, "mask buffer", "a mask, for a graph that was captured without one")
            _copy_into(self._custom_mask_buf, mask[0], "the packed mask")
            self._mask_indptr_buf.copy_(mask[1])


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self,
        workspace: Tensor,
        layout: str,
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__(workspace, layout, use_cuda_graph)
        self._paged_kv_indptr_buf = paged_kv_indptr_buffer
        self._paged_kv_indices_buf = paged_kv_indices_buffer
        self._paged_kv_last_page_len_buf = paged_kv_last_page_len_buffer

    def begin_forward(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        q_data_type: torch.dtype,
        data_type: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        _refuse(options)
        one_each = torch.arange(len(last_page_len) + 1, dtype=torch.int32)
        self._plan(one_each, indptr, (num_qo_heads, num_kv_heads, head_dim), q_data_type, data_type)
        self._set_pages(indptr, indices, last_page_len, page_size)
        self._qo_indptr_buf = one_each


def fast_decode_plan(
    wrapper: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    *_: int,
    global_override_indptr_cpu: Tensor | None = None,
    **__: Any,
) -> None:
    """Copies nothing into a graph's buffers: the caller must have written them."""
    require(wrapper._cached_module, "plan first", "a fast plan needs a full one before it")
    batch = len(last_page_len)
    if wrapper.is_cuda_graph_enabled:
        wrapper._check_graph(indices, last_page_len)
    else:
        wrapper._set_pages(indptr, indices, last_page_len, 1)
        wrapper._qo_indptr_buf = torch.arange(batch + 1, dtype=torch.int32)
        wrapper._qo_indptr_last = batch
    on_host = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu
    one_each = torch.ones(batch, dtype=torch.int32)
    kernels.write_plan(wrapper._int_workspace_buffer, one_each, on_host[: batch + 1].diff())
