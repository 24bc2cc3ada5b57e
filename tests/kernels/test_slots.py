"""Each torch kernel against SGLang's Triton kernel, run by Triton's interpreter."""

import pytest
import torch

from specdial.cpu import slots
from support import HAS_V1
from support.upstream import kernel

pytestmark = pytest.mark.slow
paged_kernels = pytest.mark.skipif(not HAS_V1, reason="this release has its own for a CPU")
BATCH, WIDTH = 4, 64


@pytest.fixture(autouse=True, params=range(4))
def seed(request):
    torch.manual_seed(request.param)


def lens(low, high):
    return torch.randint(low, high, (BATCH,))


def table():
    return torch.randperm(6)[:BATCH], torch.randperm(6 * WIDTH).view(6, WIDTH).int()


def assert_same(theirs, ours, *arguments):
    results = []
    for implementation in (theirs, ours):
        copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
        implementation[(BATCH,)](*copies)
        results.append([a.tolist() for a in copies if isinstance(a, torch.Tensor)])
    assert results[0] == results[1]
    return results[0] != [a.tolist() for a in arguments if isinstance(a, torch.Tensor)]


def test_assign_req_to_token_pool():
    starts, counts = lens(0, 20), lens(0, 40)
    new = torch.arange(int(counts.sum())) + 1000
    arguments = (*table(), starts, starts + counts, new, WIDTH, BATCH)
    assert assert_same(
        kernel("assign_req_to_token_pool"), slots.assign_req_to_token_pool, *arguments
    )


def test_read_slots():
    (reqs, pool), starts = table(), lens(0, 20)
    expected = torch.zeros(BATCH * 5, dtype=torch.int64)
    kernel("assign_extend_cache_locs")[(BATCH,)](
        reqs, pool, starts, starts + 5, expected, WIDTH, BATCH
    )
    assert slots.read_slots(reqs, pool, starts, starts + 5).tolist() == expected.tolist()


@pytest.mark.parametrize(("topk", "page"), [(4, 1), (1, 4)])
def test_assign_draft_cache_locs(topk, page):
    unused, new = torch.zeros(1), torch.arange(BATCH * topk * 3) + 1000
    arguments = (
        *table(),
        lens(1, 30),
        unused,
        unused,
        new,
        None,
        None,
        None,
        0,
        WIDTH,
        topk,
        3,
        page,
        4,
        8,
    )
    assert assert_same(kernel("assign_draft_cache_locs"), slots.assign_draft_cache_locs, *arguments)


def test_assign_draft_cache_locs_page_size_1():
    arguments = (*table(), lens(1, 30), torch.zeros(BATCH * 6, dtype=torch.int64), WIDTH, 2, 3)
    theirs = kernel("assign_draft_cache_locs_page_size_1")
    assert assert_same(theirs, slots.assign_draft_cache_locs_page_size_1, *arguments)


def test_create_extend_after_decode_spec_info():
    accepted = lens(1, 5)
    tokens = torch.randperm(int(accepted.sum()))
    arguments = (
        tokens,
        lens(5, 30),
        accepted,
        torch.zeros_like(tokens),
        torch.zeros_like(accepted),
        4,
    )
    theirs = kernel("create_extend_after_decode_spec_info")
    assert assert_same(theirs, slots.create_extend_after_decode_spec_info, *arguments)


def test_fill_last_accepted():
    arguments = (torch.randperm(BATCH * 4), lens(1, 5), torch.zeros(BATCH, dtype=torch.int64), 4)
    theirs = kernel("fill_new_verified_id", "fill_bonus_tokens")
    assert assert_same(theirs, slots.fill_last_accepted, *arguments)


def test_align_evict_mask_to_page_size():
    evict = (torch.arange(6) >= lens(1, 5)[:, None]).flatten()
    theirs = kernel("align_evict_mask_to_page_size")
    assert assert_same(theirs, slots.align_evict_mask_to_page_size, lens(1, 30), evict, 4, 6, 8)


def last_slots(owned):
    return (torch.arange(BATCH) + 100) * 4 + (owned - 1) % 4


@paged_kernels
def test_alloc_extend_kernel():
    theirs, starts, counts = kernel("alloc_extend_kernel"), lens(0, 9), lens(1, 14)
    out = torch.zeros(int(counts.sum()), dtype=torch.int64)
    sizes = (BATCH, 4, 64)[: len(theirs.arg_names) - 5]
    arguments = (starts, starts + counts, last_slots(starts), torch.randperm(40), out, *sizes)
    assert assert_same(theirs, slots.alloc_extend_kernel, *arguments)


@paged_kernels
def test_alloc_decode_kernel():
    owned, out = lens(1, 6), torch.zeros(BATCH, dtype=torch.int64)
    arguments = (owned + 1, last_slots(owned), torch.randperm(40), out, BATCH, 4)
    assert assert_same(kernel("alloc_decode_kernel"), slots.alloc_decode_kernel, *arguments)
