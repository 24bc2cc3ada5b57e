"""Decode time by depth and reason, the time saved, and what a live change leaves behind."""

import logging

import pytest

from specdial.control import spelling
from specdial.control.acceptance import RECENT, RecentLength
from specdial.control.arrears import Arrears
from specdial.control.costs import Timing
from specdial.control.ledger import ALWAYS_ON, AT_ANY_DEPTH, ONLY_OFF, PLAIN, Ledger, Spent
from specdial.control.load import HIDDEN_STATES, Load
from specdial.control.settings import RESUME, SCHEDULE, THRESHOLD, Settings, SettingsError
from specdial.control.spelling import check_spelling
from specdial.control.switch import Switch
from support.live import update

WIDTHS = {0: 1, 1: 2, 2: 3, 3: 4}


class Books(Ledger):
    """On a clock that the test moves."""

    def __init__(self, compare=lambda *_: None):
        self.time = 0.0
        super().__init__(compare, lambda: self.time)

    def step(self, seconds, depth=0, reason="threshold", requests=1, behind_prefill=False, got=()):
        self.launched()
        self.time += seconds
        self.decoded(depth, reason, requests, behind_prefill, got)


def test_steps_and_seconds_go_by_depth_and_reason():
    books = Books()
    for requests in (1, 2):
        books.step(0.5, 3, "auto", requests)
    books.step(0.125, 0, "trial")
    books.settle()
    assert books.spent == {(3, "auto"): Spent(2, 1.0), (0, "trial"): Spent(1, 0.125)}


def test_the_schedulers_work_between_steps_counts_but_no_prefill_or_pause_does():
    books = Books()
    books.time += 0.2
    books.prefilled()
    books.step(0.01)
    books.time += 0.002
    books.step(0.01)
    books.step(5, behind_prefill=True)  # timed as the one before it
    books.time += 60
    books.step(0.01)
    assert books.status()["decode_seconds"] == 0.044


def test_time_saved_is_the_rivals_time_less_our_own():
    ratios = {(3, PLAIN): 2.0, (3, ALWAYS_ON): 1.0, (0, PLAIN): 1.0, (0, ALWAYS_ON): 1.5}
    books = Books(lambda depth, requests, rival, _: 0.75 if requests > 8 else ratios[depth, rival])
    books.step(10, 3)
    books.step(4, 0)
    books.step(100, 0, "unverifiable")
    books.step(2, 3, requests=9)
    status = books.status()
    found = {each.rival: (each.saved, each.lost, each.compared) for each in books.savings}
    assert found == {PLAIN: (10, 0.5, 16), ALWAYS_ON: (2, 0.5, 16)}
    assert (status["seconds_saved_over_plain"], status["seconds_saved_over_always_on"]) == (
        9.5,
        1.5,
    )


def serve(switch, requests, steps):
    """A machine on which each draft token costs a tenth of a step, and all are accepted."""
    books = switch.ledger = (
        switch.ledger if isinstance(switch.ledger, Books) else Books(switch.ledger.compare)
    )
    for _ in range(steps):
        depth = switch.decode(Load(requests, requests))
        seconds = 0.01 * (1 + depth / 10)
        if switch.measuring and switch.learner.timed:
            switch.learner.timings.append(Timing(depth, requests, 256, seconds))
        if depth:
            switch.verified(depth, [depth] * requests)
        books.step(seconds, depth, switch.cause, requests, got=[depth] * requests if depth else ())
    return switch.status()


def test_the_estimate_is_near_the_truth_once_both_modes_have_run():
    switch = Switch(Settings(8), WIDTHS, graphs=False, watched=True)
    never_off = serve(switch, 4, 200)
    assert never_off["seconds_saved_over_plain"] is None
    assert never_off["seconds_saved_over_always_on"] == 0
    update(switch, {THRESHOLD: 0})
    off = serve(switch, 4, 200)
    assert off["seconds_saved_over_always_on"] == pytest.approx(200 * (0.013 / 4 - 0.01), rel=0.1)
    update(switch, {THRESHOLD: 8})
    on = serve(switch, 4, 200)
    # The steps from before plain decoding was timed count too.
    assert on["seconds_saved_over_plain"] == pytest.approx(400 * (4 * 0.01 - 0.013), rel=0.1)
    assert on["estimated_gain"] == pytest.approx(4 * 0.01 / 0.013, rel=0.1)


@pytest.mark.parametrize("plain_steps", [0, 1])
def test_no_gain_is_given_until_plain_decoding_has_been_timed(plain_steps):
    switch = Switch(Settings(8), WIDTHS, graphs=False, watched=True)
    serve(switch, 9, plain_steps)  # A depth's first step only warms up.
    status = serve(switch, 4, 200)
    assert status["depth"] == 3
    assert status["estimated_gain"] is status["seconds_saved_over_plain"] is None


def test_autos_reason_gives_no_gain_until_it_has_timed_both():
    switch = Switch(Settings(auto=True), WIDTHS, graphs=False)
    assert serve(switch, 2, 1)["reason"].startswith("auto expects most from depth")
    reasons = {serve(switch, 2, 10)["reason"] for _ in range(40)}
    assert any("x plain from depth 3" in reason for reason in reasons)


