"""The start-up check of the fill, and the draft's own extend where there is no fill."""

import pytest

from support.runs import THRESHOLD, assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5))
MISTAKES = ["position", "token", "state", "last row"]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
def test_in_half_precision_the_check_accepts_the_fill_and_rejects_wrong_ones(tiny, dtype):
    with tiny.start("chain", "--dtype", dtype) as server:
        assert server.status()["draft_upkeep"] == "fill"
        assert server.probe("check_fill", None) is None
        for mistake in MISTAKES:
            assert "the fill differs" in server.probe("check_fill", mistake)
        switched = run(server, WAVE, THRESHOLD)
        assert switched.modes == [True, False, True]
        assert switched.accepted > 10


@pytest.mark.parametrize(
    ("worker", "fault", "reason"),
    [
        ("tree", "miswritten_fill", "the fill differs from the draft's own K and V"),
        ("overlap", "unlisted_draft", "there is no fill for LlamaForCausalLMEagle3"),
    ],
)
def test_without_the_fill_the_draft_is_kept_warm(tiny, worker, fault, reason):
    with tiny.start(worker, fault=fault) as server:
        status = server.status()
        assert status["draft_upkeep"] == "extend"
        assert reason in status["draft_upkeep_reason"]
        assert reason in server.log
        switched = assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
        assert switched.counters["filled_tokens"] == 0
        assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {1}
