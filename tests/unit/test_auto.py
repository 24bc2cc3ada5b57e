"""Schedules and `auto`, with neither torch nor SGLang."""

import functools
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdial.control.auto import Planner
from specdial.control.costs import Timing
from specdial.control.learner import Learner
from specdial.control.load import Load
from specdial.control.plan import AutoPolicy, Plan
from specdial.control.policy import SchedulePolicy
from specdial.control.settings import (
    SCHEDULE,
    THRESHOLD,
    Settings,
    SettingsError,
    format_schedule,
    parse_schedule,
)
from specdial.control.switch import Switch
from specdial.tools.simulation.engine import World, recovery_steps, simulate
from specdial.tools.simulation.profiles import PROFILES
from specdial.tools.simulation.traces import LOADS
from support.live import update

WIDTHS = {0: 1, 1: 2, 2: 3, 3: 4}
QUICK = ("saturating-773-354", "loses-alone")
PROFILE_NAMES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in PROFILES
]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (" 4:5, 16:3 ,inf:1,", "4:5,16:3,inf:1"),
        (963, "16:3"),
        ({4: 5, 16: 3}, "4:5,16:3"),
        ("{'4': 5, 'inf': 1}", "4:5,inf:1"),
    ],
)
def test_a_schedule_reads_the_same_from_every_source(value, text):
    assert format_schedule(parse_schedule(value)) == text


@pytest.mark.parametrize("value", ["16:3,4:5", "4:5,4:3", "0:3", "4", "4:-1", "", "inf:1,8:2"])
def test_a_bad_schedule_is_refused_with_an_example(value):
    with pytest.raises(SettingsError, match="Write it like 4:3,16:2,32:1"):
        parse_schedule(value)


def test_a_schedule_excludes_a_threshold():
    with pytest.raises(SettingsError, match="excludes"):
        Settings.parse({SCHEDULE: "4:3", THRESHOLD: 8})


def test_bounds_are_inclusive_and_above_the_last_is_off():
    policy = SchedulePolicy(parse_schedule("4:5,16:3,32:1"))
    assert [policy.decode(n).depth for n in (1, 4, 5, 16, 32, 33)] == [5, 5, 3, 3, 1, 0]
    assert SchedulePolicy(parse_schedule("inf:1")).decode(9999).depth == 1


def test_with_no_data_auto_speculates_when_quiet_and_not_when_busy():
    policy = AutoPolicy(Planner(WIDTHS).plan())
    assert policy.decode(1).depth > 0
    assert policy.decode(512).depth == 0


@pytest.mark.parametrize("dropped", [False, True])
def test_with_no_data_auto_verifies_more_of_a_block_than_of_a_chain(dropped):
    def first_depth(drafts_a_block):
        widths = {depth: depth + 1 for depth in Settings(auto=True).depths(15)}
        switch = Switch(Settings(auto=True), widths, graphs=False, drafts_a_block=drafts_a_block)
        if dropped:  # as after a failed self-check, which makes a new planner
            switch.drop(2)
        return switch.decode(Load(1, 1))

    assert first_depth(drafts_a_block=False) == 3
    assert first_depth(drafts_a_block=True) >= 8


@pytest.mark.parametrize("name", ["b200-gsm8k-dflash", "b200-alpaca-dflash"])
def test_on_a_quiet_server_a_block_is_near_the_oracle_from_the_first_steps(name):
    worlds = (World(PROFILES[name], lambda _: 1, seed=seed) for seed in range(4))
    assert sum(simulate(world, steps=200).score for world in worlds) / 4 >= 0.98


@given(st.sampled_from([1, 5, 48, 100, math.inf]), st.integers(1, 2000), st.floats(0.05, 0.95))
def test_the_learnt_schedule_decides_as_auto_does(ceiling, requests, acceptance):
    planner = Planner(WIDTHS, ceiling)
    planner.yields.level = acceptance
    planner.timed, planner.busiest = [9] * len(planner.timed), 2000
    planner._estimate()
    auto = AutoPolicy(Plan.decode(planner.plan(explore=False).encode()), ceiling)
    pasted = SchedulePolicy(parse_schedule(format_schedule(auto.schedule())))
    assert pasted.decode(requests).depth == auto.decode(requests).depth


