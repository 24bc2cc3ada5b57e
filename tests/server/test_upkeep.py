"""The start-up check of the fill, and the draft's own extend where there is no fill."""

import pytest

from support import HAS_V1
from support.runs import THRESHOLD, assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5))
MISTAKES = ["position", "token", "state", "last row"]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.full)])
def test_in_half_precision_the_check_accepts_the_fill_and_rejects_wrong_ones(tiny, dtype):
    with tiny.start("chain", "--dtype", dtype) as server:
        assert server.status()["draft_upkeep"] == "fill"
        assert server.probe("check_fill", None) is None
        for mistake in MISTAKES:
            assert "K and V differ" in server.probe("check_fill", mistake)
        switched = run(server, WAVE, THRESHOLD)
        assert switched.modes == [True, False, True]
        assert switched.accepted > 10


@pytest.mark.parametrize(
    ("worker", "planted", "reason"),
    [
        ("tree", {"fault": "miswritten_fill"}, "K and V differ from the draft's own"),
        ("overlap", {"condition": "unlisted_draft"}, "the draft has more than one layer"),
    ],
)
def test_without_the_fill_the_draft_is_kept_warm(tiny, worker, planted, reason):
    if "fault" in planted and not HAS_V1:
        pytest.skip("this worker has one more form of the fill")
    with tiny.start(worker, **planted) as server:
        status = server.status()
        assert status["draft_upkeep"] == "extend"
        assert reason in status["draft_upkeep_reason"]
        assert reason in server.log
        switched = assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
        assert switched.counters["filled_tokens"] == 0
        assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {1}
        assert {step["mode"] for step in switched.steps if not step["on"]} == {"DECODE"}


def assert_fills(tiny, server, form):
    assert (server.status()["draft_upkeep"], server.probe("fill_form")) == ("fill", form)
    switched = assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
    assert {step["draft_forwards"] for step in switched.steps if not step["on"]} == {0}
    assert switched.counters["filled_tokens"] > 0


@pytest.mark.skipif(HAS_V1, reason="only the later worker's extend can be cut")
def test_rows_that_fail_their_check_give_way_to_a_cut_extend(tiny):
    with tiny.start("tree", fault="miswritten_fill") as server:
        assert "K and V differ from the draft's own" in server.log
        assert_fills(tiny, server, "CutExtending")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_draft_of_no_known_class_is_filled_by_its_own_pass(tiny, ranks):
    with tiny.start("overlap", "--tp-size", ranks, condition="no_shorter_way") as server:
        assert_fills(tiny, server, "ForwardFill")
