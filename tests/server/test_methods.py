"""Each of vLLM's five methods, started from its config."""

import pytest

from support import HAS_V1, fleet, soak
from support.methods import WRITERS, Method
from support.runs import assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5, longest=20), long=50, short=6)
UPKEEP = {"ngram": "none", "draft_model": "catch-up"}
# The older releases have another worker for each setting.
OVERLAP = [True, False] if HAS_V1 else [True]


@pytest.mark.parametrize("overlap", OVERLAP)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name == "eagle3")) for name in WRITERS]
)
def test_a_method_switches_both_ways_and_passes_the_soak(tmp_path, name, overlap):
    method = Method(name, tmp_path)
    with method.serve(*soak.TIGHT, overlap=overlap) as server:
        status = server.status()
        assert status["draft_upkeep"] == UPKEEP.get(name, "fill"), status["draft_upkeep_reason"]
        assert "--speculative-disable-batch-threshold 2" in server.log
        switched = assert_switched_cleanly(server, WAVE, method.greedy(WAVE))
        assert switched.accepted > 0
        assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {0}
        assert (switched.counters["filled_tokens"] > 0) == (name not in UPKEEP)

        rounds = [soak.one_round(method, server, seed, flush=False) for seed in range(2)]
        soak.assert_nothing_is_held(server)
        assert sum(each.counters["switches"] for each in rounds) > 50
        assert {step["depth"] for each in rounds for step in each.steps} == {0, 1, 2, 3}


@pytest.mark.parametrize("overlap", OVERLAP)
@pytest.mark.parametrize(
    "name",
    [
        "ngram",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("eagle", "draft_model")),
    ],
)
def test_vllms_ranges_become_depths_with_a_graph_each(tmp_path, name, overlap):
    method = Method(name, tmp_path)
    ranges = {"num_speculative_tokens_per_batch_size": [[1, 2, 3], [3, 3, 1], [5, 512, 0]]}
    graphs = {"environment": fleet.GRAPHS, "disable_by_batch_size": None}
    with method.serve(fleet.LARGEST_GRAPH, 8, overlap=overlap, **graphs, **ranges) as server:
        assert server.status()["schedule"] == "2:3,4:1"
        result = run(server, WAVE, "2:3,4:1")
    assert result.tokens == method.greedy(WAVE)
    expected = {1: 3, 2: 3, 3: 1, 4: 1, 5: 0}
    assert all(step["depth"] == expected[step["requests"]] for step in result.steps)
    assert {step["depth"] for step in result.steps} == {0, 1, 3}
    assert all(step["graph"] for step in result.steps)
