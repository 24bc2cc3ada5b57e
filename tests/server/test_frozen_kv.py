"""Gemma 4's assistant, which reads the target's KV cache and has none of its own."""

import itertools
import json
import shutil

import numpy as np
import pytest

from specdial.runtime.upkeep.choice import VARIABLE
from support import HAS_V1, fleet, gemma, gpu_backends, lookups, soak, trees
from support.distribution import EVERYONE, exact, fit
from support.runs import OPTS_OUT, THRESHOLD, Flip, Request, prompts, run, wave

pytestmark = pytest.mark.skipif(HAS_V1, reason="these releases refuse it")
WAVE = wave(prompts(5), long=48, short=6)
SCHEDULE = "1:3,2:2,3:1"
DEPTHS = {1: 3, 2: 2, 3: 1, 4: 0}
# Load rises one request at a time, and falls the same way.
HILL = [
    Request(prompt, tokens, at=2 * index)
    for index, (prompt, tokens) in enumerate(zip(prompts(4, seed=3), (56, 30, 13, 3), strict=True))
]
GRAPHS = ["--cuda-graph-bs-decode", 2, 3, 6, fleet.LARGEST_GRAPH, 6, "--context-length", 128]
NO_WARM_UP = "--skip-server-warmup"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return gemma.Models(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="module")
def server(models):
    """In imitated graphs. A depth has those only if the schedule names it."""
    options = {"threshold": SCHEDULE, "environment": fleet.GRAPHS}
    with models.start("overlap", NO_WARM_UP, *GRAPHS, **options) as server:
        server.probe("call", gemma.watch)
        yield server


def assert_greedy(models, requests, result):
    for request, answer in zip(requests, result.tokens, strict=True):
        assert len(answer) == request.tokens
        models.assert_greedy(request.prompt, answer)


def proposals(result, index=0):
    """Of one request, with the number of each one's step. Overlap runs one beyond the answer."""
    reply = result.replies[index]
    rid, end = reply["meta_info"]["id"], reply["meta_info"]["prompt_tokens"]
    end += len(reply["output_ids"]) - 1
    seen = [(number, step["proposals"].get(rid)) for number, step in enumerate(result.steps)]
    return [(number, each) for number, each in seen if each and each.length < end]


def assert_same_proposals(first, second):
    """The same nodes at the same places, so the same were accepted."""
    assert [(each.length, each.nodes) for _, each in first] == [
        (each.length, each.nodes) for _, each in second
    ]
    for (_, one), (_, other) in zip(first, second, strict=True):
        np.testing.assert_allclose(one.state, other.state, atol=1e-4)


def assert_resumes_as_always_on(models, server):
    """From the resume on, a request speculates as one whose prompt is its text so far."""
    switched = run(server, WAVE, THRESHOLD)
    assert_greedy(models, WAVE, switched)
    assert switched.modes == [True, False, True]
    last_off = max(number for number, step in enumerate(switched.steps) if not step["on"])
    resumed = [each for each in proposals(switched) if each[0] > last_off]
    assert len(resumed) > 3
    text, first = [*WAVE[0].prompt, *switched.tokens[0]], resumed[0][1]
    gap = np.abs(first.state - models.last_state(text[: first.length]).numpy()).max()
    assert gap < 1e-4, "the assistant resumes from another state than the target's last"
    always = run(server, [Request(text[: first.length], len(text) - first.length)], THRESHOLD)
    assert always.modes == [True]
    assert 0 < always.accepted < always.counters["draft_forwards"]  # often right, but not always
    assert_same_proposals(resumed, proposals(always))
    return switched


def assert_runs_each_depth(models, server):
    result = run(server, HILL, SCHEDULE)
    assert_greedy(models, HILL, result)
    depths = [depth for depth, _ in itertools.groupby(step["depth"] for step in result.steps)]
    assert depths == [3, 2, 1, 0, 1, 2, 3]
    for step in result.steps:
        assert step["depth"] == step["draft_forwards"] == DEPTHS[step["requests"]]
    return result


