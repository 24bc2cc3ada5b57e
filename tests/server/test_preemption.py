"""An urgent request takes the place of a running one, and every answer stays whole."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from specdial.operating.client import greedy
from support import fleet, soak
from support.runs import ALWAYS, RETRACTIONS, Flip, Request, prompts, run
from support.sessions import CAN_STREAM

ROWS, SLOTS, URGENT = 4, 400, 50


@pytest.fixture(scope="module", params=["chain", *fleet.in_full_only("overlap", *fleet.OTHERS)])
def server(tiny, request):
    flags = ["--enable-priority-scheduling", "--max-running-requests", ROWS]
    flags += ["--max-total-tokens", SLOTS, *["--enable-streaming-session"] * CAN_STREAM]
    with tiny.start(request.param, *flags) as server:
        yield server


def test_preemption_on_the_step_after_another_request_has_ended(tiny, server):
    texts = prompts(6)
    requests = [
        Request(text, count, priority=0)
        for text, count in zip(texts, (2, 30, 30, 30), strict=False)
    ]
    requests += [Request(text, 20, at=1, priority=URGENT) for text in texts[4:]]
    for mode in (0, ALWAYS, Flip(1.0)):
        result = run(server, requests, mode)
        assert result.tokens == tiny.greedy(requests)
        assert result.total(RETRACTIONS) > 0
        assert (result.counters["speculative_steps"] > 0) == (mode != 0)
        soak.assert_nothing_is_held(server)


def test_a_request_preempted_for_a_prompt_that_still_does_not_fit_is_answered(tiny, server):
    requests = [Request(text, 20, priority=0) for text in prompts(ROWS, shortest=60, longest=60)]
    (long_prompt,) = prompts(1, seed=1, shortest=220, longest=220)
    requests.append(Request(long_prompt, 5, at=1, priority=URGENT))
    result = run(server, requests, ALWAYS)
    assert result.tokens == tiny.greedy(requests)
    assert result.total(RETRACTIONS) > 0
    soak.assert_nothing_is_held(server)


@pytest.mark.skipif(not CAN_STREAM, reason="this release has no streaming sessions")
def test_a_streaming_turn_is_not_preempted_for_a_row_that_its_session_keeps(tiny, server):
    text, *texts = prompts(ROWS + 1)
    requests = [Request(each, 30, priority=0) for each in texts[1:]]
    requests.append(Request(texts[0], 10, at=2, priority=URGENT))
    server.flush_cache()
    session = server.call("/open_session", {"capacity_of_str_len": 1000, "streaming": True})
    # With no priority, the turn is the first that SGLang would preempt.
    body = {"input_ids": text, "sampling_params": greedy(30), "rid": "at0--turn"}
    server.probe("gather", len(requests) + 1)
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(server.call, "/generate", {**body, "session_params": {"id": session}})
        result = run(server, requests, ALWAYS, flush=False)
    server.call("/close_session", {"session_id": session})
    assert turn.result()["output_ids"] == tiny.greedy([Request(text, 30)])[0]
    assert turn.result()["meta_info"][RETRACTIONS] == 0
    assert result.tokens == tiny.greedy(requests)
    assert result.total(RETRACTIONS) > 0
    soak.assert_nothing_is_held(server)
