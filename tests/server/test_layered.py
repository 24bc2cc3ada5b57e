"""Multi-layer EAGLE, whose draft has a layer for each guess, against a plain server."""

import shutil

import numpy as np
import pytest

from specdial.runtime.upkeep.choice import VARIABLE
from support import families, fleet, gpu_backends, gpu_path, layered, since
from support.runs import ALWAYS, THRESHOLD, Flip, Request, prompts, run, wave

pytestmark = pytest.mark.skipif(not since("1.0.1"), reason="only this release switches it")

WAVE = wave(prompts(5), long=40, short=6)
GRAPHS = [fleet.LARGEST_GRAPH, 6, "--context-length", 256]
EVERY_DEPTH = "5:3,6:2,7:1"  # a depth has graphs only as far as it is named
STATES = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
EAGLE = ["--speculative-algorithm", "EAGLE"]  # SGLang adds --enable-multi-layer-eagle


def models_of(target):
    return fleet.Models(target, target, "--skip-server-warmup", "--max-mamba-cache-size", 64)


def plain_answers(models):
    with models.start("plain-overlap", environment=STATES) as plain:
        expected = run(plain, WAVE, flush=False).tokens
    assert len(set(np.diff(expected[0]))) > 2  # or the context would not matter
    return expected


@pytest.fixture(scope="module")
def mimo(tmp_path_factory):
    models = models_of(layered.mimo_v2(tmp_path_factory.mktemp("mimo")))
    models.expected = plain_answers(models)
    return models


def assert_switches(server, expected, off_mode="DECODE", graphs=False, **options):
    status = server.probe("status")
    assert (status["worker"], status["draft_upkeep"]) == ("MultiLayerEagleWorkerV2", "extend")
    server.generate([WAVE[0].prompt], {"max_new_tokens": 2}, **options)
    always, whole = layered.watched(server, WAVE, ALWAYS, **options)
    assert always.tokens == expected
    switched, seen = layered.watched(server, WAVE, THRESHOLD, **options)
    assert switched.tokens == expected
    assert switched.modes == [True, False, True]
    assert {step["mode"] for step in switched.steps if not step["on"]} == {off_mode}
    assert {step["draft_forwards"] for step in switched.steps} == {layered.LAYERS}
    assert layered.odds_gap(seen, whole) < 1e-3, "the draft's cache differs"
    kept = [max(step.kept) for step in layered.after_last_off_step(seen)]
    assert max(kept[:2]) > 0, "nothing was accepted right after the resume"
    assert max(kept) == layered.LAYERS, "the last layer's guess was never accepted"
    steps = [*switched.steps, *always.steps]
    for depth in (1, 2):
        lower, seen = layered.watched(server, WAVE, f"5:{depth}", **options)
        assert lower.tokens == expected
        assert {step["depth"] for step in lower.steps} == {depth}
        assert max(max(step.kept) for step in seen) == depth
        assert layered.odds_gap(seen, whole) < 1e-3, "the draft's cache differs"
        steps += lower.steps
    assert run(server, WAVE, Flip(0.5), **options).tokens == expected
    again = run(server, WAVE, THRESHOLD, flush=False, **options)
    assert (again.tokens, again.modes) == (expected, [True, False, True])
    assert again.accepted > 0
    if graphs:
        assert all(step["graph"] for step in steps)
        assert "can't use cuda graph for draft extend" not in server.log


def test_mimo_with_graphs_lookup_and_an_update(mimo, tmp_path):
    flags = [*EAGLE, *GRAPHS, *fleet.LOOKUP]
    with mimo.start("overlap", *flags, environment=fleet.GRAPHS, threshold=EVERY_DEPTH) as server:
        assert_switches(server, mimo.expected, graphs=True)
        repeated = run(server, WAVE, THRESHOLD, flush=False)
        assert repeated.total("cached_tokens") == sum(len(each.prompt) - 1 for each in WAVE)
        layered.assert_looks_up(server)
        update = layered.mimo_v2(tmp_path)
        families.edit(shutil.copytree(mimo.target, update / "draft"), layered.scale_mixers)
        assert server.call("/update_weights_from_disk", {"model_path": str(update)})["success"]
        assert server.probe("call", layered.scales) == [2, 3, 4]


@pytest.mark.full
def test_one_node_verifies_with_rejection_sampling_and_no_overlap(mimo):
    flags, variables = [*EAGLE, "--speculative-use-rejection-sampling"], {VARIABLE: "verify"}
    with mimo.start("chain", *flags, environment=variables) as server:
        assert_switches(server, mimo.expected, "TARGET_VERIFY")
        sampled = run(server, wave(prompts(5), long=20, temperature=1), Flip(0.5))
        assert sampled.accepted > 0 < sampled.counters["plain_steps"]


@pytest.mark.full
def test_two_ranks_with_dp_attention_of_which_one_is_idle(mimo):
    with mimo.start("overlap", *EAGLE, *fleet.attention_dp(2)) as server:
        assert_switches(server, mimo.expected, **{fleet.RANK_KEY: 0})


@pytest.mark.full
def test_gigachat_whose_layers_pass_their_states_on_and_redo_earlier_rows(tmp_path):
    models = models_of(layered.gigachat_3_5(tmp_path))
    expected, variables = plain_answers(models), {**STATES, **fleet.GRAPHS}
    flags = [*EAGLE, *GRAPHS]
    with models.start("overlap", *flags, environment=variables, threshold=EVERY_DEPTH) as server:
        assert "draft-extend windows widened" in server.log
        assert_switches(server, expected, graphs=True)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["fa3", "triton"])
def test_sglangs_own_backends(mimo, backend):
    hill = [
        Request(each.prompt, tokens, at=index)
        for index, (each, tokens) in enumerate(zip(WAVE, (30, 16, 6, 3), strict=False))
    ]
    schedule, flags = "1:3,2:2,3:1", [*EAGLE, fleet.SKIP_SELF_CHECK]
    with gpu_backends.start(mimo, backend, "overlap", *flags, threshold=schedule) as server:
        gpu_path.assert_reserve_fits(server)
        result, seen = layered.watched(server, hill, schedule)
    expected = zip(hill, mimo.expected[:4], strict=True)
    assert result.tokens == [answer[: request.tokens] for request, answer in expected]
    assert {(step["depth"], step["graph"]) for step in result.steps} == {
        (d, True) for d in range(4)
    }
    assert max(max(step.kept) for step in layered.after_last_off_step(seen)) > 0
    with mimo.start("overlap", *flags) as ours:  # the CPU's own attention, with no graphs
        _, whole = layered.watched(ours, hill, 0)
    assert layered.odds_gap(seen, whole) < 1e-3, "the draft's cache differs"


def test_auto_takes_no_more_steps_than_the_draft_has_layers(tmp_path):
    target = layered.mimo_v2(tmp_path)
    flags = [*EAGLE, "--speculative-disable-batch-threshold", "auto"]
    report = models_of(target).doctor("plain-overlap", *flags, environment=fleet.GRAPHS)
    assert report["refused"] == []
    assert list(report["graphs"]["batch_sizes"]) == ["0", "1", "2", "3"]
    assert (report["off_step"], report["lookup"]["on"]) == ("decode", True)


def test_a_tree_is_refused(tmp_path):
    (reason,) = models_of(layered.mimo_v2(tmp_path)).doctor("tree", *EAGLE)["refused"]
    assert "multi-layer EAGLE with a tree" in reason
