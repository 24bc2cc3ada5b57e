"""Lookup on real servers: beside each kind of draft, and alone."""

import pytest

from specdial.control.modes import depth_of, drafted_of
from support import fleet, since
from support.lookups import hold, verifies
from support.runs import Flip, Request, draft_kv_gap, prompts, run

pytestmark = pytest.mark.skipif(not since("1.0.1"), reason="lookup needs 1.0.1")
GRAPHS = [fleet.LARGEST_GRAPH, 2]


@pytest.fixture(scope="module")
def echoing(tiny):
    """The tiny target mostly follows the last token, so an answer to these repeats their middle."""
    texts = prompts(3, seed=3, longest=8)
    answers = tiny.greedy([Request(text, 40) for text in texts])
    return [
        Request([*text, *answer, *text], 40) for text, answer in zip(texts, answers, strict=True)
    ]


@pytest.fixture(
    scope="module",
    params=["overlap", "lookup", *fleet.in_full_only("chain", "draft-model", "dflash", "dspark")],
)
def server(tiny, request):
    with tiny.start(request.param, *GRAPHS, threshold="auto", environment=fleet.GRAPHS) as server:
        yield server


def test_every_mode_gives_plain_tokens_and_lookup_proposes_some(tiny, server, echoing):
    requests, has_draft = echoing[:2], server.status()["method"] != "LOOKUP"
    assert server.status()["lookup"]
    modes = server.probe("modes")
    assert any(not drafted_of(mode) for mode in modes[1:]) == has_draft
    # A draft model needs an off step after lookup alone, so those modes come last.
    for mode in sorted(modes[1:], key=drafted_of, reverse=True):
        server.probe("call", hold, mode)
        held = run(server, requests, "keep")
        assert held.tokens == tiny.greedy(requests)
        assert {step["mode_number"] for step in held.steps} == {mode}
        assert all(step["graph"] for step in held.steps)
        counts = held.counters
        assert 0 < counts["lookup_accepted_tokens"] <= counts["accepted_tokens"]
        if not (has_draft and drafted_of(mode)):
            assert sum(step["draft_forwards"] for step in held.steps) == 0
            assert counts["lookup_accepted_tokens"] == counts["accepted_tokens"]
            expected = map(verifies, requests, held.tokens, [depth_of(mode)] * 2)
            assert [reply["meta_info"]["spec_verify_ct"] for reply in held.replies] == list(
                expected
            )


def test_flipping_between_modes_keeps_the_tokens_and_the_draft_whole(tiny, server, echoing):
    requests = [*echoing, Request(prompts(1)[0], 30, at=5)]
    watched = server.status()["draft_upkeep"] == "fill"
    flipped = run(server, requests, Flip(0.3), watch_draft=watched)
    assert flipped.tokens == tiny.greedy(requests)
    assert len({step["mode_number"] for step in flipped.steps}) > 4
    assert flipped.counters["lookup_accepted_tokens"] > 0
    if watched:
        assert draft_kv_gap(flipped, run(server, requests, 8, watch_draft=True)) < 1e-4
    assert server.probe("held_slots") == (0, 0)


def test_auto_serves_by_itself(tiny, server, echoing):
    assert run(server, echoing, "auto").tokens == tiny.greedy(echoing)
