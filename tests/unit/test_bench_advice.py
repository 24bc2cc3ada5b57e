"""What `specdial bench` advises, from made-up bursts."""

import argparse
import math
from dataclasses import asdict

import pytest

from specdial.tools.bench import command, duration, report, summary, variants
from specdial.tools.bench.plan import Plan
from specdial.tools.bench.results import Result

FLAG = "--speculative-disable-batch-threshold"
CROSSING = {1: 2, 4: 1.2, 26: 1 / 1.2}


def measured(gains, pairs=10, ranks=1, groups=1, own=None, **others):
    """A key is a load of the sweep, or a part and a load. A value is the gain over plain, or that
    and the factor by which rounds scatter. `others` give more variants in the same way."""
    settings = {"trace": [1, 26], "hover": 8, "loads": [26], "arrival_seconds": 30}
    result = Result({**settings, "whole_answers": True}, complete=True)
    if own:
        result.settings.update(flags=None, own=own)
    result.variants, result.groups = {"plain": {"ranks": ranks}}, [["plain"]] * groups
    for name, values in {"plain": dict.fromkeys(gains, 1), "always": gains, **others}.items():
        for key, value in values.items():
            part, load = key if isinstance(key, tuple) else ("sweep", key)
            gain, scatter = value if isinstance(value, tuple) else (value, 1.002)
            for index in range(pairs):
                rate = 100 * gain * (1 if name == "plain" else scatter ** (-1) ** index)
                burst = {"part": part, "load": load, "variant": name, "round": index, "rate": rate}
                if part == "rate":  # every server keeps up
                    burst.update(rate=100, speed=rate, held=1, latency_ms=[1])
                empty = {"tpot_ms": [], "ttft_ms": [], "verifies": 0, "accepted": 0}
                result.bursts.append({**burst, **empty})
    result.summary = summary.summarise(result)
    return result


def best(gains, share=1):
    return {key: share * max(gain, 1) for key, gain in gains.items()}


ON_TRACE = {**CROSSING, ("trace", 26): 0.9}
AT_A_RATE = {("rate", 0.5): 1.3, ("rate", 4): 0.7}


@pytest.mark.parametrize(
    ("gains", "more", "value"),
    [
        (CROSSING, {}, "10"),
        (CROSSING, {"ranks": 2}, "5"),
        (CROSSING, {"auto": best(CROSSING, 0.98)}, "auto"),
        (CROSSING, {"auto": best(CROSSING, 0.96)}, "10"),
        (CROSSING, {"auto": {**best(CROSSING), 4: (1.2, 1.3)}}, "10"),  # its mean alone is good
        (ON_TRACE, {"auto": {**best(CROSSING), ("trace", 26): 1.1}}, "auto"),
        (ON_TRACE, {"auto": {**best(CROSSING), ("trace", 26): 0.9}}, "10"),
        ({1: 0.9, 8: 0.5}, {"auto": {1: 1.2, 8: 1}}, "auto"),  # a shallower draft pays
        ({1: 1.5, 8: (1, 1.03), 32: 0.8}, {}, "8"),  # a tie costs little either way
        (AT_A_RATE, {"auto": best(AT_A_RATE)}, "auto"),
        (AT_A_RATE, {"threshold": best(AT_A_RATE)}, "8"),
    ],
)
def test_a_setting_is_advised_if_it_holds_at_every_load(gains, more, value):
    found = measured(gains, **more).summary
    assert (found["verdict"], found["flag"]) == ("use", f"{FLAG} {value}")


@pytest.mark.parametrize("gains", [{1: 0.9, 8: 0.5}, {1: 1, 8: 0.9}, {("rate", 3): 0.8}])
def test_a_draft_that_wins_nowhere_should_go_however_well_auto_does(gains):
    result = measured(gains, auto=best(gains))
    assert result.summary["flag"] is None
    assert "\nRemove the draft: speculation won at no load" in report.text(result)


