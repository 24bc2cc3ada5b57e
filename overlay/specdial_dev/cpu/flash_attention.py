"""Torch versions of FlashAttention 3's entry points, which check what the kernel demands.

They take float32 too, which the kernel does not, so that tokens can be compared exactly.
"""

from typing import Any

import torch
from torch import Tensor

from specdial.cpu import graphs
from specdial_dev.cpu import contract, dense
from specdial_dev.cpu.contract import length, require

# SGLang passes some arguments by position, in this order.
_KVCACHE_ARGUMENTS = (
    *("q", "k_cache", "v_cache", "k", "v", "qv", "rotary_cos", "rotary_sin", "cache_seqlens"),
    *("cache_batch_idx", "cache_leftpad", "page_table", "cu_seqlens_q", "cu_seqlens_k_new"),
    *("max_seqlen_q", "rotary_seqlens", "q_descale", "k_descale", "v_descale", "softmax_scale"),
    *("causal", "window_size", "attention_chunk", "softcap", "rotary_interleaved"),
    *("scheduler_metadata", "num_splits", "pack_gqa", "sm_margin", "return_softmax_lse", "sinks"),
)
_VARLEN_ARGUMENTS = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
# These tune the kernel, or count only together with an argument that is refused.
_NO_EFFECT = {
    "num_splits",
    "pack_gqa",
    "sm_margin",
    "rotary_interleaved",
    "cu_seqlens_k_new",
    "ver",
}


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Any:
    return graphs.launch(_paged, **_given(_KVCACHE_ARGUMENTS, args, kwargs))


def flash_attn_varlen_func(*args: Any, **kwargs: Any) -> Any:
    return graphs.launch(_ragged, **_given(_VARLEN_ARGUMENTS, args, kwargs))


def merge_state_v2(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    return graphs.launch(dense.merge, a, a_lse, b, b_lse)


def get_scheduler_metadata(*, batch_size: int, cu_seqlens_q: Tensor, **_: Any) -> Tensor:
    """The real one shares out each request's queries among the GPU's cores. This has its size."""
    return graphs.launch(_schedule, batch_size, cu_seqlens_q)


def _schedule(batch: int, cu_seqlens_q: Tensor) -> Tensor:
    contract.integers("cu_seqlens_q", cu_seqlens_q, batch + 1)
    metadata = torch.zeros(1 + 4 * (-(-batch // 4) * 4), dtype=torch.int32)
    metadata[:batch] = cu_seqlens_q.diff()
    return metadata


def _given(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    every = {**dict(zip(names[: len(args)], args, strict=True)), **kwargs}
    return {
        name: value for name, value in every.items() if value is not None and name not in _NO_EFFECT
    }


def _paged(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int | None = None,
    scheduler_metadata: Tensor | None = None,
    **options: Any,
) -> Any:
    """The caches are [page, token, head, width]."""
    queries = _requests("q", cu_seqlens_q, len(q), max_seqlen_q)
    batch, (pages, page_size) = len(queries), k_cache.shape[:2]
    key_lens = contract.integers("cache_seqlens", cache_seqlens.contiguous(), batch)
    require(page_table.dtype == torch.int32, "index type", f"page_table is {page_table.dtype}")
    rows, room = len(page_table), page_table.shape[1] * page_size
    require(rows == batch, "batch size", f"page_table has {rows} rows, not {batch}")
    fits = all(0 <= count <= room for count in key_lens)
    require(fits, "keys in the table", f"cache_seqlens is {key_lens}, but a row holds {room}")
    if scheduler_metadata is not None:
        fresh = torch.equal(scheduler_metadata, _schedule(batch, cu_seqlens_q))
        require(fresh, "planned batch", "scheduler_metadata was made for other queries")

    def keys_and_values(request: int) -> tuple[Tensor, Tensor]:
        count = key_lens[request]
        used = page_table[request, : -(-count // page_size)]
        contract.check_pages(used, pages)
        return k_cache[used].flatten(0, 1)[:count], v_cache[used].flatten(0, 1)[:count]

    _check_tensors(q, k_cache, v_cache)
    return _attend(q, queries, keys_and_values, v_cache.shape[-1], **options)


def _ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    queries = _requests("q", cu_seqlens_q, len(q), max_seqlen_q)
    keys = _requests("k", cu_seqlens_k, len(k), max_seqlen_k, len(queries))
    _check_tensors(q, k, v)
    return _attend(q, queries, lambda i: (k[keys[i]], v[keys[i]]), v.shape[-1], **options)


def _requests(
    name: str, offsets: Tensor, rows: int, most: int | None, batch: int | None = None
) -> list[slice]:
    spans = contract.spans(f"cu_seqlens_{name}", offsets, rows, batch)
    longest = max(map(length, spans), default=0)
    covered = most is not None and longest <= most
    require(covered, "longest request", f"max_seqlen_{name} is {most}, but one has {longest}")
    return spans


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    types = f"q is {q.dtype}, k {k.dtype} and v {v.dtype}"
    require(q.dtype == k.dtype == v.dtype, "value type", types)
    contract.check_heads(q, k, v)
    widths = q.shape[-1], v.shape[-1]
    aligned = widths[0] <= 256 and not any(width % 8 for width in widths)
    require(aligned, "head width", f"{widths} must be multiples of 8, and q's at most 256")


def _attend(
    q: Tensor,
    queries: list[slice],
    keys_and_values: Any,
    width: int,
    qv: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **others: Any,
) -> Any:
    for name, value in others.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"The CPU version of FlashAttention has no {name}")
    shape = (*q.shape[:2], width)
    if out is None:
        out = q.new_zeros(shape)
    fits = out.shape == shape and out.dtype == q.dtype and out.stride(-1) == 1
    require(fits, "output", f"out is {list(out.shape)} {out.dtype}, not {list(shape)} {q.dtype}")
    if qv is not None:  # MLA: a second query, which meets the values
        require(qv.shape == shape, "head shape", f"qv is {list(qv.shape)}, not {list(shape)}")
        q = torch.cat([q, qv], -1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    left, right = window_size
    lse = torch.zeros(q.shape[1], len(q))
    for request, rows in enumerate(queries):
        k, v = keys_and_values(request)
        if qv is not None:
            k = torch.cat([k, v], -1)
        sees = dense.visible(length(rows), len(k), left, 0 if causal else right)
        out[rows], lse.T[rows] = dense.attend(q[rows], k, v, sees, scale, softcap, sinks)
    return (out, lse) if return_softmax_lse else out
