"""Real tensor parallelism and DP attention, over gloo."""

import itertools
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import requests

from specdial.control.lookup_yields import Stretch
from support import RELEASE, fleet, lookups
from support.runs import (
    ALWAYS,
    OPTS_OUT,
    RETRACTIONS,
    THRESHOLD,
    Request,
    assert_switched_cleanly,
    prompts,
    run,
    wave,
)

DP = fleet.attention_dp(2)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Llama has no DP attention."""
    return fleet.tiny_models(tmp_path_factory.mktemp("qwen"), target={"model_type": "qwen3"})


def modes_by_rank(server):
    return [[step["on"] for step in steps] for steps, _ in server.probe_all("record")]


def assert_ranks_share_autos_plan(models, server, **options):
    requests = [Request(prompt, 80) for prompt in prompts(2)]
    assert run(server, requests, "auto", **options).tokens == models.greedy(requests)
    first, second = ([s["depth"] for s in steps] for steps, _ in server.probe_all("record"))
    assert first == second
    first, second = server.probe_all("plan")
    assert first == second
    assert server.probe("timed_depths")


@pytest.mark.full
@pytest.mark.skipif(not fleet.LOOKUP, reason="lookup needs 1.0.1")
def test_tensor_parallel_ranks_follow_a_request_that_copies(tiny):
    one_token = Request(prompts(1)[0], 100, sampling={"logit_bias": {"5": 50}})
    with tiny.start("overlap", "--tp-size", 2, threshold="auto") as server:
        assert run(server, [one_token], "auto").tokens == [[5] * 100]
        assert server.probe_all("call", lookups.stretch) == [Stretch.COPYING] * 2
        assert_ranks_share_autos_plan(tiny, server)


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("tree", *fleet.OTHERS)])
def test_tensor_parallel(tiny, worker):
    requests = wave(prompts(5))
    with tiny.start(worker, "--tp-size", 2, "--enable-metrics") as server:
        assert server.status()["draft_upkeep_reason"] is None
        assert_switched_cleanly(server, requests, tiny.greedy(requests))
        run(server, requests, THRESHOLD)
        first, second = modes_by_rank(server)
        server.assert_on_loopback()
        assert_ranks_share_autos_plan(tiny, server)
    assert first == second
    assert set(first) == {True, False}


def assert_an_idle_rank_follows(models, server):
    requests = [
        Request(prompt, count) for prompt, count in zip(prompts(4), (40, 40, 8, 10), strict=True)
    ]
    requests.append(Request(requests[0].prompt, 6, sampling={"frequency_penalty": 0.001}))
    requests.append(Request(requests[1].prompt, 30, sampling=OPTS_OUT))
    requests[1].tokens = 6  # so the one that opts out has one neighbour for a while
    requests[0].tokens = 130
    result = run(server, requests, THRESHOLD, **{fleet.RANK_KEY: 0})
    assert result.tokens == models.greedy(requests)
    (busy, _), (idle, _) = server.probe_all("record")
    assert {step["requests"] for step in idle} == {0}
    assert [step["on"] for step in busy] == [step["on"] for step in idle], "the ranks disagree"
    assert result.modes[-2:] == [False, True]
    assert result.accepted > 0


@pytest.mark.parametrize(
    ("worker", "condition"),
    [
        pytest.param("chain", None, marks=pytest.mark.full),
        ("overlap", None),
        pytest.param("overlap", "unlisted_draft", marks=pytest.mark.full),
    ],
    ids=["chain", "overlap", "kept-warm"],
)
def test_dp_attention(qwen, worker, condition):
    options = {"threshold": fleet.setting(wide=worker == "chain"), "condition": condition}
    with qwen.start(worker, *DP, *fleet.LOOKUP, **options) as server:
        assert_an_idle_rank_follows(qwen, server)
        # The count is the largest rank's, not the sum: two requests on each rank still speculate.
        spread = [Request(prompt, 30) for prompt in prompts(4)]
        result = run(server, spread, THRESHOLD)
        assert result.tokens == qwen.greedy(spread)
        first, second = modes_by_rank(server)
        server.assert_on_loopback()
        assert [status["dp_rank"] for status in server.statuses()] == [0, 1]
        assert_ranks_share_autos_plan(qwen, server, **{fleet.RANK_KEY: 1})
        # Each rank sees its own requests' results, so those must not choose a mode.
        assert server.probe_all("call", lookups.stretch) == [None, None]
        if fleet.LOOKUP:
            lookups.assert_every_mode(qwen, server, **{fleet.RANK_KEY: 1})
    assert first == second == [True] * len(first)


@pytest.mark.full
@pytest.mark.skipif(not fleet.LOOKUP, reason="lookup needs 1.0.1")
def test_dp_attention_with_no_draft(qwen):
    with qwen.start("lookup", *DP, threshold="2:3") as server:
        server.timeout = 30
        assert_an_idle_rank_follows(qwen, server)
        lookups.assert_every_mode(qwen, server, **{fleet.RANK_KEY: 1})
        spread = [Request(prompt, 30) for prompt in prompts(4)]
        assert run(server, spread, THRESHOLD).tokens == qwen.greedy(spread)


@pytest.mark.full
@pytest.mark.skipif(RELEASE == "0.5.9", reason="it has no such flag")
def test_ranks_that_hear_alone_change_on_the_same_step(qwen):
    requests = [Request(prompt, 150) for prompt in prompts(2)]
    flag = "--enable-dp-attention-local-control-broadcast"
    with qwen.start("overlap", *DP, flag) as server, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, server, requests, THRESHOLD)
        for threshold in itertools.cycle([0, THRESHOLD]):
            if wait([running], timeout=0.3).done:
                break
            server.set(speculative_disable_batch_threshold=threshold)
        assert running.result().tokens == qwen.greedy(requests)
        first, second = modes_by_rank(server)
    assert first == second
    assert set(first) == {True, False}


@pytest.mark.parametrize("worker", fleet.in_full_only("overlap", *["chain"] * fleet.HAS_V1))
def test_retraction_under_dp_attention(qwen, worker):
    requests = [Request(prompt, 20) for prompt in prompts(6)]
    with qwen.start(worker, *DP, condition="frequent_retraction") as server:
        for mode in (ALWAYS, THRESHOLD):
            result = run(server, requests, mode)
            assert result.tokens == qwen.greedy(requests)
            assert result.total(RETRACTIONS) > 0
            assert result.accepted > 0
        assert False in result.modes


@pytest.mark.full
def test_the_ranks_disagree_when_each_decides_alone(qwen):
    with qwen.start("chain", *DP, fleet.SKIP_SELF_CHECK, fault="rank_decides_alone") as server:
        with pytest.raises(requests.ConnectionError):
            assert_an_idle_rank_follows(qwen, server)
        assert "AssertionError: the ranks chose depths [0, 3]" in server.log
