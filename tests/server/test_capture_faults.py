"""A launch that stock SGLang would serve goes on when one of our captures fails."""

import pytest

from specdial.operating.client import RequestError
from support import HAS_V1, fleet
from support.runs import prompts, run, wave

WAVE = wave(prompts(5))
FLAGS = [fleet.LARGEST_GRAPH, 6, "--context-length", 128]
SCHEDULE = "1:3,2:2,3:1"
TP = pytest.param(["--tp-size", 2], marks=pytest.mark.full, id="two-ranks")


@pytest.mark.parametrize("more", [pytest.param([], id="one-rank"), TP])
def test_a_depth_that_cannot_be_captured_is_dropped(tiny, more):
    options = {"environment": fleet.GRAPHS, "fault": "refused_width"}
    with tiny.start("overlap", *FLAGS, *more, threshold=SCHEDULE, **options) as server:
        assert "depth 2 could not be captured (" in server.log
        assert "a kernel refuses this shape" in server.log
        assert server.status()["schedule"] == "1:3,2:1,3:1"
        with pytest.raises(RequestError, match="Depth 2 could not be captured"):
            server.set(speculative_batch_schedule="4:2")
        for depth in (1, 3):
            result = run(server, WAVE, f"2:{depth}")
            assert result.tokens == tiny.greedy(WAVE)
            assert {step["depth"] for step in result.steps} == {0, depth}
            assert all(step["graph"] for step in result.steps)


@pytest.mark.full
@pytest.mark.skipif(HAS_V1, reason="an off step is always a decode step there")
def test_a_decode_step_that_cannot_be_captured_becomes_a_verify(tiny):
    options = {"environment": fleet.GRAPHS, "fault": "refused_decode"}
    with tiny.start("overlap", *FLAGS, **options) as server:
        assert "verify pass runs while off, since decode steps could not" in server.log
        assert server.status()["off_step"] == "verify"
        result = run(server, WAVE, 2)
    assert result.tokens == tiny.greedy(WAVE)
    assert result.counters["plain_graph_steps"] == result.counters["plain_steps"] > 0
