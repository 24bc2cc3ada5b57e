"""What the self-check takes for noise, and what for a fault."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specdial.errors import SpecdialError
from specdial.runtime.selfcheck import long_prompt
from specdial.runtime.selfcheck.comparison import (
    AFTER_ACCEPTING,
    PROMPT_LENGTHS,
    CannotCheck,
    Outcome,
    Path,
    Proof,
    SelfCheck,
    difference,
)
from specdial.runtime.selfcheck.script import Cue, cues, depths_of, drafts

FULL, VOCABULARY = 3, 500


class Step(NamedTuple):
    depth: int
    call: int
    length: int  # of the text so far
    accepted: int  # drafts, in the step before


class Model:
    """Its logits depend on the text alone, but for noise and for what `error` adds in a step."""

    def __init__(self, noise=0.0, error=lambda step: 0.0, accepts=True):
        self.noise, self.error, self.accepts, self.calls = noise, error, accepts, 0
        self.random = torch.Generator().manual_seed(0)

    def run(self, prompts, prefill, steps, edited=False, script=None):
        self.calls += 1
        outcome = Outcome({}, list(prompts), set())
        accepted = [0] * len(prompts)
        for number, depth in enumerate((FULL, *steps)):
            parts = cues(script, number, outcome.texts) if script else [Cue((), 0)] * len(prompts)
            for row, (text, cue) in enumerate(zip(outcome.texts, parts, strict=True)):
                spread = self.noise + self.error(Step(depth, self.calls, len(text), accepted[row]))
                accepted[row] = min(cue.accepts, len(cue.upcoming), depth) * self.accepts
                for _ in range(1 + accepted[row]):
                    seeded = torch.Generator().manual_seed(hash(text) % 2**31)
                    exact = torch.randn(VOCABULARY, generator=seeded)
                    noise = torch.randn(VOCABULARY, generator=self.random)
                    outcome.logits[text] = exact + spread * noise
                    text = (*text, int(exact.argmax()))
                outcome.texts[row] = text
                if accepted[row]:
                    outcome.after_accepting.add(text)
        return outcome


def check_of(model, lengths=PROMPT_LENGTHS):
    config = SimpleNamespace(vocab_size=VOCABULARY, dtype=torch.float32)
    return SelfCheck(model, FULL, lengths, config, SimpleNamespace(world_size=1))


def proved(model, long=0, other_off_step=False):
    """The proof, and the depths that it dropped."""
    proof, dropped = Proof(check_of(model), check_of(model, [long]) if long else None), []
    proof.run(dict.fromkeys((0, 1, 2), 4), False, lambda: other_off_step, dropped.append)
    return proof, dropped


def wrong_at(*depths, by=1.0):
    return lambda step: by * (step.depth in depths)


def test_a_constant_is_no_difference_and_nan_is_the_largest():
    logits = torch.tensor([1.0, 2.0, -math.inf, 4.0])
    assert difference(logits, logits + 8) == pytest.approx(0, abs=1e-6)
    assert difference(logits, logits * 2) == pytest.approx(1)
    assert difference(logits, torch.full((4,), math.nan)) == math.inf


def test_the_tolerance_follows_the_noise():
    small = wrong_at(1, by=0.05)
    assert check_of(Model(0.05, small)).fault(Path(1, 4)) is None
    assert "its logits differ" in check_of(Model(0.0, small)).fault(Path(1, 4))
    assert "its logits differ" in check_of(Model(0.05, wrong_at(1))).fault(Path(1, 4))


def test_one_outlier_is_not_a_fault():
    first_try = 2  # after the reference
    model = Model(error=lambda step: float(step.depth == 1 and step.call == first_try))
    check = check_of(model)
    assert check.fault(Path(1, 4)) is None
    assert len(check.references) == 2


def test_an_error_is_a_fault_of_the_path_that_raised_it():
    model = Model(error=lambda step: 0 / (step.depth - 1))
    assert check_of(model).fault(Path(1, 4)).startswith("it fails with ZeroDivisionError")
    assert check_of(model).fault(Path(2, 4)) is None


def test_a_full_depth_that_gives_nan_leaves_nothing_to_compare_with():
    with pytest.raises(CannotCheck, match="not numbers"):
        check_of(Model(math.nan)).fault(Path(1, 4))


def test_only_the_unsound_depth_is_dropped():
    proof, dropped = proved(Model(error=wrong_at(2)))
    assert dropped == [2]
    assert [each.partition(":")[0] for each in proof.dropped] == ["dropped depth 2"]
    assert proof.unchecked == []


def test_start_up_stops_if_the_other_off_step_is_wrong_too():
    with pytest.raises(SpecdialError, match="no sound way to turn speculation off"):
        proved(Model(error=wrong_at(0)), other_off_step=True)


@pytest.mark.parametrize("error", [0.0, 1.0])
def test_noise_that_would_excuse_unrelated_logits_proves_nothing(error):
    with pytest.raises(CannotCheck, match=r"own logits vary by .* which would hide a fault"):
        check_of(Model(0.3, wrong_at(1, by=error))).fault(Path(1, 4))


@pytest.mark.parametrize("requests", [1, 4])
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_each_path_has_a_step_after_an_accepted_draft(depth, requests):
    model = Model(error=lambda step: float(step.depth == depth and step.accepted > 0))
    assert "its logits differ" in check_of(model).fault(Path(depth, requests))


def test_a_narrower_depth_follows_a_wholly_accepted_draft():
    """As a count of accepted tokens that is clamped to the next step's width would need."""
    model = Model(error=lambda step: float(step.depth == 2 and step.accepted > 2))
    assert proved(model)[1] == [2]


