"""Lookup in the switch and the planner, after drops and live changes, and in large batches."""

import itertools

from specdial.control.lookup_yields import NEVER
from specdial.control.modes import FIRST_TRUST, Lookups, depth_of, drafted_of
from specdial.control.settings import Settings
from specdial.control.switch import Load, Switch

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
