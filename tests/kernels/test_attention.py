"""The batched attention against SGLang's Triton attention, run by Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from specdial.cpu import attention
from support.upstream import kernel

pytestmark = pytest.mark.slow
HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 16, 0.25
REQS, PREFIX = torch.tensor([2, 0, 3]), torch.tensor([7, 1, 20])


@pytest.fixture
def table():
    torch.manual_seed(0)
    return torch.randperm(4 * 40).view(4, 40).int()


def offsets(lens):
    return F.pad(lens.cumsum(0), (1, 0)).int()


def gather(table, starts, ends):
    return torch.cat([table[req, a:b] for req, a, b in zip(REQS, starts, ends, strict=True)]).long()


def assert_matches_triton(shape, mask=None, window=None):
    table, new = shape.table, shape.query_lens
    keys, values = torch.randn(2, table.numel(), KV_HEADS, WIDTH)
    q = torch.randn(int(new.sum()), HEADS, WIDTH)
    expected, fresh = torch.empty_like(q), gather(table, PREFIX, PREFIX + new)
    forward = kernel("extend_attention_fwd")
    scales = {"k_scale": 1.0, "v_scale": 1.0} if "k_scale" in forward.__code__.co_varnames else {}
    forward(
        *(q, keys[fresh], values[fresh], expected, keys, values, offsets(new), offsets(PREFIX)),
        *(
            gather(table, [0] * 3, PREFIX),
            mask,
            True,
            offsets(new * (PREFIX + new)).long(),
            int(new.max()),
        ),
        sm_scale=SCALE,
        sliding_window_size=window or -1,
        **scales,
    )
    graph_size = (int(new.max()), table.shape[1])
    for plan in (
        attention.blocks(shape, REQS, window),
        [attention.block(shape, REQS, window, size=graph_size)],
    ):
        out = attention.attend(plan, q, keys, values, SCALE, windowed=window is not None)
        torch.testing.assert_close(out.view(q.shape), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("new", [(5, 12, 1), (1, 1, 1)], ids=["prefill", "decode"])
def test_causal(table, new, window):
    new = torch.tensor(new)
    assert_matches_triton(attention.Shape(table, new, PREFIX + new), window=window)


@pytest.mark.parametrize("limit", ["BLOCK_CELLS", "SPARE_KEYS"])
def test_a_batch_that_is_split_into_blocks(table, monkeypatch, limit):
    monkeypatch.setattr(attention, limit, 1)
    new = torch.tensor([5, 12, 1])
    shape = attention.Shape(table, new, PREFIX + new)
    assert len(attention.blocks(shape, REQS, None)) == 3
    assert_matches_triton(shape)


def test_verify_with_a_tree_mask(table):
    trees = (torch.rand(3, 6, 6) < 0.5).tril() | torch.eye(6, dtype=torch.bool)
    rows = [F.pad(tree, (int(n), 0), value=True) for tree, n in zip(trees, PREFIX, strict=True)]
    mask = torch.cat([row.flatten() for row in rows])
    assert_matches_triton(attention.verify_shape(table, PREFIX, 6, mask), mask)


@pytest.mark.parametrize("topk", [1, 4])
def test_each_draft_step_sees_the_slots_that_triton_lists(table, topk):
    steps = 3
    listed, starts = (
        torch.zeros(steps, 400, dtype=torch.int32),
        torch.zeros(steps, 13, dtype=torch.int32),
    )
    kernel("generate_draft_decode_kv_indices")[(steps, 3, topk)](
        REQS,
        table,
        PREFIX,
        listed,
        starts,
        PREFIX.repeat_interleave(topk),
        40,
        400,
        13,
        4,
        4,
        16,
        1,
    )
    for step in range(steps - 1):
        block = attention.block(attention.draft_shape(table, PREFIX, topk, steps, step), REQS, None)
        seen = block.slots.view(3, 1, -1).masked_select(block.bias[:, 0] == 0)
        assert seen.tolist() == listed[step, : starts[step, 3 * topk]].tolist()