@pytest.mark.parametrize(
    ("gains", "more", "why", "rerun"),
    [
        ({1: 2, 8: 1.5}, {}, "still wins at 8 requests", "--loads 1 8 16 32"),
        ({1: 2, 8: (2, 5)}, {}, "at 8 requests, speculation's gain", "--pairs 100 --loads 1 8 16"),
        ({1: 2, 8: (1, 1.1), 32: 0.5}, {}, "at 8 requests, speculation's gain", "--pairs 56"),
        ({1: (0.98, 1.5), 8: 0.5}, {}, "at 1 request, speculation's gain", "--pairs 100"),
        ({1: 2, 8: (0.9, 3)}, {"auto": {1: 2, 8: 1}}, "leaves the choice open", "--pairs 100"),
        ({8: 0.9, 32: 0.5}, {}, "a single request", "--loads 1 8 32"),
        ({1: 0.9, 8: 1.5}, {}, "no threshold can follow", "auto --pairs 20"),
        (CROSSING, {"pairs": 2}, "needs 3 pairs", "--pairs 10"),
        (CROSSING, {"groups": 2}, "no control shows", "control"),
        ({1: 1.1, 8: 0.9}, {"control": {1: 1.15, 8: 1}}, "were 15.0% apart", "--pairs"),
        (ON_TRACE, {"threshold": {("trace", 26): 0.8}}, "but on the trace", "--pairs 20"),
        ({1: 2, 32: 1.2, 64: 0.8, ("trace", 26): 0.8}, {}, "but on the trace", "--pairs 20"),
        ({**CROSSING, ("cached", 26): 1.3}, {}, "but at 26 requests with cached", "--pairs 20"),
        (CROSSING, {"threshold": {**best(CROSSING), 26: 0.88}}, "but at 26 requests", "--pairs 20"),
        ({1: 0.9, 8: 0.5}, {"auto": {1: (1.15, 1.2), 8: 1}}, "auto's gain of 1.15x", "--pairs 20"),
        (AT_A_RATE, {}, "only a sweep", "--parts sweep"),
        ({}, {"auto": {1: 1}}, "no load was measured both", "--variants plain control always"),
    ],
)
def test_without_evidence_it_says_what_to_run(gains, more, why, rerun):
    result = measured(gains, **more)
    found = result.summary
    assert (found["verdict"], found["flag"]) == ("not enough evidence", None)
    assert why in found["why"]
    assert rerun in found["rerun"]
    assert report.text(result).endswith(f"Run the same command with: {found['rerun']}")
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert not parser.parse_known_args(found["rerun"].split())[1]


def test_auto_must_keep_up_with_off_where_a_running_server_cannot_be_held_on():
    def advised(share):
        more = {"plain": dict.fromkeys([*CROSSING, 64], 1), "auto": {**best(CROSSING), 64: share}}
        return measured(CROSSING, **more).summary["flag"]

    assert (advised(1), advised(0.8)) == (f"{FLAG} auto", f"{FLAG} 10")


def test_the_share_that_is_promised_is_the_least_one():
    auto = {1: (2 * 1.03, 1.09), 4: 1.2, 26: 0.98}  # the first has the lowest bound
    assert "auto had 0.98x" in measured(CROSSING, auto=auto).summary["why"]


def test_a_control_that_differs_by_chance_changes_nothing():
    noisy = dict.fromkeys(CROSSING, (1.1, 1.5))
    assert measured(CROSSING, control=noisy, groups=2).summary["flag"] == f"{FLAG} 10"


def test_a_server_whose_queue_grew_is_named():
    result = measured({("rate", 2): 1.3})
    assert "fell behind" not in report.text(result)
    result.bursts[-1].update(held=40, latency_ms=[40_000] * 100)  # 30 s of arrivals took 100 s
    assert "always fell behind at 2 a second." in report.text(result)


def test_under_set_arrivals_the_ratio_is_of_latency():
    (ratio,) = measured({("rate", 2): 1.3}).summary["ratios"]
    assert math.isclose(ratio["ratio"], 1.3)


def test_short_evidence_still_says_what_is_established():
    gains = {1: 2, 2: 1.5, 8: (1, 1.1), 32: 0.5}
    result = measured(gains, auto={1: 2, 2: 1.2, 8: (1, 1.1), 32: 0.9})
    assert result.summary["established"] == [
        "Always speculating is faster than no speculation at 1 request (2.00x), at 2 requests "
        "(1.50x).",
        "Always speculating is slower than no speculation at 32 requests (0.50x).",
        "auto is faster than no speculation at 1 request (2.00x), at 2 requests (1.20x).",
        "auto keeps up with both fixed modes at 1 request.",
        "auto is slower than always speculating at 2 requests (0.80x).",
        "auto is slower than no speculation at 32 requests (0.90x).",
        "Until you know more, a threshold of 2 speculates only where that won.",
    ]
    assert "This run established:\n  Always speculating is faster" in report.text(result)


@pytest.mark.parametrize("more", [{"pairs": 2}, {"groups": 2}])
def test_nothing_is_established_by_intervals_that_cannot_be_trusted(more):
    assert "This run established nothing." in report.text(measured(CROSSING, **more))


