"""DFlash and DSpark, in SGLang's own workers. With --full the general tests take them too."""

import functools
import itertools
import json

import pytest

from specdial.control.modes import mode_of
from specdial.tools.gpucheck import tiny_block
from support import distribution, families, fleet, gpu_backends, lookups, since, splices, trees
from support.runs import (
    ACCEPTED,
    ALWAYS,
    OPTS_OUT,
    THRESHOLD,
    Flip,
    Request,
    assert_switched_cleanly,
    draft_kv_gap,
    prompts,
    relative_gap,
    run,
    wave,
)
from support.updates import recapture

pytestmark = pytest.mark.skipif(not since("1.0.1"), reason="other releases refuse them")
WAVE = wave(prompts(5), long=48, short=6)
FULL = tiny_block.DEPTH
SCHEDULE = "1:4,2:2,5:1"  # a depth has graphs only if it is named
UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}  # the selector would need a C++ compiler
GRAPHS = [fleet.LARGEST_GRAPH, 4, "--context-length", 256]


@pytest.fixture(params=fleet.BLOCKS)
def worker(request):
    return request.param


def test_it_switches_both_ways_and_no_draft_runs_while_off(tiny, server):
    switched = assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
    steps = {(step["on"], step["mode"], step["draft_forwards"]) for step in switched.steps}
    assert steps == {(False, "DECODE", 0), (True, "TARGET_VERIFY", 1)}
    server.probe("count_draft_heads")
    off = run(server, WAVE, 0)
    assert server.probe("count_draft_heads") == 0
    assert off.counters["filled_tokens"] >= sum(len(r.prompt) + r.tokens - 1 for r in WAVE)


def assert_resumes_as_always_on(models, server, **options):
    """At each length where both drafted, the draft's pass gives what it gave always-on."""
    server.probe("watch_block_draft")
    states = []
    for threshold in ("5:1", *(Flip(0.3, seed) for seed in range(2))):
        result = run(server, WAVE[:1], threshold, **options)
        assert result.tokens == models.greedy(WAVE[:1])
        states.append(server.probe("block_draft_states"))
    always, *switched = states
    for each in switched:
        lengths = always.keys() & each.keys()
        assert len(lengths) > 3
        for length in lengths:
            assert each[length] == pytest.approx(always[length], abs=1e-4), "the proposal differs"


def test_after_a_resume_the_draft_proposes_what_always_on_would(tiny, server):
    assert_resumes_as_always_on(tiny, server, watch_draft=True)


def test_each_depth_verifies_a_prefix_of_the_block(tiny, server):
    rates = []
    for depth in range(1, FULL + 1):
        result = run(server, WAVE, f"5:{depth}")
        assert result.tokens == tiny.greedy(WAVE)
        assert {(step["depth"], step["draft_forwards"]) for step in result.steps} == {(depth, 1)}
        rates.append(result.accepted / result.total("spec_verify_ct"))
        assert 0.2 < rates[-1] < 0.95 * depth
    assert rates[0] < rates[1] < rates[-1]


def test_text_that_was_cached_while_off_is_guessed_as_well(tiny, server):
    (prompt,) = prompts(1, shortest=20, longest=20)
    (answer,) = run(server, [Request(prompt, 30)], 0, watch_draft=True).tokens
    again = [Request([*prompt, *answer], 30)]
    hit = run(server, again, ALWAYS, watch_draft="as it is", flush=False)
    fresh = run(server, again, ALWAYS, watch_draft=True)
    assert (hit.total("cached_tokens"), fresh.total("cached_tokens")) == (49, 0)
    assert hit.tokens == tiny.greedy(again)
    assert hit.accepted == fresh.accepted > 0
    assert draft_kv_gap(hit, fresh) < 1e-4


def test_a_request_that_opts_out_and_one_that_needs_a_verifys_result(tiny, server):
    requests = [Request(WAVE[0].prompt, 20), Request(WAVE[1].prompt, 20, sampling=OPTS_OUT)]
    result = run(server, requests, Flip(0.4), return_logprob=True)
    assert result.tokens == tiny.greedy(requests)
    assert {step["depth"] for step in result.steps} > {0, FULL}
    assert [reply["meta_info"].get(ACCEPTED, 0) > 0 for reply in result.replies] == [True, False]
    for request, reply in zip(requests, result.replies, strict=True):
        found, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        rows = tiny.logits([*request.prompt, *tokens])[len(request.prompt) - 1 :].log_softmax(-1)
        assert list(found) == pytest.approx(rows[range(20), tokens].tolist(), abs=1e-3)


def test_every_hook_is_listed(server):
    assert trees.unlisted(server.probe("wrapped_functions")) == set()


