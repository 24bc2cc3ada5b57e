"""Schedules and `auto`, on every worker, with the tiny models."""

import statistics

import pytest

from specdial.control.settings import parse_schedule
from specdial.operating.client import RequestError
from support import fleet
from support.runs import ALWAYS, Request, draft_kv_gap, prompts, run

SCHEDULE = "1:3,2:2,3:1"
DEPTHS = {1: 3, 2: 2, 3: 1, 4: 0}
# Load rises one request at a time, and falls the same way.
HILL = [Request(p, 70 - 20 * index, at=2 * index) for index, p in enumerate(prompts(4, seed=3))]


def assert_follows_the_schedule(models, server, always):
    hill = run(server, HILL, SCHEDULE, watch_draft=True)
    assert hill.tokens == models.greedy(HILL)
    assert {(step["requests"], step["depth"]) for step in hill.steps} == set(DEPTHS.items())
    for depth in range(4):
        # One pass for each position. A step that resumes has one more, and the last fewer.
        assert (
            statistics.mode(s["draft_forwards"] for s in hill.steps if s["depth"] == depth) == depth
        )
    assert draft_kv_gap(hill, run(server, HILL, always, watch_draft=True)) < 1e-4
    return hill


def test_a_schedule_sets_the_depth_of_each_step(tiny, server):
    assert_follows_the_schedule(tiny, server, ALWAYS)


def test_a_shallow_tree_keeps_its_top_k(tiny):
    def accepted(worker):
        result = run(tiny.shared(worker), [Request(p, 60) for p in prompts(4)], "inf:1")
        return result.accepted / result.total("spec_verify_ct")

    assert accepted("chain") < accepted("tree") <= 1


@pytest.mark.parametrize("worker", ["tree", *fleet.in_full_only("overlap")])
def test_each_depth_has_graphs_of_its_own(tiny, worker):
    flags = [fleet.LARGEST_GRAPH, 5, "--speculative-max-batch-size", 4, "--context-length", 128]
    with tiny.start(worker, *flags, threshold=SCHEDULE, environment=fleet.GRAPHS) as server:
        assert all(step["graph"] for step in assert_follows_the_schedule(tiny, server, 4).steps)
        speculative = dict.fromkeys((1, 2, 3), [1, 2, 3, 4])  # noqa: RUF024
        assert server.probe("graphs") == {0: [1, 2, 3, 4, 5], **speculative}


def test_auto_changes_no_token_and_shows_a_schedule_that_can_be_pasted_back(tiny, server):
    requests = [Request(prompt, 200 - 40 * index) for index, prompt in enumerate(prompts(4))]
    result = run(server, requests, "auto")
    assert result.tokens == tiny.greedy(requests)
    status = server.status()
    assert status["threshold"] == "auto"
    assert status["reason"].startswith("auto ")
    assert status["estimated_gain"] is not None
    assert status["depth"] > 0 or status["estimated_gain"] == 1  # it is over plain decoding
    assert server.probe("timed_depths") >= {step["depth"] for step in result.steps[:-16]}
    assert parse_schedule(status["schedule"])
    server.set(speculative_batch_schedule=status["schedule"])
    pasted = server.status()
    assert (pasted["threshold"], pasted["schedule"]) == (None, status["schedule"])


@pytest.mark.parametrize("schedule", ["4:1,2:3", "2:3,2:1", "4:9", "deep", 963])
def test_a_bad_live_schedule_changes_nothing_and_shows_an_example(tiny, schedule):
    server = tiny.shared("chain")
    server.set(speculative_batch_schedule="4:2")
    with pytest.raises(RequestError, match="Write it like 4:3,16:2,32:1") as refusal:
        server.set(speculative_batch_schedule=schedule)
    assert refusal.value.status == 400
    assert server.status()["schedule"] == "4:2"


@pytest.mark.parametrize(
    ("text", "schedule"), [(" 16:3", "16:3"), ("\n  4: 3\n  16: 1", "4:3,16:1")]
)
def test_a_schedule_in_yaml(tiny, tmp_path, text, schedule):
    config = tmp_path / "server.yaml"
    config.write_text(f"speculative-batch-schedule:{text}\n")
    with tiny.start("chain", "--config", config, threshold=None) as server:
        assert server.status()["schedule"] == schedule
