"""`scripts/test --smoke`: one server, under imitated graphs, through each kind of step."""

import itertools

import pytest

from support import fleet
from support.runs import (
    ACCEPTED,
    OPTS_OUT,
    Request,
    assert_switched_cleanly,
    draft_kv_gap,
    prompts,
    run,
    wave,
)

MOST = 5  # requests that can speculate
FLAGS = [fleet.LARGEST_GRAPH, MOST, "--speculative-max-batch-size", MOST, "--context-length", 128]


def start(tiny, *more, fault=None):
    return tiny.start(
        "overlap", *FLAGS, *more, threshold="auto", environment=fleet.GRAPHS, fault=fault
    )


@pytest.fixture(scope="module")
def server(tiny):
    with start(tiny) as started:
        yield started


def test_an_off_step_is_a_plain_decode(tiny, server):
    requests = [Request(prompt, 30) for prompt in prompts(4)]
    off = run(server, requests, 0, return_logprob=True)
    # The tiny model's tokens depend little on the context, but its logprobs show any slip.
    for request, reply in zip(requests, off.replies, strict=True):
        tokens = reply["output_ids"]
        logits = tiny.logits(request.prompt + tokens)[len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).amax(-1).tolist()
        found = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert found == pytest.approx(expected, abs=1e-3), "logprobs differ while off"
    assert off.tokens == tiny.greedy(requests)
    assert {(step["mode"], step["graph"]) for step in off.steps} == {("DECODE", True)}
    assert off.counters["draft_forwards"] == off.counters["speculative_steps"] == 0


def test_the_fill_keeps_the_drafts_kv_whole(tiny, server):
    requests = wave(prompts(5), long=40)
    assert_switched_cleanly(server, requests, tiny.greedy(requests), always=MOST)
    off, on = (run(server, requests[2:], each, watch_draft=True) for each in (0, MOST))
    assert draft_kv_gap(off, on) < 1e-4, "the draft's KV differs after a prefill while off"


def test_a_resume_drafts_as_if_it_had_never_stopped(tiny, server):
    texts = prompts(MOST, seed=1)
    requests = [*(Request(prompt, 14) for prompt in texts[:-1]), Request(texts[-1], 6)]
    switched = run(server, requests, MOST - 1)
    assert switched.tokens == tiny.greedy(requests)
    assert switched.modes == [False, True]
    off = switched.counters["plain_steps"]
    rest = zip(texts[:-1], switched.tokens, strict=False)
    always = run(server, [Request(prompt + out[:off], 14 - off) for prompt, out in rest], MOST)
    resumed, expected = (
        [(reply["meta_info"]["spec_verify_ct"], reply["meta_info"][ACCEPTED]) for reply in replies]
        for replies in (switched.replies[:-1], always.replies)
    )
    assert resumed == expected, "other drafts were accepted after the resume"
    assert always.accepted > 0


def test_each_depth_runs_at_its_own_batch_size(tiny, server):
    lengths = (60, 30, 12, 4)
    requests = [Request(*each) for each in zip(prompts(4), lengths, strict=True)]
    thinning = run(server, requests, "1:3,2:2,3:1")
    assert thinning.tokens == tiny.greedy(requests)
    steps = ((step["requests"], step["depth"], step["graph"]) for step in thinning.steps)
    ran = [step for step, _ in itertools.groupby(steps)]
    assert ran == [(4, 0, True), (3, 1, True), (2, 2, True), (1, 3, True)]


def test_a_request_that_opts_out_accepts_no_drafts_beside_one_that_does(tiny, server):
    first, second = prompts(2)
    requests = [Request(first, 10, sampling=OPTS_OUT), Request(second, 40)]
    mixed = run(server, requests, MOST)
    assert mixed.tokens == tiny.greedy(requests)
    assert [reply["meta_info"].get(ACCEPTED, 0) > 0 for reply in mixed.replies] == [False, True]


def test_auto_times_its_steps_and_changes_no_token(tiny, server):
    requests = wave(prompts(5))
    before = server.status()["decode_seconds"]
    assert run(server, requests, "auto").tokens == tiny.greedy(requests)
    assert server.status()["threshold"] == "auto"
    assert server.status()["decode_seconds"] > before


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "check", "message"),
    [
        ("skipped_fill", test_the_fill_keeps_the_drafts_kv_whole, "the draft's KV differs"),
        ("resume_forgotten", test_a_resume_drafts_as_if_it_had_never_stopped, "after the resume"),
        ("off_at_wrong_positions", test_an_off_step_is_a_plain_decode, "logprobs differ"),
    ],
    ids=["fill", "resume", "off step"],
)
def test_it_fails_where_a_step_is_broken(tiny, fault, check, message):
    """Without the self-check, which would find some of these first."""
    broken = start(tiny, fleet.SKIP_SELF_CHECK, fault=fault)
    with broken, pytest.raises(AssertionError, match=message):
        check(tiny, broken)