def test_doctor_refuses_an_assistant_of_another_target(models, tmp_path):
    draft = shutil.copytree(models.draft, tmp_path / "assistant")
    config = json.loads((draft / "config.json").read_text())
    (draft / "config.json").write_text(json.dumps(config | {"backbone_hidden_size": 256}))
    (refusal,) = models.doctor("overlap", "--speculative-draft-model-path", draft)["refused"]
    assert "It takes states of width 256" in refusal


def test_the_status_and_doctor_name_it(models, server):
    status, report = server.status(), models.doctor("overlap")
    for found in (status, report):
        assert found["worker"] == "FrozenKVMTPWorkerV2"
        assert (found["draft_upkeep"], found["off_step"]) == ("shared", "decode")
    assert status["self_check"] == "passed"


def test_it_switches_both_ways_and_resumes_as_if_always_on(models, server):
    switched = assert_resumes_as_always_on(models, server)
    assert len(set(np.diff(switched.tokens[0]))) > 2  # or the context would not matter
    off = [step for step in switched.steps if not step["on"]]
    assert {(step["mode"], step["draft_forwards"], step["graph"]) for step in off} == {
        ("DECODE", 0, True)
    }


def test_a_resume_from_a_stale_state_fails_the_test(models, server):
    server.probe("call", gemma.lose_states, True)
    try:
        with pytest.raises(AssertionError, match="resumes from another state"):
            assert_resumes_as_always_on(models, server)
    finally:
        server.probe("call", gemma.lose_states, False)


def test_each_depth_runs_in_its_own_graphs(models, server):
    server.probe("count_draft_heads")
    result = assert_runs_each_depth(models, server)
    assert all(step["graph"] for step in result.steps)
    assert server.probe("count_draft_heads") == 0  # a replay runs no Python of the assistant
    assert server.probe("call", gemma.graph_sizes) == {
        depth: sizes for depth, sizes in server.probe("graphs").items() if depth
    }


def test_a_lower_depth_proposes_the_start_of_the_full_chain(server):
    first = {
        depth: proposals(run(server, [Request(WAVE[0].prompt, 6)], f"1:{depth}"))[0][1].nodes
        for depth in (1, 2, 3)
    }
    assert len(first[3]) == 4
    assert (first[1], first[2]) == (first[3][:2], first[3][:3])


def test_a_prefix_that_was_cached_while_off_speculates_as_a_fresh_one(models, server):
    (prompt,) = prompts(1, shortest=30, longest=30)
    (answer,) = run(server, [Request(prompt, 20)], 0).tokens
    again = [Request([*prompt, *answer, 9], 20)]
    hit = run(server, again, THRESHOLD, flush=False)
    # The last token has no KV, and as for EAGLE the cache's keys are pairs of tokens.
    assert hit.total("cached_tokens") == len(prompt) + len(answer) - 2
    assert_greedy(models, again, hit)
    fresh = run(server, again, THRESHOLD)
    assert hit.accepted == fresh.accepted > 0
    assert_same_proposals(proposals(hit), proposals(fresh))


def test_a_request_that_opts_out_does_not_stop_its_neighbour(models, server):
    requests = [Request(WAVE[0].prompt, 12, sampling=OPTS_OUT), Request(WAVE[1].prompt, 48)]
    result = run(server, requests, THRESHOLD)
    assert_greedy(models, requests, result)
    assert result.modes == [True]
    assert sum(step["requests"] == 2 for step in result.steps) >= 11  # one token in each
    assert result.accepted > 12


