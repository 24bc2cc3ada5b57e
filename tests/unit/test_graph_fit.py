"""How the cap on requests and the graphs are fitted into a share of the KV cache."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specdial.control.settings import Settings
from specdial.runtime.graphs import fit
from specdial.runtime.graphs.memory import Lora, Setup, estimate
from specdial.runtime.graphs.plan import GraphPlan, Stock
from specdial.runtime.graphs.thinning import thinned
from specdial.tools.simulation.server import GRAPH_SIZES, TARGET

WIDTHS = {depth: depth + 1 for depth in (0, 1, 2, 3, 5, 7)}
GIB = 1 << 30
STOCK_SIZES = [size for size in GRAPH_SIZES if size <= 48]


def sizes_of(backend="fa3", context=131072, **more):
    model = replace(TARGET, context=context, decode_backend=backend, verify_backend=backend)
    return Setup(model, replace(model, layers=1), **more)


def auto(alignment=1, ranks=1):
    plan = GraphPlan(GRAPH_SIZES, WIDTHS, {}, 512, Stock(3, 48 // ranks), alignment)
    return fit.limited(plan, ranks)


def threshold(requests):
    return GraphPlan(GRAPH_SIZES, {0: 1, 3: 4}, Settings(requests).graph_ceilings(3), 512, Stock(3))


def pool(gib, request_bytes=0):
    """A token is a byte here."""

    def tokens(taken, cap):
        return gib * GIB - taken - cap * request_bytes

    return fit.Pool(tokens, tokens(0, 48), math.inf)


def count(plan):
    return sum(map(len, plan.of_target.values()))


@settings(max_examples=20, deadline=None)
@given(st.floats(1, 120), st.sampled_from(["fa3", "flashinfer", "triton"]), st.sampled_from([1, 4]))
def test_a_plan_fits_or_is_the_smallest(gib, backend, alignment):
    setup = sizes_of(backend)
    plan = fit.fitted(auto(alignment), setup, pool(gib))
    smallest = fit.fitted(auto(alignment), setup, pool(0))
    assert estimate(plan, setup).total <= 0.03 * gib * GIB or plan == smallest
    assert count(plan) <= 130
    reaches = [plan.reach(depth) for depth in plan.widths]
    assert all(a >= b for a, b in itertools.pairwise(reaches))
    assert plan.cap >= 48 and plan.reach(3) >= 48  # as stock speculation
    assert all(reach % alignment == 0 for reach in reaches)
    assert all(plan.reach(depth) <= limit for depth, limit in plan.limits.items())
    assert max(plan.resume_sizes) == reaches[1]


def test_with_room_the_cap_and_every_depth_stay():
    plan = fit.fitted(auto(), sizes_of(context=8192), pool(100))
    assert (plan.cap, plan.widths, count(plan)) == (512, WIDTHS, 130)
    assert plan.reach(0) == 512 and plan.reach(1) > plan.reach(3) > 48


def test_no_batch_is_padded_to_twice_its_size():
    plan = fit.fitted(auto(), sizes_of(context=8192), pool(100))
    for sizes in thinned(plan, 0, False).of_target.values():
        assert sizes[0] == 1 and all(b <= 2 * a for a, b in itertools.pairwise(sizes))


def test_a_threshold_keeps_stocks_graphs_while_anything_else_can_go():
    ample, short, tiny = (
        fit.fitted(threshold(8), sizes_of("flashinfer"), pool(gib)) for gib in (100, 12, 1)
    )
    assert ample.at(3) == short.at(3) == STOCK_SIZES
    assert ample.at(0) == GRAPH_SIZES and len(short.at(0)) < len(GRAPH_SIZES) / 2
    assert tiny.at(3) == [1, 2, 4, 8, 16, 32, 48]


def test_under_dp_attention_a_threshold_may_keep_only_what_it_needs():
    plan = replace(threshold(4), stock=Stock(3, 6), asked={3: 4})
    assert fit.fitted(plan, sizes_of(), pool(100)).reach(3) == 48
    assert fit.fitted(plan, sizes_of(), pool(0)).reach(3) == 6


def test_the_cap_falls_where_each_request_takes_kv_cache():
    setup, ring = sizes_of(context=8192), pool(50, request_bytes=40 << 20)
    plan = fit.fitted(threshold(8), setup, ring)
    assert 48 < plan.cap < 96
    assert ring.tokens(estimate(plan, setup).total, plan.cap) >= 0.97 * ring.stock_tokens
    assert fit.fitted(threshold(64), setup, ring, least_cap=128).cap == 128


def test_the_cap_is_the_one_under_which_most_requests_run():
    """A hybrid's rings follow the cap, and take their memory from its states."""
    hybrid = pool(100)._replace(requests=lambda cap: min(cap, 80 - cap // 8))
    assert fit.fitted(threshold(8), sizes_of(), hybrid).cap == 68


def test_shared_tables_take_less_than_a_table_for_each_depth():
    plan = fit.fitted(auto(), sizes_of(), pool(100))
    shared, apart = (estimate(plan, sizes_of(shares_tables=each)).tensors for each in (True, False))
    assert shared < apart / 4


@pytest.mark.parametrize("backend", ["trtllm_mla", "cutedsl_mla"])
def test_a_backend_over_flashinfers_has_a_cell_for_each_token(backend):
    model = replace(
        TARGET, latent=True, page_size=64, decode_backend=backend, verify_backend=backend
    )
    memory = estimate(threshold(8), Setup(model, None, shares_tables=False))
    assert memory.buffers >= 512 * model.context * 4


def test_a_block_drafts_logits_are_reserved():
    plan = fit.fitted(auto(), sizes_of(drafts_a_block=True), pool(100))
    with_them, without = (
        estimate(plan, sizes_of(drafts_a_block=True, draft_logit_bytes=each)).total
        for each in (1000, 0)
    )
    assert with_them - without == (plan.reach(1) * 7 - 48 * 3) * 1000


def test_dp_ranks_share_a_steps_tokens():
    assert auto(ranks=8).limits == {1: 512, 2: 85, 3: 64, 5: 48, 7: 48}


def test_lora_reserves_each_depths_segments_and_the_growth_of_one_slab():
    plan, setup = threshold(8), sizes_of()
    tokens = {depth: sizes[-1] * plan.widths[depth] for depth, sizes in plan.of_target.items()}
    stock = 48 * 4
    plain, adapted = (estimate(plan, each) for each in (setup, replace(setup, lora=Lora(7, 3, 5))))
    segments, slab = 7 + 3 * (sum(tokens.values()) - stock), 5 * (tokens[0] - stock)
    assert adapted.tensors - plain.tensors == segments + slab
    assert adapted.in_graphs > plain.in_graphs
