"""The stand-ins for FlashInfer's wrappers: right where those are, and strict where they are."""

import math

import pytest
import torch
from torch.testing import assert_close

from specdial.cpu import graphs
from specdial_dev.cpu import flashinfer, flashinfer_kernels
from support.attention_cases import (
    HEADS,
    KEYS,
    KV_HEADS,
    QUERIES,
    SCALE,
    WIDTH,
    breach,
    causal,
    expected,
    int32,
    offsets,
    scores,
    tensors,
)

pytestmark = pytest.mark.once
Q, K, V = tensors()
CAUSAL = list(map(causal, QUERIES, KEYS))
TREES = [
    mask & (torch.rand(mask.shape) < 0.6) | (torch.arange(len(mask.T)) == 0) for mask in CAUSAL
]
MASK = torch.cat([tree.flatten() for tree in TREES])
SLOTS = torch.randperm(40)[: len(K)].int()
CACHE = tuple(torch.full((40, KV_HEADS, WIDTH), torch.nan).index_put((SLOTS,), t) for t in (K, V))
WORKSPACE, ONES = torch.empty(0), int32([1, 1, 1])
SHAPE = {"num_qo_heads": HEADS, "num_kv_heads": KV_HEADS, "q_data_type": torch.float32}


def buffer(size):
    return torch.zeros(size, dtype=torch.int32)


def prefill_wrapper(graph=False, mask_bytes=32):
    buffers = [buffer(4), buffer(4), buffer(len(K)), buffer(3)] if graph else []
    if graph and mask_bytes:
        buffers += [torch.zeros(mask_bytes, dtype=torch.uint8), buffer(4)]
    return flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, "NHD", graph, *buffers)


def plan(wrapper, **changes):
    lengths = {"qo_indptr": offsets(QUERIES), "kv_indptr": offsets(KEYS), "last_page_len": ONES}
    given = {**lengths, **SHAPE, "kv_indices": SLOTS, "head_dim_qk": WIDTH, "page_size": 1}
    wrapper.begin_forward(**{**given, **changes})
    return wrapper


def attend(wrapper, q=Q, **options):
    return wrapper.forward(q, CACHE, causal=True, sm_scale=SCALE, **options)


@pytest.mark.parametrize("window", [None, 2])
def test_paged_prefill(window):
    masks = [causal(*sizes, window) for sizes in zip(QUERIES, KEYS, strict=True)]
    out = attend(plan(prefill_wrapper()), window_left=window or -1)
    assert_close(out, expected(Q, K, V, masks))


@pytest.mark.parametrize("graph", [False, True])
def test_a_tree_mask_replaces_the_causal_one(graph):
    assert_close(attend(plan(prefill_wrapper(graph), custom_mask=MASK)), expected(Q, K, V, TREES))


def test_a_graph_wrapper_keeps_its_last_mask():
    wrapper = plan(plan(prefill_wrapper(graph=True), custom_mask=MASK))
    assert_close(attend(wrapper), expected(Q, K, V, TREES))


def test_the_scales_of_a_quantised_cache():
    out = attend(plan(prefill_wrapper()), k_scale=2.0, v_scale=0.5)
    assert_close(out, expected(Q, 2 * K, V / 2, CAUSAL))


def test_ragged_halves_merge_in_base_two():
    halves = []
    for part in (slice(9), slice(9, None)):
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, "NHD")
        wrapper.begin_forward(offsets([9]), offsets([len(K[part])]), head_dim_qk=WIDTH, **SHAPE)
        halves += wrapper.forward_return_lse(Q, K[part], V[part], sm_scale=SCALE)
    whole = expected(Q, K, V, [torch.ones(len(Q), len(K), dtype=torch.bool)])
    total = scores(Q, K).logsumexp(-1).T / math.log(2)
    assert_close(flashinfer_kernels.merge_state(*halves), (whole, total))


