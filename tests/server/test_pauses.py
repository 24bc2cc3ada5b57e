"""A pause that lands just after a prefill, while one of the scheduler's batches is empty."""

import pytest

from support import fleet, pausing, since, soak
from support.runs import ALWAYS, Flip, Request, prompts, run

CHUNK = 32
A, B, C = prompts(3, shortest=5, longest=10)
(LONG,) = prompts(1, shortest=CHUNK + 8, longest=CHUNK + 8)
TRAFFIC = {
    "a request ends with its prefill": [Request(A, 30), Request(B, 4), Request(C, 1, at=3)],
    "a prompt has chunks left": [Request(A, 30), Request(LONG, 10, at=3)],
    "nothing else is running": [Request(A, 4), Request(C, 10, at=10)],
}
EAGLE = fleet.in_full_only("chain", "overlap")


@pytest.fixture(scope="module", params=[*EAGLE, *fleet.in_full_only("ngram")])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(tiny, kind):
    with tiny.start(kind, "--chunked-prefill-size", CHUNK) as server:
        server.probe("call", pausing.install)
        yield server


def count_unlike_rows(first, second, request):
    """Of one request's draft KV, which must have no holes. The probe fills the cache with ones."""
    a, b = first.draft_kv[request], second.draft_kv[request]
    assert not (a == 1).all(axis=1).any(), "a row of the draft's KV was never written"
    length = min(len(a), len(b))
    return length - (abs(a[:length] - b[:length]) < 1e-4).all(axis=1).sum()


@pytest.mark.parametrize("mode", ["in_place", "retract"])
@pytest.mark.parametrize("traffic", TRAFFIC)
def test_the_answers_go_on_after_the_pause(tiny, kind, server, traffic, mode):
    requests, has_draft = TRAFFIC[traffic], kind != "ngram"
    # Before 0.5.19 the draft's row at a chunk's end holds a sampled token, not the prompt's next.
    # A retraction moves that end, so the old one and the new one differ.
    moved = mode == "retract" and requests[1].prompt == LONG and not since("0.5.19")
    chunk_ends = 2 if moved else 0
    unpaused = run(server, requests, ALWAYS, watch_draft=has_draft)
    for setting in (0, Flip(1.0)):
        server.probe("call", pausing.order, mode)
        result = run(server, requests, setting, watch_draft=has_draft)
        assert not server.probe("call", pausing.is_due), "no prefill came between decode steps"
        assert result.tokens == tiny.greedy(requests)
        assert (result.counters["switches"] > 1) == (setting != 0)
        if has_draft:
            assert count_unlike_rows(result, unpaused, 0) == 0
            assert count_unlike_rows(result, unpaused, 1) == chunk_ends
        soak.assert_nothing_is_held(server)


@pytest.mark.parametrize("worker", EAGLE)
def test_a_full_batch_that_ends_with_its_prefill_makes_room(tiny, worker):
    requests = [Request(A, 4), Request(B, 1, at=10), Request(C, 10, at=10)]
    with tiny.start(worker, "--max-running-requests", 1) as server:
        server.probe("call", pausing.install)
        server.probe("call", pausing.order, "in_place")
        result = run(server, requests, 0)
        assert result.tokens == tiny.greedy(requests)
        assert result.modes == [False]
        assert not server.probe("call", pausing.is_due)