def assert_serves_well(models, server, expected=None, rounding=1e-4, graphs=False, **options):
    expected = expected or models.greedy(WAVE)
    server.generate([WAVE[0].prompt], {"max_new_tokens": 2}, **options)
    switched = run(server, WAVE, THRESHOLD, watch_draft=True, **options)
    always = run(server, WAVE, ALWAYS, watch_draft=True, **options)
    lower = [run(server, WAVE, f"5:{depth}", **options) for depth in (1, 2)]
    assert (switched.modes, always.modes) == ([True, False, True], [True])
    assert [{step["depth"] for step in each.steps} for each in lower] == [{1}, {2}]
    for result in (switched, always, *lower):
        assert result.tokens == expected
        assert result.accepted > 0
        for step in result.steps:
            assert step["graph"] == (
                graphs and step["requests"] <= (2 if step["depth"] == 2 else 4)
            )
    off = {(step["mode"], step["draft_forwards"]) for step in switched.steps if not step["on"]}
    decodes = server.probe("status")["off_step"] == "decode"
    assert off == {("DECODE" if decodes else "TARGET_VERIFY", 0)}
    assert relative_gap(switched, always) < rounding
    biased = [Request(WAVE[0].prompt, 8, sampling={"logit_bias": {"0": -1e-6}})]
    assert run(server, biased, 0, **options).tokens == [expected[0][:8]]


@pytest.mark.full
def test_a_skipped_fill_fails_the_test(tiny, worker):
    with tiny.start(worker, fleet.SKIP_SELF_CHECK, fault="skipped_context") as server:
        with pytest.raises(AssertionError, match="the proposal differs"):
            assert_resumes_as_always_on(tiny, server, watch_draft=True)
        with pytest.raises(AssertionError, match="the draft's KV differs"):
            assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))


@pytest.mark.full
def test_the_self_check_replaces_a_skipped_fill(tiny, worker):
    with tiny.start(worker, fault="skipped_context", sound=False) as server:
        status = server.status()
        assert status["self_check"].startswith("dropped the direct fill for the worker's own: ")
        assert "since the draft's pass after it differs" in status["self_check"]
        assert status["off_step"] == "decode"
        assert_resumes_as_always_on(tiny, server, watch_draft=True)


@pytest.mark.full
def test_each_depth_has_graphs_which_can_be_captured_again(tiny, worker):
    with tiny.start(worker, *GRAPHS, environment=fleet.GRAPHS, threshold=SCHEDULE) as server:
        assert_serves_well(tiny, server, graphs=True)
        assert server.probe("call", recapture)
        assert_serves_well(tiny, server, graphs=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        pytest.param(["--disable-overlap-schedule", "--page-size", 4], {}, id="no-overlap"),
        pytest.param(["--tp-size", 2], {}, id="tp"),
        pytest.param([], {"SPECDIAL_OFF_STEP": "verify"}, id="one-node-verify"),
    ],
)
def test_a_launch(tiny, worker, flags, variables):
    with tiny.start(worker, *flags, environment=variables, threshold=SCHEDULE) as server:
        assert server.status()["off_step"] == variables.get("SPECDIAL_OFF_STEP", "decode")
        assert_serves_well(tiny, server)


@pytest.mark.full
def test_dp_attention_with_an_idle_rank(tmp_path, worker):
    qwen = fleet.tiny_models(tmp_path, target={"model_type": "qwen3"})  # Llama has no DP attention
    with qwen.start(worker, *fleet.attention_dp(2), "--enable-dp-lm-head", *fleet.LOOKUP) as server:
        server.timeout = 60
        lookups.assert_every_mode(qwen, server, **{fleet.RANK_KEY: 0})
        assert_serves_well(qwen, server, **{fleet.RANK_KEY: 0})
        (busy, _), (idle, _) = server.probe_all("record")
        assert [step["requests"] for step in idle] == [0] * len(busy)


@pytest.mark.full
def test_fp8_kv(tiny, worker):
    models = fleet.Models(tiny.target, tiny.draft, "--kv-cache-dtype", "fp8_e4m3")
    with models.start("plain-overlap") as plain:
        expected = run(plain, WAVE).tokens
    with models.start(worker) as server:
        assert_serves_well(models, server, expected, rounding=0.05)


@pytest.mark.full
@pytest.mark.parametrize(
    ("worker", "launch"),
    [
        # Each worker keeps a hybrid's state in its own way. The rest is the target's affair.
        *itertools.product(fleet.BLOCKS, ["qwen3_5", "qwen3_5 --enable-linear-replayssm-spec"]),
        ("dflash", "nemotron_h"),
        ("dflash", "gpt_oss"),
        ("dspark", "glm_5"),
    ],
)
def test_a_family(tmp_path, worker, launch):
    name, *flags = launch.split()
    target, draft, _ = getattr(families, name)(tmp_path)
    models = fleet.Models(target, draft, "--skip-server-warmup", "--max-mamba-cache-size", 64)
    with models.start(worker, *flags, environment={"SGLANG_MAMBA_CONV_DTYPE": "float32"}) as server:
        assert server.probe("status")["off_step"] == "decode"
        assert_serves_well(models, server)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fa3", "flashinfer", "triton"])
