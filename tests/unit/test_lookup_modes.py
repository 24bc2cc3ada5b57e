"""Lookup in the switch and the planner, after drops and live changes, and in large batches."""

import itertools
import math
import random
import statistics

import pytest

from specdial.control.costs import Timing
from specdial.control.ledger import Ledger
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


def serve_in_stretches(switch):
    """One request copies for 5 steps in 20, and each verified token costs time.

    Returns the usual depth after a step that copied, and after one that did not.
    """
    depths, copied = ([], []), False
    for step in range(STEPS):
        mode = switch.decode(Load(1, 1))
        depth = depth_of(mode)
        depths[copied].append(depth)
        seconds = PLAIN_STEP * (1 + 0.15 * depth)
        if switch.learner.timed:
            switch.learner.timings.append(Timing(mode, 1, 200, seconds))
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


@pytest.mark.parametrize(
    "event",
    [
        lambda switch: switch.prefill(Load(0, 1)),
        lambda switch: [switch.change_to(each) for each in (Settings(8), Settings(auto=True))],
    ],
    ids=["a new request", "a spell under a threshold"],
)
def test_what_ends_a_stretch(event):
    switch = auto(Lookups(has_draft=False, by_stretch=True), 15)
    switch.verified(3, [3], [(24, True, False)])
    assert switch.auto.stretch is Stretch.COPYING
    event(switch)
    assert switch.auto.stretch is Stretch.MIXED


def test_the_last_steps_gain_is_for_the_text_that_it_was_chosen_for():
    switch = auto(Lookups(has_draft=False, by_stretch=True), 15)
    serve_in_stretches(switch)
    switch.auto.follow(switch.auto.plan._replace(trial_mode=NO_TRIAL))
    switch.verified(3, [3], [(24, True, False)], switch.trust)
    wide = switch.decode(Load(1, 1))
    gain = switch.estimated_gain()
    assert gain > 1.4 * switch.learner.planner.gain(wide, 1)
    switch.verified(wide, [0], [(24, False, False)], switch.trust)
    assert switch.estimated_gain() == gain


def seconds_to_write(switch, copied):
    """`copied` says of each token whether lookup guesses it."""
    now, written = 0.0, 24
    switch.ledger = Ledger(switch.ledger.compare, lambda: now)
    while written < len(copied):
        mode = switch.decode(Load(1, 1))
        seconds = PLAIN_STEP * (1 + 0.1 * mode)
        if switch.learner.timed:
            switch.learner.timings.append(Timing(mode, 1, 200, seconds))
        now += seconds
        accepted = [*copied[written : written + mode], False].index(False)
        matched = [*reversed(copied[written - 24 : written]), False].index(False)
        switch.ledger.decoded(mode, switch.cause, 1, accepted=[accepted] if mode else ())
        if mode:
            switch.verified(mode, [accepted], [(matched, copied[written], False)], switch.trust)
        written += 1 + accepted
    return now


@pytest.mark.parametrize(("repeated", "new"), [(120, 60), (40, 120), (24, 4)])
def test_the_time_saved_is_near_the_truth_where_text_repeats_in_stretches(repeated, new):
    rng, copied = random.Random(1), []
    while len(copied) < 3000:
        copied += [True] * rng.randint(1, repeated)
        copied += [rng.random() < 0.2 for _ in range(rng.randint(1, new))]
    switch = auto(Lookups(has_draft=False, by_stretch=True), 15)
    switch.threshold_depth, switch.watched = 5, True
    seconds = []
    for settings in (Settings(0), Settings(8), Settings(auto=True)):
        switch.change_to(settings)
        seconds.append(seconds_to_write(switch, copied))
    plain, always_on, own = seconds
    status = switch.status()
    assert own + status["seconds_saved_over_plain"] == pytest.approx(plain, rel=0.02)
    assert own + status["seconds_saved_over_always_on"] == pytest.approx(always_on, rel=0.2)
    assert status["seconds_saved_over_always_on"] > 0


def test_without_stretches_auto_keeps_to_its_table():
    switch = auto(Lookups(has_draft=False), 15)
    copying, new = serve_in_stretches(switch)
    assert copying == new
    assert switch.auto.stretch is Stretch.MIXED
