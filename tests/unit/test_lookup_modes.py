"""Lookup in the switch and the planner, after drops and live changes, and in large batches."""

import itertools
import math

import pytest

from specdial.control.load import Load
from specdial.control.lookup_yields import NEVER
from specdial.control.modes import FIRST_TRUST, Lookups, depth_of, drafted_of
from specdial.control.plan import range_of
from specdial.control.settings import Settings
from specdial.control.switch import Switch

DEPTHS = (1, 2, 3, 5, 7, 15)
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