def test_logprobs_and_states_are_the_targets_in_both_modes(models, server):
    """An off step with logprobs samples through SGLang's verify, and leaves its state there."""
    result = run(server, WAVE, THRESHOLD, return_logprob=True)
    assert result.modes == [True, False, True]
    assert {step["mode"] for step in result.steps if not step["on"]} == {"DECODE"}
    assert_greedy(models, WAVE, result)
    prompt, answer = WAVE[0].prompt, result.tokens[0]
    text = [*prompt, *answer]
    expected = models.logits(text)[len(prompt) - 1 : -1].log_softmax(-1)[range(len(answer)), answer]
    found = [logprob for logprob, *_ in result.replies[0]["meta_info"]["output_token_logprobs"]]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    for _, each in proposals(result):
        np.testing.assert_allclose(each.state, models.last_state(text[: each.length]), atol=1e-4)


def test_every_hook_is_listed(server):
    assert trees.unlisted(server.probe("wrapped_functions")) == set()


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (fleet.attention_dp(2), "under DP attention. Remove --attn-dp-size"),
        (["--speculative-use-rejection-sampling"], "Remove --speculative-use-rejection-sampling"),
        (["--speculative-num-steps", 5], "Pass --speculative-num-draft-tokens 6"),
    ],
    ids=["dp-attention", "rejection-sampling", "chain-length"],
)
def test_what_sglang_cannot_serve_is_refused(models, flags, fix):
    (refusal,) = models.doctor("overlap", *flags)["refused"]
    assert fix in refusal


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["NEXTN", "EAGLE", "FROZEN_KV_MTP"])
def test_without_a_shape_only_auto_starts(models, algorithm):
    flags = ["--speculative-algorithm", algorithm, "--speculative-draft-model-path", models.draft]
    flags.append("--speculative-disable-batch-threshold")
    (refusal,) = models.doctor("plain-overlap", *flags, 2)["refused"]
    assert "no default for --speculative-num-steps" in refusal
    assert models.doctor("plain-overlap", *flags, "auto")["draft_upkeep"] == "shared"


@pytest.mark.full
@pytest.mark.parametrize(
    ("worker", "flags", "variables"),
    [
        ("chain", GRAPHS, fleet.GRAPHS),
        ("overlap", ["--tp-size", 2], {}),
        ("overlap", ["--page-size", 4], {}),
        ("overlap", GRAPHS, {VARIABLE: "verify", **fleet.GRAPHS}),
    ],
    ids=["no-overlap-graphs", "two-ranks", "pages", "one-node-verify"],
)
def test_other_servers(models, worker, flags, variables):
    options = {"threshold": SCHEDULE, "environment": variables}
    with models.start(worker, NO_WARM_UP, *flags, **options) as server:
        server.probe_all("call", gemma.watch)
        assert_resumes_as_always_on(models, server)
        assert_runs_each_depth(models, server)
        server.probe("count_draft_heads")
        off = run(server, WAVE, 0)
        assert_greedy(models, WAVE, off)
        mode = "TARGET_VERIFY" if VARIABLE in variables else "DECODE"
        assert {(step["mode"], step["draft_forwards"]) for step in off.steps} == {(mode, 0)}
        assert server.probe("count_draft_heads") == 0


