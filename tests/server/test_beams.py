"""With lookup alone, beam search is a plain server's, and the requests beside it speculate on."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from specdial.operating.client import greedy
from support import fleet, lookups, replies, since
from support.runs import ALWAYS, RETRACTIONS, Flip, Request, prompts, run

pytestmark = pytest.mark.skipif(not since("1.0.1"), reason="lookup needs 1.0.1")
FLAGS = ["--enable-return-hidden-states", "--chunked-prefill-size", 32]
AUDITED = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_BUSY": "1"}  # SGLang counts slots at each step.
# By name: the plain server that gets our flag, more flags, and variables.
LAUNCHES = {
    "graphs": ("plain-overlap", [fleet.LARGEST_GRAPH, 8], fleet.GRAPHS),
    "no-overlap": ("plain", [], {}),
    "two-ranks": ("plain-overlap", ["--tp-size", 2], {}),
    "off-verifies": (
        "plain-overlap",
        [fleet.LARGEST_GRAPH, 4],
        {**fleet.GRAPHS, "SPECDIAL_OFF_STEP": "verify"},
    ),
}
TEXTS = prompts(6, seed=5)
REPEATS = {"logit_bias": dict.fromkeys(["5", "17", "60"], 50)}  # so that lookup guesses right


def beams(text, tokens, width=3, **more):
    return Request(text, tokens, sampling={"beam_width": width}, **more)


@pytest.fixture(scope="module", params=["graphs", *fleet.in_full_only(*list(LAUNCHES)[1:])])
def server(tiny, request):
    plain, flags, variables = LAUNCHES[request.param]
    flags = [*FLAGS, *flags, "--speculative-disable-batch-threshold", ALWAYS]
    with tiny.start(plain, *flags, environment={**AUDITED, **variables}) as server:
        server.launch = request.param
        yield server


@pytest.fixture(scope="module")
def plain(tiny):
    """The shared one has metrics, which add times to a reply."""
    with tiny.start("plain-overlap", *FLAGS) as server:
        yield server


def assert_as_plain(server, plain, requests, threshold=ALWAYS, **options):
    ours = run(server, requests, threshold, **options)
    assert not list(replies.differences(ours.replies, run(plain, requests, **options).replies))
    assert_nothing_is_left(server)
    return ours


def assert_nothing_is_left(server):
    """A flush would free them all, so this waits for the last step's result."""
    deadline = time.monotonic() + 20
    while (held := server.probe("held_slots")) != (0, 0) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert held == (0, 0)


def together(server, *bodies):
    """Each is a call of its own, and its `rid` says when it arrives."""
    server.flush_cache()
    server.probe_all("reset")
    server.probe_all("gather", len(bodies))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda body: replies.fetch(server, "/generate", body), bodies))


@pytest.mark.parametrize(
    ("sampling", "stream", "status"),
    [
        (greedy(12, beam_width=4, n=3), False, 200),
        (greedy(12, beam_width=2, n=2), True, 200),
        (greedy(1, beam_width=2, n=2), False, 200),
        (greedy(30, beam_width=9, n=9, ignore_eos=False, stop_token_ids=[*range(40)]), False, 200),
        (greedy(5, beam_width=2, min_new_tokens=2), False, 400),
    ],
)
def test_alone(server, plain, sampling, stream, status):
    body = {"input_ids": TEXTS[0], "sampling_params": sampling, "stream": stream}
    ours, theirs = (replies.fetch(each, "/generate", body) for each in (server, plain))
    assert not list(replies.differences(ours, theirs))
    assert ours[0] == status
    assert status == 400 or len(ours[1]["meta_info"]["beam_results"]) == sampling["n"]
    assert_nothing_is_left(server)


def test_others_speculate_before_and_after_the_beams(server, plain):
    others = [Request(text, 90, sampling=REPEATS) for text in TEXTS[:2]]
    held = assert_as_plain(server, plain, [*others, beams(TEXTS[2], 8, at=4)])
    assert held.modes == [True, False, True]
    off = [step for step in held.steps if not step["on"]]
    assert [(step["requests"], step["mode"]) for step in off] == [(3, "DECODE")] * 7
    assert {step["graph"] for step in off} == {server.launch == "graphs"}
    assert held.counters["plain_steps"] == 7
    assert held.counters["plain_graph_steps"] == sum(step["graph"] for step in off)
    # Four verifies came before the beams, and each of the others' later ones is counted too.
    verifies = [reply["meta_info"]["spec_verify_ct"] for reply in held.replies[:2]]
    assert 4 < max(verifies) == held.counters["speculative_steps"]
    assert held.counters["lookup_accepted_tokens"] > 4 * 2 * 8
    assert not server.probe("call", lookups.hooked_for_beams)


