"""A draft model does nothing while off, and catches up afterwards."""

import pytest

from support.runs import ALWAYS, THRESHOLD, Request, draft_kv_gap, prompts, run

CHUNK = 32
LONG = prompts(2, seed=7, shortest=60, longest=64)


@pytest.fixture(scope="module")
def server(tiny):
    with tiny.start("draft-model", "--chunked-prefill-size", CHUNK) as server:
        yield server


def test_it_catches_up_a_chunk_at_a_time_while_requests_decode(tiny, server):
    crowd = [Request(prompt, 50, at=3) for prompt in prompts(2)]
    requests = [*(Request(prompt, 110) for prompt in LONG), *crowd]
    switched = run(server, requests, THRESHOLD, watch_draft=True)
    assert switched.tokens == tiny.greedy(requests)
    assert switched.modes == [True, False, True]
    busy = [step for step in switched.steps if step["requests"] > THRESHOLD]
    assert len(busy) > 40
    assert {step["draft_forwards"] for step in busy} == {0}
    passes = [step for step in switched.steps if step["caught_up_tokens"]]
    assert [step["on"] for step in passes] == [False] * (len(passes) - 1) + [True]
    assert len(passes) >= 3
    assert max(step["caught_up_tokens"] for step in passes) == CHUNK
    # Only what was missed, and not the prompts again.
    assert switched.counters["caught_up_tokens"] <= 2 * (len(busy) + len(passes) + 1)
    assert draft_kv_gap(switched, run(server, requests, ALWAYS, watch_draft=True), 2) < 1e-4


def test_a_prefix_that_was_cached_while_off_is_caught_up_once(server):
    prefix = LONG[0][: CHUNK - 1]  # within a chunk, whose last row SGLang may pair wrongly
    first, second = ([Request([*prefix, 9], count)] for count in (2, 30))
    always = run(server, second, ALWAYS, watch_draft=True)
    assert run(server, first, 0, watch_draft=True).counters["draft_forwards"] == 0
    resumed = run(server, second, ALWAYS, watch_draft="kept", flush=False)
    assert resumed.total("cached_tokens") == len(prefix)
    assert resumed.counters["caught_up_tokens"] - len(prefix) in (0, 1)
    assert draft_kv_gap(resumed, always) < 1e-4
    assert run(server, second, ALWAYS, flush=False).counters["caught_up_tokens"] == 0


def test_auto_measures_what_catching_up_costs(tiny, server):
    requests = [Request(prompt, 60) for prompt in LONG]
    run(server, [Request(prompt, 1) for prompt in LONG], 0)
    assert run(server, requests, "auto", flush=False).tokens == tiny.greedy(requests)
    assert server.probe("tokens_timed_catching_up") >= CHUNK