@pytest.mark.full
def test_a_target_with_shared_layers_and_an_assistant_with_centroids(tmp_path):
    """As E2B and E4B."""
    inputs = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 128}
    models = gemma.Models(tmp_path, centroids=True, pairs=2, num_kv_shared_layers=2, **inputs)
    with models.start("overlap", NO_WARM_UP, "--enable-return-hidden-states") as server:
        server.probe("call", gemma.watch)
        assert_resumes_as_always_on(models, server)
        request = Request(WAVE[0].prompt, 5)
        (reply,) = run(server, [request], THRESHOLD, return_hidden_states=True).replies
        expected = models.last_state([*request.prompt, *reply["output_ids"][:-1]])
        np.testing.assert_allclose(reply["meta_info"]["hidden_states"][-1], expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.once
def test_a_target_with_a_vision_tower_as_gemma_is_published(tmp_path):
    models = gemma.Models(tmp_path, vision=True)
    with models.start("overlap", NO_WARM_UP) as server:
        assert "Gemma4ForConditionalGeneration" in server.log
        server.probe("call", gemma.watch)
        assert_resumes_as_always_on(models, server)


@pytest.mark.full
def test_fp8_kv_gives_a_plain_servers_tokens(models):
    flags = [NO_WARM_UP, "--kv-cache-dtype", "fp8_e4m3"]
    with models.start("plain-overlap", *flags) as plain:
        expected = run(plain, WAVE, flush=False).tokens
    with models.start("overlap", *flags) as server:
        result = run(server, WAVE, THRESHOLD)
    assert (result.tokens, result.modes) == (expected, [True, False, True])
    assert result.accepted > 10


@pytest.mark.full
def test_a_plain_server_on_triton_decodes_with_the_whole_window(models):
    """An off step is the same decode step."""
    prompt = list(range(3, 3 + 2 * gemma.WINDOW))
    with models.start("plain-overlap", NO_WARM_UP, "--attention-backend", "triton") as server:
        (reply,) = run(server, [Request(prompt, 2)], return_logprob=True).replies
    (prefilled, first, _), (decoded, second, _) = reply["meta_info"]["output_token_logprobs"]
    right = models.logits([*prompt, first]).log_softmax(-1)
    assert prefilled == pytest.approx(float(right[-2, first]), abs=1e-4)
    assert decoded == pytest.approx(float(right[-1, second]), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    "worker, variables",
    [("overlap", {}), ("overlap-tree", {}), ("overlap", {VARIABLE: "verify"})],
    ids=["chain", "tree", "off-by-verify"],
)
def test_on_triton_which_is_sglangs_backend_for_gemma(tmp_path, worker, variables):
    models = gemma.Models(tmp_path, sliding_window=gemma.WINDOW)
    options = {"threshold": SCHEDULE, "environment": variables}
    with gpu_backends.start(models, "triton", worker, **options) as server:
        result = run(server, HILL, SCHEDULE)
        assert_greedy(models, HILL, result)
        assert {step["depth"] for step in result.steps} == set(DEPTHS.values())
        assert result.accepted > 20
        for step in result.steps:
            assert (step["backend"], step["graph"]) == ("TritonAttnBackend", True)
            assert len(step["replayed"]) == (2 if step["on"] else 1)  # the assistant's comes first
            assert (step["mode"] == "DECODE") == (not step["on"] and not variables)


@pytest.mark.full
def test_auto_times_its_steps_and_gives_the_same_tokens(models):
    requests = [Request(prompt, 200) for prompt in prompts(3)]
    with models.start("overlap", NO_WARM_UP, threshold="auto") as server:
        result = run(server, requests, "auto")
        assert server.probe("timed_depths")
        if fleet.LOOKUP:
            lookups.assert_every_mode(models, server)
    assert_greedy(models, requests, result)
    assert result.accepted > 0


@pytest.mark.full
def test_sampled_answers_follow_the_target(models):
    expected = exact(models)
    with models.start("overlap", NO_WARM_UP) as server:
        for mode in (EVERYONE, 0, "flipping"):
            p_value, accepted = fit(server, mode, expected)
            assert p_value > 0.001, mode
            assert (accepted > 50) == (mode != 0)


@pytest.mark.full
@pytest.mark.parametrize("worker", ["overlap", "chain"])
def test_soak(models, worker):
    flags = [NO_WARM_UP, *soak.TIGHT, "--swa-full-tokens-ratio", 1]
    with models.start(worker, *flags, condition="forced_retraction") as server:
        rounds = [soak.one_round(models, server, seed, flush=False) for seed in range(3)]
        assert sum(each.counters["switches"] for each in rounds) > 100
        growing = [Request(prompt, 90, at=2 * index) for index, prompt in enumerate(prompts(4))]
        assert_greedy(models, growing, run(server, growing, Flip(0.7), flush=False))
        assert "#retracted_reqs" in server.log
        soak.assert_nothing_is_held(server)
