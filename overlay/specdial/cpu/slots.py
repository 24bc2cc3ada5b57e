"""Torch versions of the Triton kernels that move KV slots between tables.

Arguments are in the kernels' order. Trailing block sizes mean nothing here and are ignored.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Kernel:
    """Gives a function Triton's launch syntax: `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self.function


def _cells(starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column of every cell from each row's start to its end, row by row."""
    lens = (ends - starts).long()
    rows = torch.repeat_interleave(lens)
    return rows, torch.arange(len(rows)) + (starts + lens - lens.cumsum(0))[rows]


def read_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    **_: Any,
) -> Tensor:
    rows, columns = _cells(start_offset, end_offset)
    return req_to_token[req_pool_indices[rows], columns].long()


@Kernel
def assign_req_to_token_pool(
    reqs: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, *_: int
) -> None:
    rows, columns = _cells(starts, ends)
    table[reqs[rows], columns] = slots[: len(rows)].to(table.dtype)


@Kernel
def assign_draft_cache_locs(reqs: Tensor, table: Tensor, lens: Tensor, *rest: Any) -> None:
    slots, (topk, steps, page_size) = rest[2], rest[8:11]
    if page_size > 1 and topk > 1:
        raise NotImplementedError("On a CPU, trees need --page-size 1")
    assign_req_to_token_pool.function(reqs, table, lens, lens + topk * steps, slots)


@Kernel
def assign_draft_cache_locs_page_size_1(
    reqs: Tensor, table: Tensor, lens: Tensor, out: Tensor, _width: int, topk: int, steps: int
) -> None:
    out.copy_(read_slots(reqs, table, lens, lens + topk * steps))


@Kernel
def create_extend_after_decode_spec_info(
    tokens: Tensor, lens: Tensor, accepted: Tensor, positions: Tensor, last_tokens: Tensor, *_: int
) -> None:
    positions.copy_(_cells(lens - accepted, lens)[1])
    last_tokens.copy_(tokens[accepted.cumsum(0) - 1])


@Kernel
def fill_last_accepted(tokens: Tensor, accepted: Tensor, out: Tensor, stride: int) -> None:
    out.copy_(tokens.flatten()[torch.arange(len(out)) * stride + accepted - 1])


@Kernel
def align_evict_mask_to_page_size(
    lens: Tensor, evict: Tensor, page_size: int, nodes: int, *_: int
) -> None:
    evict = evict.view(-1, nodes)
    pages = (lens[:, None] + torch.arange(nodes)) // page_size
    last_kept_page = (lens + (~evict).sum(1) - 1) // page_size
    evict &= pages != last_kept_page[:, None]


@Kernel
def split_verified_slots(
    kept: Tensor, freed: Tensor, accepted: Tensor, spare: Tensor, slots: Tensor, nodes: int, *_: int
) -> None:
    """The first slots of each row hold its accepted tokens, and the last `spare` are freed."""
    slots, order = slots.view(-1, nodes), torch.arange(nodes)
    kept.copy_(slots[order <= accepted[:, None]])
    freed.copy_(slots[order >= nodes - spare[:, None]])


@Kernel
def alloc_extend_kernel(
    starts: Tensor, ends: Tensor, last_slots: Tensor, free_pages: Tensor, out: Tensor, *sizes: int
) -> None:
    page_size = sizes[1]
    owned = -(-starts // page_size)
    needed = -(-ends // page_size) - owned
    if int(needed.sum()) > len(free_pages):
        return  # the caller notices, and reports that the pool is full
    rows, positions = _cells(starts, ends)
    out.copy_((last_slots + 1 - starts)[rows] + positions)  # right for the partly used last page
    nth = positions // page_size - owned[rows]
    fresh = nth >= 0
    pages = free_pages[((needed.cumsum(0) - needed)[rows] + nth)[fresh]]
    out[fresh] = (pages * page_size + positions[fresh] % page_size).to(out.dtype)


@Kernel
def alloc_decode_kernel(lens: Tensor, *rest: Any) -> None:
    alloc_extend_kernel.function(lens - 1, lens, *rest)


def copy_rows(
    to: Tensor, source: Tensor, _dim: int, start: Tensor, count: Tensor, in_source: bool
) -> None:
    """DP attention's copy between a rank's rows and their place among all ranks'."""
    first, rows = int(start), min(int(count), len(to), len(source))
    if in_source:
        to[:rows] = source[first : first + rows]
    else:
        to[first : first + rows] = source[:rows]
