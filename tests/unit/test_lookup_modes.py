"""Lookup in the switch and the planner, after drops and live changes, and in large batches."""

import itertools
import math
import statistics

import pytest

from specdial.control.costs import Timing
from specdial.control.ledger import PLAIN, Ledger
from specdial.control.load import Load
from specdial.control.lookup_yields import NEVER, Stretch, stretch_of
from specdial.control.modes import FIRST_TRUST, Lookups, depth_of, drafted_of
from specdial.control.plan import NO_TRIAL, range_of
from specdial.control.settings import Settings
from specdial.control.switch import Switch

DEPTHS = (1, 2, 3, 5, 7, 15)
STEPS, PLAIN_STEP = 1200, 0.04
BESIDE_A_DRAFT = Lookups(alone=DEPTHS, wider=DEPTHS)


def auto(lookups, full_depth=7):
    widths = {depth: depth + 1 for depth in (0, *DEPTHS)}
    return Switch(Settings(auto=True), widths, False, lookups=lookups, full_depth=full_depth)


def test_drops_leave_only_modes_that_were_checked_and_have_their_depths():
    checked = set(auto(BESIDE_A_DRAFT).modes)
    for dropped in itertools.combinations(sorted(checked - {0, 7}), 2):
        switch = auto(BESIDE_A_DRAFT)
        for mode in dropped:
            switch.drop(mode)
        needs = {mode: {mode, depth_of(mode), drafted_of(mode)} for mode in checked}
        assert set(switch.modes) == {mode for mode in checked if needs[mode].isdisjoint(dropped)}
        assert switch.decode(Load(1, 1)) in switch.modes


def test_a_threshold_trusts_the_usual_matches_whatever_auto_has_learnt():
    switch = auto(BESIDE_A_DRAFT)
    switch.learner.planner.lookup.trust = NEVER
    switch.plan_again()
    assert switch.trust == NEVER
    switch.change_to(Settings(8))
    assert switch.trust == FIRST_TRUST
    switch.change_to(Settings(auto=True))
    assert switch.trust == NEVER


@pytest.mark.parametrize(
    ("lookups", "full_depth"), [(BESIDE_A_DRAFT, 7), (Lookups(has_draft=False), 15)]
)
def test_auto_expects_nothing_of_lookup_in_a_batch_beyond_its_table(lookups, full_depth):
    """Such steps tell nothing about lookup, so a wrong hope would never be corrected."""

    def modes(rows):
        planner = auto(lookups._replace(requests=rows), full_depth).learner.planner
        planner.lookup.share.value, planner.lookup.trusted.first.value = 0.99, 0.99
        planner.yields.level = 0.05
        planner.learn([], planner.new_tally(), steps=0)
        return [planner.plan(explore=False).modes[range_of(size)] for size in (256, 257)]

    within, beyond = modes(math.inf)
    assert within and beyond
    assert modes(256) == [within, 0]


COPIED, BROKEN, DRAFTED = (24, 3), (24, 2), (1, 3)  # a match's length, and the accepted of 3


@pytest.mark.parametrize(
    ("requests", "stretch"),
    [
        ([COPIED], Stretch.COPYING),
        ([COPIED, COPIED], Stretch.COPYING),
        ([COPIED, BROKEN], Stretch.MIXED),
        ([DRAFTED, COPIED], Stretch.MIXED),
        ([BROKEN], Stretch.NEW),
        ([DRAFTED, BROKEN], Stretch.NEW),
    ],
)
def test_a_batch_copies_while_every_request_accepts_all_of_a_trusted_match(requests, stretch):
    guesses = [(matched, True, True) for matched, _ in requests]
    assert stretch_of(3, FIRST_TRUST, guesses, [count for _, count in requests]) is stretch


def serve_in_stretches(switch, now=None):
    """One request copies for 5 steps in 20, and each verified token costs time.

    Returns the usual depth after a step that copied, and after one that did not.
    """
    depths, copied, now = ([], []), False, now or [0.0]
    for step in range(STEPS):
        mode = switch.decode(Load(1, 1))
        depth = depth_of(mode)
        depths[copied].append(depth)
        seconds = PLAIN_STEP * (1 + 0.15 * depth)
        if switch.learner.timed:
            switch.learner.timings.append(Timing(mode, 1, 200, seconds))
        now[0] += seconds
        switch.ledger.decoded(mode, switch.cause, 1, stretch=switch.stretch)
        copied = step % 20 < 5
        if mode:
            accepted = depth if copied else int(step % 4 == 0)
            guess = (24 if copied else 1, accepted > 0, False)
            switch.verified(mode, [accepted], [guess], switch.trust)
    return statistics.mode(depths[True]), statistics.mode(depths[False])


def test_auto_goes_wide_while_a_request_copies_and_narrow_when_it_stops():
    switch = auto(Lookups(has_draft=False, by_stretch=True), 15)
    copying, new = serve_in_stretches(switch)
    assert copying >= 5 and 0 < new <= 2
    switch.auto.follow(switch.auto.plan._replace(trial_mode=NO_TRIAL))
    assert switch.auto.decode(1).mode == new
    switch.verified(new, [new], [(24, True, False)], switch.trust)
    reason = f"auto expects most from depth {copying} on repeated text"
    assert switch.auto.decode(1) == (copying, reason)
    assert switch.auto.decode(64).mode == switch.auto.plan.modes[range_of(64)] != copying


def test_a_new_request_ends_the_stretch():
    switch = auto(Lookups(has_draft=False, by_stretch=True), 15)
    switch.verified(3, [3], [(24, True, False)])
    assert switch.stretch is Stretch.COPYING
    switch.prefill(Load(0, 1))
    assert switch.stretch is Stretch.MIXED


def test_the_time_saved_is_reckoned_for_the_stretch_that_each_step_ran_in():
    switch, now = auto(Lookups(has_draft=False, by_stretch=True), 15), [0.0]
    switch.ledger = Ledger(switch.ledger.compare, lambda: now[0])
    wide, _ = serve_in_stretches(switch, now)
    plain_seconds = PLAIN_STEP * (STEPS + switch.counters.accepted_tokens)
    assert 0.5 < switch.status()["seconds_saved_over_plain"] / (plain_seconds - now[0]) < 1
    gains = {each: switch.ledger.compare(wide, 1, PLAIN, each) for each in Stretch}
    assert gains[Stretch.COPYING] > 1.4 * gains[Stretch.MIXED] > 1.4 * gains[Stretch.NEW]


def test_without_stretches_auto_keeps_to_its_table():
    switch = auto(Lookups(has_draft=False), 15)
    copying, new = serve_in_stretches(switch)
    assert copying == new
    assert switch.auto.stretch is Stretch.MIXED
