"""`scan.splice` as two Triton kernels: one scores blocks of each text, and one takes the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdial.control.modes import LONGEST_MATCH
from specdial.runtime.lookup.scan import COPYING, DISTANCES, Query

BLOCK = 512  # tokens of one program. With one warp each, no round waits for another warp.
SCORES = 64  # that the second kernel reads at a time
LEAST_LANES = 16  # so that the usual depths share one compiled kernel


@triton.jit(do_not_specialize=["reach", "blocks"])
def _score(
    table: tl.tensor,
    bookmarks: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    roots: tl.tensor,
    scores: tl.tensor,
    columns: int,
    reach: int,
    blocks: int,
    BLOCK: tl.constexpr,
    LONGEST: tl.constexpr,
    DISTANCES: tl.constexpr,
) -> None:
    request, block = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + request).to(tl.int32)
    held = tl.minimum(length, reach)
    score = 0 * length
    if block * BLOCK < held:
        row = tl.load(rows + request).to(tl.int64)
        text = table + row * columns
        distances = 1 + block * BLOCK + tl.arange(0, BLOCK)
        wanted = tl.load(roots + request).to(tl.int32)
        alive = distances <= held
        matched = tl.zeros([BLOCK], tl.int32)
        end, back = length % columns, 0 * length
        # Few places hold the root, so most blocks are done after a few rounds.
        while back < LONGEST:
            alive = alive & (distances + back <= held)
            cells = end - distances - back
            cells = text + tl.where(cells < 0, cells + columns, cells)  # cheaper than a remainder
            alive = alive & (tl.load(cells, mask=alive, other=-1) == wanted)
            matched += alive.to(tl.int32)
            back = tl.where(tl.max(alive.to(tl.int32), 0) > 0, back + 1, LONGEST)
            cell = text + tl.maximum(length - back, 0) % columns
            wanted = tl.load(cell, mask=back <= held, other=-1)
            wanted = tl.where(wanted < 0, -2, wanted)  # A missing token matches nothing.
        beyond = (length + 1 - distances - tl.load(bookmarks + row)) & (DISTANCES - 1)
        score = tl.max(matched * DISTANCES + DISTANCES - 1 - beyond, 0)
    tl.store(scores + request * blocks + block, score)


@triton.jit(do_not_specialize=["stride", "step", "drafted", "depth", "trust", "blocks"])
def _splice(
    table: tl.tensor,
    bookmarks: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    roots: tl.tensor,
    drafts: tl.tensor,
    scores: tl.tensor,
    guesses: tl.tensor,
    notes: tl.tensor,
    columns: int,
    vocabulary: int,
    stride: int,
    step: int,
    drafted: int,
    depth: int,
    trust: int,
    blocks: int,
    SCORES: tl.constexpr,
    LANES: tl.constexpr,
    COPYING: tl.constexpr,
    DISTANCES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    length = tl.load(lengths + request).to(tl.int32)
    root = tl.load(roots + request).to(tl.int64)
    row = tl.load(rows + request).to(tl.int64)
    text = table + row * columns

    best = tl.zeros([SCORES], tl.int32)
    for start in range(0, blocks, SCORES):
        some = start + tl.arange(0, SCORES)
        best = tl.maximum(best, tl.load(scores + request * blocks + some, some < blocks, other=0))
    score = tl.max(best, 0)
    matched = score // DISTANCES
    bookmark = tl.load(bookmarks + row)
    source = (bookmark + DISTANCES - 1 - score) & (DISTANCES - 1)
    distance = tl.where(matched > 0, length + 1 - source, 1)
    tl.store(bookmarks + row, tl.where(matched >= COPYING, source, bookmark))

    lanes = tl.arange(0, LANES)
    used = lanes < depth
    back = distance - 1 - lanes % distance
    found = tl.load(text + (length - back) % columns, used & (back > 0), other=-1).to(tl.int64)
    found = tl.where((found >= 0) & (found < vocabulary), found, root)
    own = tl.load(drafts + request * stride + lanes * step, lanes < drafted, other=-1).to(tl.int64)
    chosen = tl.where((lanes < drafted) & (matched < trust), own, found)

    tl.store(guesses + request * depth + lanes, chosen, used)
    tl.store(notes + request * 3, matched.to(tl.int64))
    tl.store(notes + request * 3 + 1 + lanes, found, lanes == 0)
    tl.store(notes + request * 3 + 2 + lanes, own, lanes == 0)
    tl.store(text + length % columns, root.to(tl.int32))
    tl.store(text + (length + 1 + lanes) % columns, chosen.to(tl.int32), used)


def splice(table: Tensor, query: Query) -> tuple[Tensor, Tensor]:
    requests, drafted = query.drafts.shape
    columns, blocks = table.shape[1], triton.cdiv(query.reach, BLOCK)
    inputs = table, *query[:2], query.lengths.contiguous(), query.roots.contiguous()
    scores = table.new_empty((requests, blocks))
    guesses = table.new_empty((requests, query.depth), dtype=torch.int64)
    notes = table.new_empty((requests, 3), dtype=torch.int64)
    _score[requests, blocks](
        *inputs, scores, columns, query.reach, blocks, BLOCK, LONGEST_MATCH, DISTANCES, num_warps=1
    )
    _splice[requests,](
        *inputs,
        query.drafts if drafted else guesses,  # An empty tensor has no address.
        *(scores, guesses, notes, columns, query.vocabulary, *query.drafts.stride()),
        *(drafted, query.depth, query.trust, blocks),
        *(SCORES, max(triton.next_power_of_2(query.depth), LEAST_LANES), COPYING, DISTANCES),
        num_warps=1,  # or one warp might move the bookmark before another has read it
    )
    return guesses, notes