@pytest.mark.parametrize(
    "gains", [{1: 0.9, 8: 1.5}, {1: 2, 32: 1.2, 64: 0.8, ("trace", 26): 0.8}], ids=str
)
def test_no_threshold_is_offered_meanwhile_that_was_seen_to_lose(gains):
    facts = measured(gains).summary["established"]
    assert facts and not any("a threshold of" in fact for fact in facts)


EIGHT = {"variant": "threshold", "flags": f"{FLAG} 8", "threshold": 8}
SCHEDULE = {"variant": "threshold", "flags": "--speculative-batch-schedule 4:3", "threshold": None}
AUTO = {"variant": "auto", "flags": f"{FLAG} auto", "threshold": None}


@pytest.mark.parametrize("own", [EIGHT, SCHEDULE, AUTO])
def test_a_running_server_keeps_a_setting_that_holds(own):
    result = measured(CROSSING, own=own, **{own["variant"]: best(CROSSING, 0.99)})
    assert result.summary["flag"] == own["flags"]
    assert report.text(result).splitlines()[-1].startswith(f"Keep {own['flags']}: ")


@pytest.mark.parametrize(
    ("own", "worst"),
    [
        ({**EIGHT, "flags": f"{FLAG} 2", "threshold": 2}, "at 4 requests, it had 0.83x"),
        ({"variant": "off", "flags": f"{FLAG} 0", "threshold": 0}, "at 1 request, it had 0.50x"),
    ],
)
def test_a_running_server_is_told_what_its_setting_costs_and_how_to_change_it(own, worst):
    text = report.text(measured(CROSSING, own=own, threshold={1: 2, 4: 1, 26: 1}))
    assert f"The server's own setting is {own['flags']}. At its worst, {worst}" in text
    assert text.endswith("run: specdial set 10 URL")


def test_larger_loads_are_not_asked_of_a_server_that_has_no_graphs_for_them():
    loads = dict.fromkeys([1, 32, 64], 1)
    result = measured({1: 2, 32: 1.2}, own=EIGHT, plain=loads, control=loads)
    assert (result.summary["flag"], result.summary["rerun"]) == (None, None)
    text = report.text(result)
    assert "a threshold of 32 speculates only where that won" in text
    assert text.endswith("a larger --speculative-max-batch-size, and measure again.")
    assert measured({1: 2, 32: 1.2}, own=EIGHT).summary["rerun"] == "--loads 1 32 64 128"


def timed(gains, **more):
    """Each burst takes 2 s for each root of its load, and all else 100 s."""
    result = measured(gains, **more)
    loads = list(gains)
    plan = Plan(["sweep"], loads, [loads[0], loads[-1]], None, 10, 6, 5, 0, 9, 0, True)
    result.settings.update(asdict(plan), variants=["plain", "always"])
    result.variants["always"] = {}
    for burst in result.bursts:
        burst["seconds"] = 2 * burst["load"] ** 0.5
    result.seconds = 100 + sum(burst["seconds"] for burst in result.bursts)
    result.summary = summary.summarise(result)
    return result


@pytest.mark.parametrize(
    ("arguments", "seconds"),
    [
        ("--pairs 50", 100 + 50 * 2 * (2 + 4)),
        ("--loads 1 4 16", 100 + 10 * 2 * (2 + 4 + 8)),
        ("--variants plain control always auto", 200 + 10 * 4 * (2 + 4)),
        ("--parts sweep trace", 100 + 10 * 2 * (2 + 4 + 2.2 * 5)),
    ],
)
def test_the_time_of_a_further_run_follows_from_this_ones(arguments, seconds):
    assert duration.of_rerun(timed({1: 2, 4: 1.5}), arguments) == seconds


def test_the_report_says_how_long_the_further_run_takes():
    text = report.text(timed({1: 2, 4: 1.5}, pairs=2))
    assert text.endswith("Run the same command, for about 4 min, with: --pairs 10")


def test_the_legend_explains_each_column_and_each_variant_that_ran():
    assert report.VARIANTS.keys() == set(variants.NAMES)
    explained = ", ".join(report.LEGEND).split(", ")
    assert {title.removesuffix(" ms") for title in report.FIGURES} == {*explained, "variant"}
    text = report.text(measured(CROSSING, own=AUTO, auto=best(CROSSING)))
    assert "specdial chooses the depth: the server's own setting" in text
    assert (report.VARIANTS["plain"] in text, report.VARIANTS["adaptive"] in text) == (True, False)
