"""`auto` counts what a draft model must catch up."""

from specdial.control.arrears import CATCH_UP, Arrears
from specdial.control.auto import Planner
from specdial.control.costs import Timing
from specdial.control.plan import AutoPolicy, Plan
from specdial.control.yields import Tally

WIDTHS = {0: 1, 1: 2, 2: 3, 3: 4}


def planner_after(steps, behind, seconds_a_token):
    """Off at a busy server, with steps of 10 ms. Returns it, and the trials that it asked for."""
    planner, trials = Planner(WIDTHS), 0
    planner.behind = behind
    planner.learn([Timing(CATCH_UP, 1000, 0, 1000 * seconds_a_token)], Tally(3), 0)
    for _ in range(steps // 8):
        planner.learn([Timing(0, 1000, 500, 0.01)] * 8, Tally(3), 8)
        trials += planner.plan().trial_mode > 0
    return planner, trials


def test_a_trial_waits_until_its_catching_up_is_paid_for():
    assert planner_after(2000, 0, 1e-4)[1] > 0
    assert planner_after(2000, 100, 1e-4)[1] > 0
    assert planner_after(2000, 100_000, 1e-4)[1] == 0


def test_the_measured_cost_reaches_every_rank():
    plan = planner_after(80, 100, 1e-3)[0].plan()
    assert 90_000 < plan.catch_up < 110_000  # a tenth of a step
    assert Plan.decode(plan.encode()) == plan


def test_it_resumes_only_if_that_saves_more_than_it_costs():
    first = Planner(WIDTHS).plan(explore=False)
    policy = AutoPolicy(first._replace(gains=[200] * len(first.gains), catch_up=10_000))
    assert policy.decode(2).depth
    # 100 steps are left, and half would be saved. A token costs a hundredth of a step.
    assert policy.affords(Arrears(behind=4900, ahead=200, chunk=2048), 2)
    assert not policy.affords(Arrears(behind=5100, ahead=200, chunk=2048), 2)


def test_a_trial_outlasts_the_steps_that_catch_up_for_it():
    off = Planner(WIDTHS).plan(explore=False)._replace(requests=512)
    policy = AutoPolicy(off._replace(trial_mode=2))
    for _ in range(3):
        assert policy.decode(512).depth == 2
        assert policy.affords(Arrears(10**6, 0, 2048), 512)
        policy.put_off_trial()
        policy.follow(off)
    assert [policy.decode(512).depth for _ in range(2)] == [2, 0]
    assert policy.trials == 1