def comings_and_goings():
    """Prefills with beams, without and with both, in chunks too, beside both kinds of batch."""
    kinds = [
        {"frequency_penalty": -0.5, "presence_penalty": 0.3, "repetition_penalty": 1.1},
        {"temperature": 0.9, "min_p": 0.1, "sampling_seed": 7},
        {"min_new_tokens": 25, "ignore_eos": False, "stop_token_ids": [17], **REPEATS},
        REPEATS,
    ]
    arrivals = zip(itertools.cycle(kinds), [0, 0, 0, 0, 5, 9, 14, 20, 20], prompts(9, seed=6))
    return [
        Request(TEXTS[0], 60, sampling={"regex": "(abc|abd){18}", "ignore_eos": False}),
        *(Request(text, 60, at, sampling) for sampling, at, text in arrivals),
        beams(TEXTS[0], 6, at=3),
        beams(TEXTS[1], 4, width=2, at=5),
        beams(TEXTS[2], 1, at=12),
        beams(TEXTS[3], 2, at=14),
        beams([*TEXTS[4], *TEXTS[5], *prompts(1, shortest=70, longest=70)[0]], 9, at=20),
        Request(TEXTS[5], 1, at=22),
    ]


@pytest.mark.parametrize("threshold", [ALWAYS, Flip(0.4)])
def test_beside_grammars_penalties_and_seeds(server, plain, threshold):
    held = assert_as_plain(server, plain, comings_and_goings(), threshold)
    assert held.counters["switches"] >= 6
    assert held.counters["lookup_accepted_tokens"] > 0


def test_auto_serves_beams_and_learns_nothing_from_their_steps(server, plain):
    """Their rows would make a plain step at that number of requests seem slow."""
    assert_as_plain(server, plain, [beams(TEXTS[0], 40, width=6)], "auto")
    assert server.probe("call", lookups.timed_steps) == 0
    held = assert_as_plain(server, plain, comings_and_goings(), "keep")
    assert held.counters["speculative_steps"] > 0
    assert server.probe("call", lookups.timed_steps) > 0


@pytest.mark.parametrize(
    "field", ["return_logprob", "return_hidden_states", "return_sampling_mask"]
)
def test_beside_a_request_for_more_than_tokens(server, plain, field):
    asked = {"input_ids": TEXTS[0], "sampling_params": greedy(30), "rid": "at0--", field: True}
    searched = {"input_ids": TEXTS[1], "sampling_params": greedy(6, beam_width=3), "rid": "at2--"}
    ours, theirs = (together(each, asked, searched) for each in (server, plain))
    assert not list(replies.differences(ours, theirs))
    assert [step["requests"] for step in server.probe("record")[0]].count(2) == 5


@pytest.fixture
def retracting(server):
    server.probe_all("call", lookups.retract_often, 7)
    yield server
    server.probe_all("call", lookups.retract_often, None)


def test_others_are_retracted_beside_beams(retracting, plain):
    requests = [*(Request(text, 40, sampling=REPEATS) for text in TEXTS[:2]), beams(TEXTS[2], 20)]
    held = run(retracting, requests, ALWAYS)
    assert held.tokens == run(plain, requests).tokens
    assert held.total(RETRACTIONS) > 0
    assert_nothing_is_left(retracting)


def test_beams_that_do_not_fit_end_as_on_a_plain_server(retracting):
    body = {"input_ids": TEXTS[0], "sampling_params": greedy(20, beam_width=3)}
    both = [{**body, "rid": f"at0--{name}"} for name in "ab"]
    served, ended = sorted(together(retracting, *both), key=lambda reply: reply[0])
    assert (served[0], ended[0]) == (200, 500)
    assert "Beam groups cannot be retracted" in ended[1]["message"]
    assert_nothing_is_left(retracting)


@pytest.mark.parametrize("at", [3, 4, 7])
def test_aborted_beams_leave_nothing_and_others_speculate_again(server, plain, at):
    """In the queue, just after their prefill, and as they decode. Another request ends too."""
    staying = Request(TEXTS[0], 90, sampling=REPEATS)
    leaving = [beams(TEXTS[1], 200, at=3, abort_at=at), Request(TEXTS[2], 200, abort_at=5)]
    held = run(server, [staying, *leaving], ALWAYS)
    assert held.tokens[:1] == run(plain, [staying]).tokens
    assert [each["meta_info"]["finish_reason"]["type"] for each in held.replies[1:]] == 2 * [
        "abort"
    ]
    assert held.modes == ([True] if at == 3 else [True, False, True])
    assert not server.probe("call", lookups.hooked_for_beams)
    assert_nothing_is_left(server)