def test_sglangs_gpu_backends(tmp_path, worker, backend):
    models = gpu_backends.shallow_models(tmp_path)
    hill = [Request(prompt, 20 - 5 * at, at) for at, prompt in enumerate(prompts(4, seed=3))]
    flags = [fleet.SKIP_SELF_CHECK] * (backend == "triton")
    with gpu_backends.start(models, backend, worker, *flags, threshold="1:4,2:2,3:1") as server:
        result = run(server, hill, "1:4,2:2,3:1")
    assert result.tokens == models.greedy(hill)
    assert result.accepted > 0
    assert {step["depth"] for step in result.steps} == {0, 1, 2, 4}
    taken = {(step["backend"], step["graph"]) for step in result.steps}
    assert taken == {(gpu_backends.BACKENDS[backend], True)}


def with_draft(folder):
    return "--speculative-draft-model-path", folder


@pytest.mark.full
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_a_draft_without_biases_is_filled_for_all_layers_at_once(tiny, tmp_path, graphs):
    flags = [*with_draft(tiny_block.write_dflash(tmp_path, tiny.target, attention_bias=False))]
    flags += GRAPHS * graphs
    with tiny.start("dflash", *flags, environment=fleet.GRAPHS if graphs else {}) as server:
        off, on = (run(server, WAVE, mode, watch_draft=True) for mode in (0, ALWAYS))
        assert "fused KV materialization enabled" in server.log
        assert "falling back" not in server.log
    assert off.tokens == on.tokens == tiny.greedy(WAVE)
    assert draft_kv_gap(off, on) < 1e-4


def doubtful(models, chances):
    """An answer that the target seldom gives again once it is in the prompt.

    A selector mostly agrees with the likeliest, so a wrong splice of that one would hardly show.
    """
    for answer in sorted(chances, key=chances.get, reverse=True):
        prompt = [*distribution.PROMPT, *answer, *distribution.PROMPT]
        after = distribution.exact(models, prompt=prompt)
        if 0.02 < after.get(answer, 0) < 0.1:
            return answer
    raise AssertionError("the target has no such answer")


@pytest.mark.full
def test_a_selector_draft_samples_from_the_target_at_each_depth(tiny, tmp_path):
    draft = with_draft(tiny_block.write_dflash2(tmp_path, tiny.target))
    with tiny.start("dflash", *draft, *fleet.LOOKUP, environment=UNCOMPILED) as server:
        assert_serves_well(tiny, server)
        p_value, accepted = distribution.fit(server, "flipping", distribution.exact(tiny))
        assert p_value > 0.001
        assert accepted > 50
        faults = dict.fromkeys((FULL, 2), splices.stale_chances)
        faults[mode_of(3, 0)] = splices.spliced_too_late
        splices.assert_exact(tiny, server, faults, functools.partial(doubtful, tiny))


@pytest.mark.full
def test_block_verification(tiny, tmp_path, worker):
    flags = []
    if worker == "dflash":  # only a selector samples its drafts
        flags = with_draft(tiny_block.write_dflash2(tmp_path, tiny.target))
    with tiny.start(
        worker, *flags, *fleet.LOOKUP, condition="block_draft_by_blocks", environment=UNCOMPILED
    ) as server:
        p_value, accepted = distribution.fit(server, "flipping", distribution.exact(tiny))
        assert "verified by blocks" in server.log
        assert p_value > 0.001
        assert accepted > 50
        choose = functools.partial(doubtful, tiny) if worker == "dflash" else splices.likeliest
        splices.assert_exact(tiny, server, {FULL: splices.stale_chances}, choose)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["cap-accept", "compact"])
def test_sglangs_ragged_verify_runs_at_the_full_depth(tiny, tmp_path, worker, mode):
    costs = {"sample_batch_tokens": [1, 6, 12], "sample_steps_per_sec": [100, 60, 10]}
    (tmp_path / "costs.json").write_text(json.dumps({**costs, "max_batch_tokens": 64}))
    flags = ["--speculative-dspark-sps-table-path", tmp_path / "costs.json"]
    if worker == "dflash":  # it needs a selector's scores
        flags += with_draft(tiny_block.write_dflash2(tmp_path / "draft", tiny.target))
    variables = {"SGLANG_RAGGED_VERIFY_MODE": mode, **UNCOMPILED}
    with tiny.start(worker, *flags, "--attention-backend", "fa3", environment=variables) as server:
        assert_serves_well(tiny, server)
        flipped = run(server, WAVE, Flip(0.3))
        assert flipped.tokens == tiny.greedy(WAVE)
        meta = run(server, WAVE, ALWAYS).replies[0]["meta_info"]
        assert sum(meta["spec_cap_lens_histogram"][: FULL + 1]) > 0, "no verify was cut short"


@pytest.mark.full
@pytest.mark.parametrize("kind", ["ring", "compact"])
def test_a_draft_with_a_window_keeps_its_own_table(tiny, tmp_path, kind):
    window = {
        "layer_types": ["sliding_attention"],
        "sliding_window": 16,
        "use_sliding_window": True,
    }
    flags = [*with_draft(tiny_block.write_dflash(tmp_path, tiny.target, **window))]
    flags += ["--attention-backend", "fa3"]
    flags += ["--speculative-draft-window-size", 16] * (kind == "compact")
    with tiny.start("dflash", *flags, condition="draft_ring") as server:
        assert ("draft KV ring: on" in server.log) == (kind == "ring")
        assert_resumes_as_always_on(tiny, server)
