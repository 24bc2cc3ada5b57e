"""Lookup on real servers: beside each kind of draft, and alone."""

from dataclasses import replace

import pytest

from specdial.catalog import methods
from specdial.control.lookup_yields import Stretch
from specdial.control.modes import depth_of, drafted_of, mode_of
from specdial.operating.client import greedy
from support import families, fleet, gpu_backends, lookups, since, splices
from support.lookups import hold, verifies
from support.runs import RETRACTIONS, Flip, Request, draft_kv_gap, prompts, run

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


def test_auto_sees_that_a_request_copies_unless_a_draft_model_would_have_to_catch_up(server):
    one_token = Request(prompts(1)[0], 100, sampling={"logit_bias": {"5": 50}})
    assert run(server, [one_token], "auto").counters["lookup_accepted_tokens"] > 50
    catches_up = server.status()["draft_upkeep"] == methods.CATCH_UP
    assert server.probe("call", lookups.stretch) == (None if catches_up else Stretch.COPYING)


def test_grammars_and_penalties_give_plain_answers_under_retraction(tiny, server, echoing):
    kinds = [
        {"regex": "(abc|abd){12}", "ignore_eos": False},
        {"frequency_penalty": -0.5, "presence_penalty": 0.3, "repetition_penalty": 1.1},
        {"temperature": 0.9, "min_p": 0.1, "sampling_seed": 7},
        {},
    ]
    requests = [Request(echoing[0].prompt, 30, sampling=sampling) for sampling in kinds]
    expected = run(tiny.shared("plain-overlap"), requests).tokens
    server.probe("call", lookups.retract_often, 7)
    try:
        flipped = run(server, requests, Flip(0.3))
    finally:
        server.probe("call", lookups.retract_often, None)
    assert flipped.tokens == expected
    assert flipped.total(RETRACTIONS) > 0
    assert flipped.counters["lookup_accepted_tokens"] > 0


@pytest.mark.full
def test_sampled_answers_follow_the_target_and_a_wrong_splice_is_caught(tiny, server, request):
    """DSpark reads its draft's chances by default. The others then need none."""
    late, stale = splices.spliced_too_late, splices.stale_chances
    faults = {
        "overlap": dict.fromkeys((3, mode_of(3, 0), mode_of(7, 3)), late),
        "lookup": {3: late},
        "dflash": {4: late},
        "dspark": {4: stale, 2: stale, mode_of(3, 0): late},
    }.get(request.node.callspec.params["server"], {mode_of(3, 1): late})
    splices.assert_exact(tiny, server, faults)


@pytest.mark.full
def test_suffix_serves_embeddings_and_compiles_no_trie(tiny, echoing):
    flags = ["--speculative-config", '{"method": "suffix"}', "--disable-radix-cache"]
    with tiny.start("plain-overlap", *flags) as server:
        assert (server.status()["method"], server.status()["threshold"]) == ("LOOKUP", "auto")
        assert not [path for path in server.probe("call", lookups.mapped_files) if "ngram" in path]
        server.probe("call", hold, 8)
        embeddings = tiny.model.get_input_embeddings().weight[echoing[0].prompt].tolist()
        reply = server.call(
            "/generate", {"input_embeds": embeddings, "sampling_params": greedy(40)}
        )
        assert [reply["output_ids"]] == tiny.greedy(echoing[:1])
        assert reply["meta_info"]["spec_verify_ct"] > 0


@pytest.mark.full
def test_a_hybrid_with_no_draft(tmp_path):
    target, draft, _ = families.qwen3_5(tmp_path)
    models = fleet.Models(target, draft, "--skip-server-warmup", "--max-mamba-cache-size", 64)
    variables = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
    with models.start("lookup", threshold="auto", environment=variables) as server:
        assert server.probe("scratch_rows") == 4 + 1
        server.generate([[5, 6]], greedy(2))
        lookups.assert_every_mode(models, server)
        crowd = [Request(prompt, 6 + 4 * index) for index, prompt in enumerate(prompts(7))]
        result = run(server, crowd, 4)
        assert result.modes == [False, True]
        for request, answer in zip(crowd, result.tokens, strict=True):
            models.assert_greedy(request.prompt, answer)


@pytest.mark.full
@pytest.mark.parametrize(
    ("worker", "backend"),
    [("lookup", "fa3"), ("lookup", "triton"), ("lookup", "flashinfer"), ("overlap", "flashinfer")],
)
def test_on_sglangs_gpu_backends(tmp_path, worker, backend):
    """Only FlashInfer plans on the host, so only there does the host wait for a verify to end."""
    models = gpu_backends.shallow_models(tmp_path)
    setting = "2:7" if worker == "lookup" else "auto"
    options = {"threshold": setting, "sizes": (2,), "context": 128}
    with gpu_backends.start(models, backend, worker, fleet.SKIP_SELF_CHECK, **options) as server:
        lookups.assert_every_mode(models, server)
        steps = server.probe("record")[0]
        taken = {(step["backend"], step["graph"], step["host_lengths"]) for step in steps}
        assert taken == {(gpu_backends.BACKENDS[backend], True, backend == "flashinfer")}
        three = [Request(prompt, 8) for prompt in prompts(3)]  # They have no graph.
        for mode in (0, server.probe("modes")[-1]):
            server.probe("call", hold, mode)
            assert run(server, three, "keep").tokens == models.greedy(three)
        if worker == "lookup":  # The beams' rows replay a graph alone, and have none beside others.
            beams = Request(three[0].prompt, 6, sampling={"beam_width": 2})
            with models.start("plain-overlap") as plain:
                for requests in ([beams], [replace(three[1], tokens=30), replace(beams, at=1)]):
                    assert run(server, requests, "keep").tokens == run(plain, requests).tokens