def test_a_new_setting_shows_no_step_of_the_old_one():
    switch = Switch(Settings(8), WIDTHS, graphs=False, watched=True)
    serve(switch, 9, 50)
    assert serve(switch, 4, 50)["estimated_gain"] > 1
    update(switch, {THRESHOLD: 0})
    status = switch.status()
    assert (status["speculating"], status["depth"], status["requests"]) == (False, 0, 0)
    assert status["estimated_gain"] is None
    assert status["reason"] == "no decode step since the setting changed"
    assert serve(switch, 4, 1)["switches"] == status["switches"] + 1


def test_steps_that_bench_forced_count_as_no_saving_or_loss():
    switch = Switch(Settings(8), WIDTHS, graphs=False, watched=True)
    serve(switch, 9, 50)
    before = serve(switch, 4, 50)
    for threshold in (0, 8):
        switch.change_to(Settings(threshold), benched=True)
        after = serve(switch, 4, 100)
    for name in ("seconds_saved_over_plain", "seconds_saved_over_always_on"):
        assert after[name] == before[name] != 0
    assert switch.ledger.spent[0, "bench"].steps == switch.ledger.spent[3, "bench"].steps == 100
    update(switch, {THRESHOLD: 8})
    assert serve(switch, 4, 50)["seconds_saved_over_plain"] > after["seconds_saved_over_plain"]


def test_a_server_that_measures_nothing_claims_no_saving():
    status = serve(Switch(Settings(8), WIDTHS, graphs=False), 4, 10)
    assert status["decode_seconds"] == 0.13
    assert status["seconds_saved_over_plain"] is status["seconds_saved_over_always_on"] is None


def test_every_reason_is_given_and_none_outlasts_its_step():
    seen = set()

    def cause(switch, load, arrears=None):
        switch.decode(load, arrears)
        seen.add(switch.cause)
        return switch.cause

    switch, quiet = Switch(Settings(8), WIDTHS, graphs=True), Load(2, 2)
    for load, arrears, expected in [
        (Load(2, 2, HIDDEN_STATES), None, "unverifiable"),
        (Load(2, 2, declining=2), None, "declined"),
        (quiet, lambda: Arrears(500, 500, 100), "catch_up"),
    ]:
        assert cause(switch, quiet) == "threshold"
        assert (cause(switch, load, arrears), switch.decision.depth) == (expected, 0)
    switch.change_to(Settings(8), benched=True)
    assert cause(switch, quiet) == "bench"
    update(switch, {SCHEDULE: "4:2"})
    assert cause(switch, quiet) == "schedule"
    update(switch, {THRESHOLD: "auto"})
    assert cause(switch, Load(49, 49)) == "ceiling"
    serve(switch, 2, 300)
    reasons = {reason for _, reason in switch.ledger.spent}
    assert reasons == {"auto", "trial"}
    assert seen | reasons == {*AT_ANY_DEPTH, *ONLY_OFF}


def test_the_last_step_of_an_answer_does_not_make_the_accept_length():
    length = RecentLength()
    assert length.at(0, 0) == 0
    assert length.at(40, 60) == 2.5
    assert length.at(41, 60) == length.at(41, 60) == pytest.approx(2.46, abs=0.01)
    assert length.at(41 + RECENT, 60) == 1  # but it does follow a draft that has gone wrong


def test_a_live_change_logs_the_old_and_the_new_value(caplog):
    switch = Switch(Settings(8, resume=4), WIDTHS, graphs=False, logs=True)
    with caplog.at_level(logging.INFO, "specdial"):
        update(switch, {SCHEDULE: "4:3,16:1"})
    assert caplog.messages == [
        "specdial: the setting changed from threshold 8, resume threshold 4 to schedule 4:3,16:1."
    ]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("speculative_disable_batch_treshold", THRESHOLD),
        ("speculative_disable_threshold", THRESHOLD),
        ("speculative_batch_threshold", THRESHOLD),
        ("speculativ_disable_batch_threshold", THRESHOLD),
        ("--speculative-disable-batch-threshold", THRESHOLD),
        ("SPECULATIVE_DISABLE_BATCH_THRESHOLD ", THRESHOLD),
        ("speculative_disable_by_batch_size", THRESHOLD),
        ("threshold", THRESHOLD),
        ("speculative_resume_threshold", RESUME),
        ("resume_batch_threshold", RESUME),
        ("speculative_schedule", SCHEDULE),
        ("spec_batch_shedule", SCHEDULE),
    ],
)
def test_a_misspelt_key_is_told_what_was_meant(key, meant):
    with pytest.raises(SettingsError, match=f"Did you mean {meant}\\?"):
        check_spelling([key])


@pytest.mark.parametrize("key", ["speculative_auto_state", "speculative_skip_self_check"])
def test_a_key_of_ours_that_is_only_for_start_up_is_refused(key):
    with pytest.raises(SettingsError, match=r"while serving\. Restart with --spec"):
        check_spelling([key])


def test_a_key_of_sglangs_that_ends_like_ours_is_left_to_sglang():
    assert spelling.meant("gc_threshold") is None
    assert spelling.meant("treshold") == THRESHOLD
