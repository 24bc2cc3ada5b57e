"""SGLang's real graph runners, over imitated graphs. None of this runs on a GPU."""

import re

import pytest
import requests

from specdial.operating.client import RequestError
from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, fleet
from support.runs import THRESHOLD, Request, assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5))
FLAGS = [fleet.LARGEST_GRAPH, 8, "--speculative-max-batch-size", 5, "--context-length", 128]


def start(models, worker, fault=None, **variables):
    flags = [*FLAGS, fleet.SKIP_SELF_CHECK] if fault else FLAGS
    return models.start(worker, *flags, environment={**fleet.GRAPHS, **variables}, fault=fault)


def assert_off_steps_replay_their_own_graph(models, server):
    switched = assert_switched_cleanly(server, WAVE, models.greedy(WAVE), always=5)
    assert all(step["graph"] for step in switched.steps)
    assert switched.counters["plain_graph_steps"] == switched.counters["plain_steps"] > 0
    assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {0}
    assert switched.steps[1]["draft_forwards"] == 3  # replays are counted too
    return {step["mode"] for step in switched.steps if not step["on"]}


def test_graphs(tiny, worker):
    with start(tiny, worker) as server:
        assert assert_off_steps_replay_their_own_graph(tiny, server) == {"DECODE"}
        assert server.probe("graphs") == {0: [1, 2, 3, 4, 5, 6, 7, 8], 3: [1, 2, 3, 4, 5]}
        assert re.search(r"\d+ MiB are reserved for the graphs of other depths", server.log)

        beyond = [Request(prompt, 4 + index) for index, prompt in enumerate(prompts(10))]
        mixed = run(server, beyond, THRESHOLD)
        assert mixed.tokens == tiny.greedy(beyond)
        assert all(step["graph"] == (step["requests"] <= 8) for step in mixed.steps)

        scored = run(server, WAVE, 0, return_logprob=True)
        assert scored.tokens == tiny.greedy(WAVE)
        assert {(step["mode"], step["graph"]) for step in scored.steps} == {("DECODE", True)}

        with pytest.raises(RequestError, match="--speculative-max-batch-size") as refusal:
            server.set(speculative_disable_batch_threshold=6)
        assert refusal.value.status == 400


@pytest.mark.full
def test_graphs_capture_the_taps_that_the_draft_asks_for(tiny, tmp_path):
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}
    models = fleet.Models(tiny.target, tiny_files.write_draft(tmp_path, eagle_config=taps))
    with start(models, "chain") as server:
        assert_off_steps_replay_their_own_graph(tiny, server)


@pytest.mark.once
@pytest.mark.skipif(HAS_V1, reason="an off step is always a decode step there")
def test_an_off_step_can_be_a_one_node_verify(tiny):
    with start(tiny, "overlap", SPECDIAL_OFF_STEP="verify") as server:
        assert server.status()["off_step"] == "verify"
        assert assert_off_steps_replay_their_own_graph(tiny, server) == {"TARGET_VERIFY"}


@pytest.mark.full
def test_the_checks_fail_on_an_off_step_in_the_verify_graph(tiny):
    with start(tiny, "chain", "off_step_in_verify_graph") as server:
        with pytest.raises(requests.ConnectionError):
            assert_off_steps_replay_their_own_graph(tiny, server)
        # The verify graph's buffers have another shape.
        assert "cuda_graph_runner.py" in server.log.partition("hit an exception")[2]


@pytest.mark.full
def test_the_checks_fail_on_a_stale_buffer(tiny):
    server = start(tiny, "overlap", "stale_attention_buffer")
    with server, pytest.raises(AssertionError, match="tokens differ"):
        assert_off_steps_replay_their_own_graph(tiny, server)


@pytest.mark.full
def test_a_cap_on_requests_below_the_largest_graph(tiny):
    """The earlier releases then add the cap to their own list of sizes, in place."""
    with tiny.start(
        "chain", *FLAGS, "--max-running-requests", 3, environment=fleet.GRAPHS
    ) as server:
        assert server.probe("graphs") == {0: [1, 2, 3], 3: [1, 2, 3]}
        switched = run(server, WAVE, THRESHOLD)
        assert switched.tokens == tiny.greedy(WAVE)
        assert set(switched.modes) == {False, True}