def test_a_replay_needs_both_the_plan_and_the_buffers():
    starts, indices = buffer(4), buffer(len(K))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        WORKSPACE, "NHD", True, False, starts, indices, buffer(3)
    )
    with breach("plan first"):
        flashinfer.fast_decode_plan(wrapper, starts, indices, ONES)
    wrapper.begin_forward(offsets([1, 1, 1]), SLOTS[:3], ONES, head_dim=WIDTH, page_size=1, **SHAPE)
    graph = graphs.ImitatedGraph()
    with graphs.capture(graph):
        out = wrapper.forward(Q[:3], CACHE, sm_scale=SCALE)

    # A fast plan copies nothing, so the device's lengths are still those of the capture.
    flashinfer.fast_decode_plan(wrapper, offsets(KEYS), SLOTS, ONES)
    with breach("planned lengths"):
        graph.replay()
    starts.copy_(offsets(KEYS))
    indices.copy_(SLOTS)
    graph.replay()
    assert_close(out, expected(Q[:3], K, V, [causal(1, keys) for keys in KEYS]))

    stale = offsets([keys - 1 for keys in KEYS])
    flashinfer.fast_decode_plan(wrapper, starts, indices, ONES, global_override_indptr_cpu=stale)
    with breach("planned lengths"):
        graph.replay()


TWO_REQUESTS = {
    "qo_indptr": offsets([4, 5]),
    "kv_indptr": offsets([7, 9]),
    "last_page_len": ONES[:2],
}
# The rule, the wrapper's arguments, changes to the plan, and q.
BREACHES = [
    ("index type", {}, {"qo_indptr": offsets(QUERIES).long()}, Q),
    ("index type", {}, {"kv_indices": SLOTS.long()}, Q),
    ("batch size", {}, {"kv_indptr": offsets(KEYS[:2])}, Q),
    ("rising offsets", {}, {"kv_indptr": int32([0, 9, 7, 24])}, Q),
    ("offsets in bounds", {}, {"kv_indices": SLOTS[:-1]}, Q),
    ("pages in bounds", {}, {"kv_indices": SLOTS + 40}, Q),
    ("last page", {}, {"last_page_len": int32([1, 0, 1])}, Q),
    ("mask size", {}, {"custom_mask": MASK[:-1]}, Q),
    ("value type", {}, {}, Q.bfloat16()),
    ("planned heads", {}, {}, Q[:, :2]),
    ("planned rows", {}, {}, Q.repeat(2, 1, 1)),
    ("head stride", {}, {}, Q.repeat_interleave(2, -1)[..., ::2]),
    ("graph batch", {"graph": True}, TWO_REQUESTS, Q),
    ("graph buffer", {"graph": True}, {"kv_indices": SLOTS.repeat(2)}, Q),
    ("graph buffer", {"graph": True, "mask_bytes": 4}, {"custom_mask": MASK}, Q),
    ("mask buffer", {"graph": True, "mask_bytes": 0}, {"custom_mask": MASK}, Q),
    ("mask size", {"graph": True}, {}, Q),  # captured for a tree, and planned with no mask
]


@pytest.mark.parametrize(("rule", "kind", "changes", "q"), BREACHES, ids=[b[0] for b in BREACHES])
def test_a_breach_is_named(rule, kind, changes, q):
    with breach(rule):
        attend(plan(prefill_wrapper(**kind), **changes), q)


def test_a_wrapper_is_planned_before_it_runs():
    with breach("plan first"):
        attend(prefill_wrapper())


def test_a_graph_takes_no_more_queries_than_its_first_plan():
    wrapper = plan(prefill_wrapper(graph=True), qo_indptr=offsets([1, 1, 1]))
    with breach("graph rows"):
        plan(wrapper)


def test_an_option_that_is_not_imitated_is_refused():
    with pytest.raises(NotImplementedError, match="has no prefix_len_ptr"):
        plan(prefill_wrapper(), prefix_len_ptr=ONES)
