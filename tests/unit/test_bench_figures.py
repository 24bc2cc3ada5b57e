"""The arithmetic of `specdial bench`: times, ratios and the crossover."""

import math

import pytest
from scipy import stats

from specdial.tools.bench import summary
from specdial.tools.bench.progress import Progress, Steps
from specdial.tools.bench.results import Result
from specdial.tools.bench.traffic import Stream, Traffic


def test_with_no_plain_server_the_ratios_are_over_always_on():
    result = Result({"trace": [1, 64]}, complete=True)
    for name, rate in (("always", 10), ("auto", 12), ("adaptive", 8)):
        place = {"part": "sweep", "load": 1, "variant": name, "round": 0}
        figures = {"tpot_ms": [], "ttft_ms": [], "verifies": 0, "accepted": 0}
        result.bursts.append({**place, "rate": rate, **figures})
    ratios = summary.summarise(result)["ratios"]
    assert {(each["variant"], each["over"]): each["ratio"] for each in ratios} == {
        ("auto", "always"): 1.2,
        ("adaptive", "always"): 0.8,
        ("auto", "adaptive"): 1.5,
    }


def test_a_wait_lasts_by_the_traffics_own_clock():
    readings = iter(range(100))
    Traffic(None, None, iter(()), {}, lambda: next(readings) / 100).wait(lambda: False, 0.035)
    assert 1 < next(readings) <= 5


def test_a_step_counts_by_its_share_of_an_interval():
    stream = Stream("a", times=[0, 1, 3], counts=[0, 1, 5])
    assert (stream.tokens(1, 2), stream.tokens(-5, 9)) == (2, 5)


def test_a_ratio_pairs_rounds_and_has_students_interval():
    top, bottom = ([10, 22, 27, 50], [10, 20, 30])
    found = summary.ratio(
        *([{"round": n, "rate": rate} for n, rate in enumerate(rates)] for rates in (top, bottom))
    )
    logs = [0, math.log(1.1), math.log(0.9)]
    expected = [math.exp(end) for end in stats.ttest_1samp(logs, 0).confidence_interval()]
    assert (found["pairs"], found["ratio"]) == (3, pytest.approx(0.99 ** (1 / 3), abs=1e-4))
    assert found["interval"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("gains", "autos", "ranks", "value"),
    [
        ({1: 2, 4: 1.2, 26: 1 / 1.2}, [], 1, "10"),
        ({1: 2, 4: 1.2, 26: 1 / 1.2}, [], 2, "5"),
        ({1: 2, 4: 1.2, 26: 1 / 1.2}, [1, 0.98, 1], 1, "auto"),
        ({1: 2, 4: 1.2, 26: 1 / 1.2}, [1, 0.9, 1], 1, "10"),
        ({1: 0.9, 8: 0.5}, [], 1, "0"),
        ({1: 2, 8: 1.5}, [], 1, None),
        ({1: 0.9, 8: 1.5}, [], 1, None),
        ({1: 0.9, 8: 1.5}, [1, 1], 1, "auto"),
    ],
)
def test_the_advice_from_exact_ratios_follows_the_crossover(gains, autos, ranks, value):
    flag, _ = summary.advice(gains, autos, ranks)
    assert (flag and flag.split()[1]) == value


def test_time_left_follows_what_each_kind_has_taken():
    progress = Progress({"a": Steps(3, 1), "b": Steps(3, 5)})
    progress.moment -= 2
    progress.advance("a", "")
    assert progress.seconds_left() == pytest.approx(2 * progress.spent["a"] + 15)
