"""How far each of `auto`'s depths reaches, and what it says of loads and ceilings."""

from statistics import median

import pytest

from specdial.control.auto import Planner
from specdial.control.costs import Timing
from specdial.control.load import Load
from specdial.control.plan import AutoPolicy
from specdial.control.reach import Reach
from specdial.control.settings import THRESHOLD, Settings, SettingsError, format_schedule
from specdial.control.switch import Switch
from specdial.control.yields import Tally
from specdial.runtime import load
from specdial.tools.simulation import server
from specdial.tools.simulation.engine import World, simulate
from specdial.tools.simulation.profiles import PROFILES
from support.live import update

WIDTHS = {depth: depth + 1 for depth in (0, 1, 2, 3, 5, 7)}


@pytest.mark.parametrize(
    ("name", "requests"), [("h100-eagle3", 64), ("mixture-of-experts", 512), ("h100-eagle", 512)]
)
def test_auto_is_near_the_best_depth_far_above_48(name, requests):
    world = World(PROFILES[name], lambda _: requests)
    assert simulate(world, steps=3000).score >= 0.97 * world.best_depth_score()


def test_a_depth_stays_within_its_limit_and_the_status_names_it(caplog):
    reach = Reach({1: 100, 2: 20, 3: 20, 5: 20, 7: 20}, {})
    switch = Switch(Settings(auto=True), WIDTHS, graphs=True, reach=reach, logs=True)
    world = World(PROFILES["mixture-of-experts"], lambda _: 64)
    assert {depth for depth, _, _ in simulate(world, steps=600, switch=switch).steps} == {0, 1}
    assert switch.status()["held_back"].endswith("takes 20 requests")
    assert caplog.text.count("specdial: auto expects more from depth") == 1
    switch.decode(Load(2, 2))
    assert switch.status()["held_back"] is None
    with pytest.raises(SettingsError, match="Depth 7 can take up to 20 requests"):
        update(switch, {THRESHOLD: 21})


def test_a_short_step_does_not_go_without_a_graph():
    def depth(launch_seconds):
        reach = Reach({}, dict.fromkeys((1, 2, 3, 5, 7), 2), launch_seconds)
        return AutoPolicy(Planner(WIDTHS, reach=reach).plan(explore=False)).decode(4).depth

    assert depth(0.001) > depth(1) == 0


@pytest.mark.parametrize(("launch_seconds", "graphless"), [(0.016, True), (0.05, False)])
def test_auto_learns_whether_a_step_can_do_without_a_graph(monkeypatch, launch_seconds, graphless):
    monkeypatch.setattr(server, "LAUNCH_SECONDS", launch_seconds)
    world = World(PROFILES["b200-gsm8k-dflash"], lambda _: 56, noise=0.05)
    assert not world.server.padded(5, 56) and world.server.padded(3, 56)
    depth = median(mode for mode, _, _ in simulate(world, steps=1000).steps)
    assert depth >= 5 if graphless else depth == 3


def test_the_schedule_covers_only_the_loads_that_were_measured():
    planner = Planner(WIDTHS)
    assert AutoPolicy(planner.plan()).schedule() == ()
    for requests in (2, 9):
        planner.learn([Timing(3, requests, 256, 0.01)] * 8, Tally(7), 8)
        policy = AutoPolicy(planner.plan(explore=False))
        ending = f"{requests}:{policy.decode(requests).depth}"
        assert format_schedule(policy.schedule()).endswith(ending)


def test_requests_that_accept_no_drafts_count_as_one_token():
    def depth(declining):
        planner, tally = Planner(WIDTHS), Tally(7)
        tally.count(8, declining)
        planner.learn([], tally, 1)
        return AutoPolicy(planner.plan(explore=False)).decode(8).depth

    assert depth(0) > depth(7) == 0


@pytest.mark.parametrize(("other", "depth"), [(Load(0, 0), 0), (Load(1, 1), 7)])
def test_dp_ranks_run_off_only_if_no_rank_takes_drafts(other, depth):
    _, agreed = load.unpack([load.pack(3, Load(3, 3, declining=3)), load.pack(1, other)])
    assert Switch(Settings(8), WIDTHS, graphs=False).decode(agreed) == depth
