"""Torch versions of FlashInfer's attention kernels, which check what those demand.

FlashInfer plans on the host, from the host's lengths, and writes the plan into a workspace. The
kernel then reads that plan and the device's lengths. If the two differ, it skips or repeats keys.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdial.cpu import graphs
from specdial_dev.cpu import contract, dense
from specdial_dev.cpu.contract import length, require

LOG_2 = math.log(2)  # FlashInfer's log-sum-exp is in base 2


class Options(NamedTuple):
    """What a graph keeps from its capture."""

    causal: bool = False
    sm_scale: float | None = None
    window_left: int = -1
    logits_soft_cap: float | None = None
    k_scale: float | None = None
    v_scale: float | None = None


def write_plan(workspace: Tensor, query_lens: Tensor, key_lens: Tensor) -> None:
    sizes = f"{len(query_lens)} query lengths and {len(key_lens)} key lengths"
    require(len(query_lens) == len(key_lens), "batch size", sizes)
    plan = torch.cat([torch.tensor([len(query_lens)]), query_lens, key_lens])
    workspace.view(torch.int32)[: len(plan)] = plan


def _check_plan(workspace: Tensor, queries: list[slice], keys: list[slice]) -> None:
    values = workspace.view(torch.int32)
    planned = values[1 : 1 + 2 * int(values[0])].view(2, -1).tolist()
    given = [list(map(length, queries)), list(map(length, keys))]
    # A block draft's host lengths count the block, but not in the rows that only pad a graph.
    while planned[1][-1:] == [1] and given[1][-1:] == [1 + planned[0][-1]] and planned[0][-1] > 1:
        planned, given = ([lens[:-1] for lens in each] for each in (planned, given))
    detail = f"the plan has query and key lengths {planned}, and the device {given}"
    require(planned == given, "planned lengths", detail)


def pack_mask(mask: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Eight cells to a byte, lowest bit first. Each request starts a new byte."""
    needed = int(cells.sum())
    require(mask.numel() >= needed, "mask size", f"{mask.numel()} cells, where {needed} are read")
    parts = mask.flatten()[:needed].bool().split(cells.tolist())
    packed = [torch.from_numpy(np.packbits(part.numpy(), bitorder="little")) for part in parts]
    return torch.cat(packed), torch.tensor([0, *map(len, packed)]).cumsum(0).int()


def _unpack_mask(packed: Tensor, queries: int, keys: int) -> Tensor:
    cells = queries * keys
    require(len(packed) == -(-cells // 8), "mask size", f"{len(packed)} bytes for {cells} cells")
    bits = np.unpackbits(packed.numpy(), count=cells, bitorder="little")
    return torch.from_numpy(bits).bool().view(queries, keys)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    workspace: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    pages: tuple[Tensor, Tensor] | None,
    mask: tuple[Tensor, Tensor] | None,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """`pages` is the indices and each last page's length. `mask` is packed, with its offsets."""
    contract.check_heads(q, k, v)
    queries = contract.spans("qo_indptr", qo_indptr, len(q))
    batch = len(queries)
    keys = contract.spans("kv_indptr", kv_indptr, len(pages[0] if pages else k), batch)
    _check_plan(workspace, queries, keys)
    if pages:
        contract.integers("kv_indices", pages[0][:0])
        last = contract.integers("kv_last_page_len", pages[1], batch)
        require(set(last) <= {1}, "last page", f"kv_last_page_len is {last}, in pages of one token")
        contract.check_pages(pages[0][keys[0].start : keys[-1].stop], len(k))
    masks = contract.spans("mask_indptr", mask[1], len(mask[0]), batch) if mask else []

    scale = (options.sm_scale or q.shape[-1] ** -0.5) * (options.k_scale or 1)
    right = 0 if options.causal and not mask else -1  # a custom mask replaces the causal one
    out, lse = q.new_zeros(*q.shape[:2], v.shape[-1]), torch.zeros(q.shape[:2])
    for request, (rows, span) in enumerate(zip(queries, keys, strict=True)):
        sizes = length(rows), length(span)
        sees = dense.visible(*sizes, options.window_left, right)
        if mask:
            custom = _unpack_mask(mask[0][masks[request]], *sizes)
            sees = custom if sees is None else custom & sees
        slots = pages[0][span] if pages else span
        part, total = dense.attend(
            q[rows], k[slots], v[slots], sees, scale, options.logits_soft_cap
        )
        out[rows], lse[rows] = part * (options.v_scale or 1), total / LOG_2
    return out, lse


def merge_state(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    out, total = graphs.launch(dense.merge, a, a_lse * LOG_2, b, b_lse * LOG_2)
    return out, total / LOG_2
