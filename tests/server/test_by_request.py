"""One request never turns speculation off for its neighbours, and gets plain decoding's tokens."""

import json
import shutil

import pytest

from specdial.operating.client import RequestError, greedy
from specdial.runtime.requests.opt_out import HEADER
from support import HAS_V1, RELEASE, fields, fleet, replies, since
from support.runs import (
    ACCEPTED,
    ALWAYS,
    OPTS_OUT,
    RETRACTIONS,
    Flip,
    Request,
    control,
    prompts,
    run,
)
from support.upstream import imported

PROMPTS = prompts(8, seed=3)
MODES = (ALWAYS, 0, Flip(0.5, seed=1))
GENERATING = [path for path in fields.ROUTES if path not in fields.FROM_A_PREFILL]
STOPS_EARLY = {"ignore_eos": False, "logit_bias": {"2": 50.0}}
PENALTIES = {
    "frequency": {"frequency_penalty": 0.6},
    "presence": {"presence_penalty": 1.2},
    "repetition": {"repetition_penalty": 1.3},
    "rewards": {"frequency_penalty": -0.3, "presence_penalty": -0.5, "repetition_penalty": 0.9},
    "min_new_tokens": {"min_new_tokens": 27, **STOPS_EARLY},
}


@pytest.fixture(params=fleet.EVERY_VERIFIER)
def worker(request):
    return request.param


def accepted(result):
    return [reply["meta_info"].get(ACCEPTED, 0) for reply in result.replies]


def assert_speculates_while_all_run(result):
    assert {step["on"] for step in result.steps if step["requests"] == len(result.replies)} == {
        True
    }


def penalises_drafts(worker):
    return since("1.0.1") or not ("tree" in worker or worker == "ngram")


def assert_only_the_first_declines(plain, server, sampling, **options):
    """The neighbour outlasts it, since a plain server's seeded draw depends on the batch."""
    requests = [Request(PROMPTS[0], 20, sampling=sampling), Request(PROMPTS[1], 90)]
    expected = run(plain, requests, **options)
    results = [run(server, requests, mode, **options) for mode in MODES]
    assert [result.tokens for result in results] == [expected.tokens] * len(MODES)
    assert_speculates_while_all_run(results[0])
    own, neighbours = accepted(results[0])
    assert own == 0 < neighbours
    assert results[0].counters["accepted_tokens"] > 0
    assert results[0].counters["verified_requests"] <= len(results[0].steps)  # the neighbour's
    return expected


# "rewards" has all three penalties at once, so only one worker takes them one by one.
EXACT = [("overlap", name) for name in PENALTIES] + [
    pytest.param(worker, name, marks=pytest.mark.full)
    for worker in ("chain", "tree", *fleet.VERIFIERS)
    for name in ("rewards", "min_new_tokens")
]


@pytest.mark.parametrize(("worker", "name"), EXACT)
def test_a_penalty_is_exact_at_each_position(tiny, plain, server, worker, name):
    requests = [Request(prompt, 60, sampling=PENALTIES[name]) for prompt in PROMPTS[:3]]
    requests.insert(1, Request(PROMPTS[3], 70))
    expected = run(plain, requests).tokens
    if (name, RELEASE) != ("repetition", "0.5.9"):  # which has no such penalty
        assert expected[0] != tiny.greedy(requests)[0]
    results = [run(server, requests, mode) for mode in MODES]
    assert [result.tokens for result in results] == [expected] * len(MODES)
    assert_speculates_while_all_run(results[0])
    first, neighbour, *others = accepted(results[0])
    assert neighbour > 0
    if worker != "ngram" and name != "min_new_tokens":
        assert (first + sum(others) > 0) == penalises_drafts(worker)


@pytest.mark.parametrize("worker", [*fleet.EVERY_VERIFIER, *fleet.in_full_only("chain")])
def test_min_new_tokens_ends_inside_an_accepted_run(plain, server, worker):
    counts = range(1, 14)
    requests = [
        Request(PROMPTS[0], 20, sampling={"min_new_tokens": n, **STOPS_EARLY}) for n in counts
    ]
    result = run(server, requests, ALWAYS)
    assert result.tokens == run(plain, requests).tokens
    assert [len(tokens) for tokens in result.tokens] == [count + 1 for count in counts]
    if worker != "ngram":
        assert (result.accepted > 0) == penalises_drafts(worker)


def test_a_penalised_request_that_joins_late(plain, server):
    late = Request(PROMPTS[1], 30, at=3, sampling=PENALTIES["frequency"])
    requests = [Request(PROMPTS[0], 120), late]
    result = run(server, requests, ALWAYS)
    assert result.tokens == run(plain, requests).tokens
    assert result.modes == [True]


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_one_penalised_request_in_eight_keeps_the_accepted_tokens(server):
    requests = [Request(prompt, 100) for prompt in PROMPTS]
    before = run(server, requests, ALWAYS).accepted
    requests[0].sampling = {"frequency_penalty": 0.1}
    assert run(server, requests, ALWAYS).accepted >= 0.95 * before > 0


@pytest.mark.parametrize("worker", [*fleet.EVERY_VERIFIER, *fleet.in_full_only("draft-model")])
def test_a_request_that_opts_out(plain, server):
    assert_only_the_first_declines(plain, server, OPTS_OUT)
    alone = run(server, [Request(prompt, 9, sampling=OPTS_OUT) for prompt in PROMPTS[:2]], ALWAYS)
    assert alone.modes == [False]
    assert alone.counters["draft_forwards"] == 0
    assert server.status()["reason"] == "no request in the batch accepts drafts"
    opts_in = Request(PROMPTS[1], 70, sampling={"custom_params": {"speculate": True}})
    assert run(server, [opts_in], ALWAYS).accepted > 0


