"""The real planner on simulated text, of which a share repeats."""

import re
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest

from specdial import cli
from specdial.control.modes import FIRST_TRUST, depth_of, drafted_of, mode_of
from specdial.control.settings import Settings
from specdial.files.arrivals import Arrival
from specdial.tools.simulation.engine import World, simulate
from specdial.tools.simulation.profiles import PROFILES
from specdial.tools.simulation.queueing import serve
from specdial.tools.simulation.server import Server
from specdial.tools.simulation.text import Text


def world(name, requests, repeats=0, **options):
    return World(replace(PROFILES[name], repeats=repeats), lambda _: requests, **options)


def usual_mode(outcome):
    return Counter(mode for mode, _, _ in outcome.steps).most_common(1)[0][0]


def test_a_default_launch_of_a_chain_has_lookup_and_graphs_for_its_wide_depth():
    server = Server(PROFILES["h100-eagle3"])
    assert (server.plan.wide, server.plan.full_depth) == ({15}, 7)
    assert server.sizes[15] and all(server.plan.texts)
    assert {mode_of(15, 3), mode_of(15, 0)} <= set(server.switch().modes)
    tree, threshold = Server(PROFILES["b200-gsm8k-10"]), Server(server.profile, Settings(8))
    for other in (tree, threshold):
        assert (other.switch().lookups, other.plan.wide) == (None, set())


@pytest.mark.parametrize("mode", [3, mode_of(15, 3), mode_of(7, 0)])
@pytest.mark.parametrize("trust", [1, 4, 25])
def test_the_planner_is_shown_the_tokens_that_are_scored(mode, trust):
    text = Text(0.6, looked_up=True, seed=0)
    accepted, _ = text.verify_alike(mode, trust, 0.7, 40_000)
    assert 1 + fmean(accepted) == pytest.approx(text.tokens(mode, trust, 0.7), rel=0.02)


def test_auto_goes_wider_than_a_good_draft_where_text_repeats():
    runs = [
        simulate(world("h100-eagle3", 1, 0.8, lookup=lookup), steps=1000)
        for lookup in (True, False)
    ]
    assert depth_of(usual_mode(runs[0])) == 15 and drafted_of(usual_mode(runs[0])) > 0
    assert runs[0].score > max(0.95, 1.4 * runs[1].score)


def test_auto_drops_the_pass_of_a_dear_draft_where_text_repeats():
    outcome = simulate(world("loses-alone", 1, 0.8), steps=1000)
    assert depth_of(usual_mode(outcome)) >= 7 and drafted_of(usual_mode(outcome)) == 0
    assert outcome.score > 0.9


@pytest.mark.parametrize("requests", [1, 8])
def test_a_server_that_is_off_notices_when_text_begins_to_repeat(requests):
    new = world("loses-alone", requests)
    switch = new.server.switch()
    assert usual_mode(simulate(new, steps=1500, switch=switch)) == 0
    repeating = world("loses-alone", requests, 0.9)
    simulate(repeating, steps=150, switch=switch)
    mode = usual_mode(simulate(repeating, steps=100, switch=switch))
    assert depth_of(mode) > drafted_of(mode)


def test_auto_distrusts_short_matches_where_the_draft_is_better():
    mixed = world("h100-eagle3", 16, 0.3)
    switch = mixed.server.switch()
    simulate(mixed, steps=600, switch=switch)
    assert switch.trust > FIRST_TRUST
    assert switch.counters.lookup_accepted_tokens > 0.2 * switch.counters.accepted_tokens


@pytest.mark.parametrize(
    "name",
    [
        "h100-eagle3",
        "loses-alone",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("b200-gsm8k-dflash", "saturating-773-354")
        ),
    ],
)
def test_lookup_costs_about_one_percent_where_nothing_repeats(name):
    def score(lookup):
        worlds = (world(name, size, seed=size, lookup=lookup) for size in (1, 2, 4, 8, 16, 32))
        return fmean(simulate(each, steps=2500).score for each in worlds)

    assert score(True) / score(False) >= 0.988


def test_requests_that_repeat_their_text_end_sooner():
    def seconds(repeats):
        server = Server(replace(PROFILES["h100-eagle3"], repeats=repeats))
        return serve(server, [Arrival(0, 100, 2000)] * 2).seconds

    assert seconds(0.8) < 0.75 * seconds(0)


def test_the_command_takes_the_share_that_repeats(tmp_path, capsys):
    (tmp_path / "a.csv").write_text(
        "timestamp_s,input_length,output_length\n0,70,2000\n0.1,30,2000\n"
    )
    assert cli.main(["simulate", "--arrivals", str(tmp_path / "a.csv"), "--repeats", "0.8"]) == 0
    output = capsys.readouterr().out
    auto, fixed, *_ = re.findall(r" ([\d,]+\.\d) +\d+\.\d +\d+\.\d", output)
    assert "80% of the text repeats" in output
    assert float(auto.replace(",", "")) > 1.3 * float(fixed.replace(",", ""))