@pytest.mark.slow
@pytest.mark.parametrize("name", PROFILE_NAMES)
@pytest.mark.parametrize("load", LOADS)
def test_auto_comes_near_the_oracle(name, load):
    profile = PROFILES[name]
    outcomes = [
        simulate(World(profile, LOADS[load](profile, seed), seed=seed)) for seed in range(3)
    ]
    assert sum(outcome.score for outcome in outcomes) / 3 >= 0.97
    assert all(0 < outcome.trial_seconds <= 0.02 * outcome.seconds for outcome in outcomes)


@pytest.mark.parametrize(
    ("name", "requests"),
    [("h100-eagle3", 1), ("h100-eagle3", 16), ("saturating-773-354", 1), ("saturating-773-354", 4)],
)
def test_auto_recovers_when_acceptance_drops_and_when_it_returns(name, requests):
    steps = recovery_steps(PROFILES[name], requests, noise=0.2, seed=6)
    assert 0 < max(steps) <= 500  # with none, the best depth would never have changed


@pytest.mark.parametrize("seed", [1, 17, 33])
def test_lucky_timings_do_not_keep_a_useless_draft_running(seed):
    assert max(recovery_steps(PROFILES["saturating-773-354"], 1, noise=0.2, seed=seed)) <= 500


def plans_in(steps, learner, policy, requests, seconds):
    plans = 0
    for _ in range(steps):
        before = policy.plan
        learner.before_step(policy, requests=requests)
        plans += policy.plan is not before
        depth = policy.decode(requests).depth
        if learner.timed:
            learner.timings.append(Timing(depth, requests, 256, seconds * (1 + depth)))
    return plans


@pytest.mark.parametrize(
    ("seconds", "least", "most", "moved"), [(0.005, 30, 70, 2), (0.5, 500, 500, 4)]
)
def test_fast_steps_are_planned_for_less_often_until_the_load_moves(seconds, least, most, moved):
    learner = Learner(Planner(WIDTHS))
    policy = AutoPolicy(learner.planner.plan())
    plans_in(1000, learner, policy, 64, seconds)
    assert least <= plans_in(2000, learner, policy, 64, seconds) <= most
    assert plans_in(16, learner, policy, 2, seconds) == moved


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("changed_at", range(70, 140, 9))
def test_ranks_share_plans_on_the_same_steps_though_only_one_has_metrics(changed_at, timed):
    ranks = [Switch(Settings(8), WIDTHS, graphs=False, watched=each) for each in (True, False)]
    plans, shared_at = [], ([], [])

    def share(rank, plan):
        shared_at[rank].append(step)
        plans.extend([plan] * (rank == 0))
        return plans[-1]

    for rank, switch in enumerate(ranks):
        switch.learner.share = functools.partial(share, rank)
    for step in range(400):
        for switch in ranks:
            if step == changed_at:
                update(switch, {THRESHOLD: "auto"})
            depth = switch.decode(Load(4, 4))
            if timed and switch.measuring and switch.learner.timed:
                switch.learner.timings.append(Timing(depth, 4, 256, 0.005))
    assert shared_at[0] == shared_at[1]
    assert shared_at[0]


def test_a_trial_that_the_load_left_behind_costs_nothing():
    learner = Learner(Planner(WIDTHS))
    policy, ordered = AutoPolicy(learner.planner.plan()), 0
    for _ in range(800):
        learner.timings.append(Timing(policy.decode(32).depth, 1, 256, 0.01))  # planned for 1
        learner.before_step(policy)
        ordered += policy.plan.trial_mode >= 0
    assert policy.trials == 0
    assert ordered > 700  # or credit would have run out after a few


def test_policies_and_the_simulator_need_neither_torch_nor_sglang():
    code = "import sys, specdial.tools.simulation.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "sglang"} & set(modules)