def test_a_draft_that_cannot_catch_up_in_time_is_given_the_prefill():
    class Behind(Model):
        def run(self, prompts, prefill, *more):
            self.accepts = prefill > 0
            return super().run(prompts, prefill, *more)

    assert proved(Behind())[0].unchecked == []
    wrong = Behind(error=lambda step: float(not step.depth and step.accepted > 0))
    assert "its logits differ" in check_of(wrong).fault(Path(0, 4))


def test_it_says_so_if_no_draft_was_accepted():
    proof, dropped = proved(Model(accepts=False))
    assert (proof.unchecked, dropped) == ([AFTER_ACCEPTING], [])


def test_the_long_prompts_noise_excuses_nothing_on_the_short_ones():
    model = Model(error=lambda step: 0.1 if step.length > 50 else 0.1 * (step.depth == 2))
    proof, dropped = proved(model, long=60)
    assert (proof.unchecked, dropped) == ([], [2])


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (lambda step: 0 / (step.length < 50), "its requests fail at the full depth with Zero"),
        (lambda step: 0.5 * (step.length > 50), "the full depth's own logits vary"),
    ],
)
def test_a_long_prompt_that_cannot_be_compared_is_left_out(error, reason):
    proof, dropped = proved(Model(error=error), long=60)
    (unchecked,) = proof.unchecked
    assert unchecked.startswith(f"a prompt of 60 tokens, since {reason}")
    assert dropped == proof.dropped == []


def test_a_long_prompt_that_runs_out_of_memory_blames_no_path():
    def error(step):
        if step.length > 50 and not step.depth:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 0.0

    proof, dropped = proved(Model(error=error), long=60)
    assert proof.unchecked == ["a prompt of 60 tokens, since it runs out of memory"]
    assert dropped == proof.dropped == []


@pytest.mark.parametrize(
    ("window", "config", "page", "room", "length"),
    [
        (None, {}, 1, 9000, 0),
        (-1, {}, 1, 9000, 0),
        (None, {}, 4, 9000, 0),
        (None, {}, 64, 9000, 63),
        (127, {}, 1, 9000, 162),
        (127, {}, 64, 9000, 191),
        (127, {}, 1, 140, 140),
        (127, {}, 1, 127, 0),
        (None, {"index_topk": 2048}, 64, 9000, 4159),
        (None, {"index_topk": 2048}, 64, 3000, 2943),
        (128, {"index_topk": 512, "compress_ratios": [0, 4, 128]}, 256, 9000, 4351),
        (32768, {}, 1, 100_000, 0),
    ],
)
def test_the_long_prompts_length(window, config, page, room, length):
    edges = long_prompt.edges(window, SimpleNamespace(**config), page, context=131072)
    assert long_prompt.length(edges, page, room) == length


def test_a_window_as_long_as_the_context_is_no_edge():
    assert long_prompt.edges(4095, SimpleNamespace(), 1, context=4096) == []


@given(st.integers(0, 300), st.integers(0, 300), st.sampled_from([1, 4, 64]), st.integers(-9, 900))
def test_the_long_prompt_fits_and_ends_before_a_pages_edge(window, kept, page, room):
    edges = long_prompt.edges(window, SimpleNamespace(index_topk=kept), page, context=1024)
    length = long_prompt.length(edges, page, room)
    assert length == 0 or (0 < length <= room and (length + 1) % page == 0)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=12), st.integers(0, 5))
def test_a_tree_of_drafts_is_right_for_as_long_as_its_cue_says(choices, accepts):
    parents = [choice % node for node, choice in enumerate(choices, start=1)]
    upcoming, depths = (3, 1, 4, 1, 2, 0), depths_of(parents)
    tokens = drafts(Cue(upcoming, accepts), parents, vocabulary=10)
    right = [node for node, t in enumerate(tokens, 1) if upcoming[depths[node] - 1 :][:1] == (t,)]
    assert len(right) == min(accepts, max(depths))
    assert [parents[node - 1] for node in right] == [0, *right][:-1]