def speculates(server, path, more, headers=None):
    before = server.status()["speculative_steps"]
    status, reply = replies.fetch(server, path, fields.body_of(path, more), headers)
    assert status == 200, reply
    server.flush_cache()  # which waits for the last step
    return server.status()["speculative_steps"] > before


@pytest.mark.parametrize("worker", ["overlap"])
@pytest.mark.parametrize("path", GENERATING)
def test_opting_out_on_every_route(tiny, server, path):
    """SGLang's router drops the field from most bodies, and passes the header on."""
    control(server, ALWAYS)
    named = {"model": str(tiny.target)} if "model" in fields.ROUTES[path].body else {}
    assert speculates(server, path, named, {HEADER: "true"})
    assert not speculates(server, path, named, {HEADER: "false"})
    if path == "/vertex_generate":
        assert not speculates(
            server, path, {"parameters": {"sampling_params": greedy(8, **OPTS_OUT)}}
        )
    else:
        assert not speculates(server, path, named | OPTS_OUT)


@pytest.mark.parametrize("worker", ["overlap"])
@pytest.mark.parametrize("path", ["/generate", "/api/chat", "/api/generate"])
def test_a_header_that_is_no_boolean_is_rejected(server, path):
    status, reply = replies.fetch(server, path, fields.body_of(path, {}), {HEADER: "0"})
    assert status == 400
    assert f"{HEADER} must be true or false" in str(reply)


@pytest.mark.parametrize("worker", ["overlap"])
@pytest.mark.parametrize("value", ["false", 0])
def test_an_opt_out_that_is_no_boolean_is_rejected(server, value):
    sampling = greedy(3, custom_params={"speculate": value})
    with pytest.raises(RequestError, match="speculate must be true or false") as rejection:
        server.call("/generate", {"input_ids": PROMPTS[0], "sampling_params": sampling})
    assert rejection.value.status == 400


def test_min_p(plain, server):
    sampling = {"temperature": 1.5, "min_p": 0.999}
    if HAS_V1:
        assert_only_the_first_declines(plain, server, sampling)
    else:
        requests = [Request(PROMPTS[1], 70, sampling=sampling)]
        result = run(server, requests, ALWAYS)
        assert result.tokens == run(plain, requests).tokens
        assert result.accepted > 0


@pytest.mark.skipif(not since("1.0.1"), reason="elsewhere a plain server ignores a seed")
@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.9, "frequency_penalty": 0.2}])
def test_a_seeded_request_gets_a_plain_servers_tokens(tiny, plain, server, filters):
    sampling = {"temperature": 3.0, "sampling_seed": 3, **filters}
    expected = assert_only_the_first_declines(plain, server, sampling)
    assert expected.tokens[0] != tiny.greedy([Request(PROMPTS[0], 20)])[0]


@pytest.mark.skipif(since("1.0.1"), reason="its verify shows a processor each row's drafts")
def test_a_logit_processor_beside_a_request_without_one(plain, server):
    class EveryNinth(imported("sglang.srt.sampling.custom_logit_processor").CustomLogitProcessor):
        def __call__(self, logits, params):
            for row, each in zip(logits, params, strict=True):
                if len(each["__req__"].output_ids) % 9 == 8:
                    row[77] = 1e4
            return logits

    processors = {"custom_logit_processor": [EveryNinth.to_str(), None]}
    expected = assert_only_the_first_declines(plain, server, {"custom_params": {}}, **processors)
    assert expected.tokens[0].count(77) >= 2


@pytest.mark.full
@pytest.mark.skipif(not HAS_V1, reason="the fault that stands in for the flag is this generation's")
def test_sampled_requests_accept_no_drafts_under_deterministic_inference(tiny):
    with tiny.start("chain", condition="told_of_deterministic_inference") as server:
        sampled = Request(PROMPTS[0], 30, sampling={"temperature": 0.2})
        assert run(server, [sampled], ALWAYS).modes == [False]
        own, neighbours = accepted(run(server, [sampled, Request(PROMPTS[1], 70)], ALWAYS))
        assert own == 0 < neighbours


@pytest.mark.full
def test_a_models_own_repetition_penalty_still_speculates_on_chat(tiny, tmp_path):
    target = shutil.copytree(tiny.target, tmp_path / "target")
    (target / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.3}))
    models = fleet.Models(target, tiny.draft)
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    chat |= {"max_tokens": 60, "ignore_eos": True}
    with models.start("plain-overlap") as plain, models.start("overlap") as server:
        ours, theirs = (each.call("/v1/chat/completions", chat) for each in (server, plain))
        assert ours["choices"][0]["message"] == theirs["choices"][0]["message"]
        assert server.status()["accepted_tokens"] > 10


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("chain", "tree")])
def test_with_graphs_and_retraction(tiny, plain, worker):
    """A plain server of the older releases forgets its counts on retraction, so it gets room."""
    flags = [fleet.LARGEST_GRAPH, 4, "--context-length", 128]
    samplings = (PENALTIES["frequency"], OPTS_OUT, PENALTIES["presence"])
    requests = [Request(p, 30, sampling=s) for p, s in zip(PROMPTS, samplings, strict=False)]
    requests.append(Request(PROMPTS[3], 30))
    expected = run(plain, requests).tokens
    with tiny.start(
        worker, *flags, environment=fleet.GRAPHS, condition="frequent_retraction"
    ) as server:
        for mode in (4, 0):
            result = run(server, requests, mode)
            assert result.tokens == expected
            assert result.total(RETRACTIONS) > 0
            assert {(step["on"], step["graph"]) for step in result.steps} >= {(mode > 0, True)}
