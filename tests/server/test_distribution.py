"""Sampled tokens follow the target's distribution in every mode. Seeded, so never flaky."""

import pytest

from specdial.control.modes import mode_of
from support import fleet, since, splices
from support.distribution import EVERYONE, PROMPT, REPEATING, REWARDS, exact, fit
from support.runs import OPTS_OUT, assert_switched_cleanly, prompts, wave


@pytest.fixture(params=fleet.EVERY_VERIFIER)
def worker(request):
    return request.param


@pytest.fixture(scope="module")
def expected(tiny):
    return exact(tiny)


@pytest.mark.parametrize("mode", [EVERYONE, 0, "flipping"], ids=["on", "off", "flipping"])
def test_sampled_answers_follow_the_target(tiny, server, worker, mode, expected):
    prompt = PROMPT
    if worker == "lookup":  # It can guess only what the prompt has.
        prompt = [*PROMPT, *max(expected, key=expected.get), *PROMPT]
        expected = exact(tiny, prompt=prompt)
    p_value, accepted = fit(server, mode, expected, prompt)
    assert p_value > 0.001
    assert (accepted > 50) == (mode != 0)


@pytest.mark.skipif(not since("1.0.1"), reason="0.5.23 refuses this draft's smaller vocabulary")
@pytest.mark.parametrize("condition", [None, "by_blocks"])
@pytest.mark.full
def test_with_rejection_sampling_answers_follow_the_target(tiny, expected, condition):
    flags = ["--speculative-use-rejection-sampling", *fleet.LOOKUP]
    with tiny.start("overlap", *flags, condition=condition) as server:
        p_value, accepted = fit(server, "flipping", expected)
        assert p_value > 0.001
        assert accepted > 50
        assert_switched_cleanly(server, wave(prompts(5)), tiny.greedy(wave(prompts(5))))
        # The answers are short, so the draft stops after one guess where lookup is to go on.
        modes = (3, mode_of(3, 1), mode_of(3, 0))
        splices.assert_exact(tiny, server, dict.fromkeys(modes, splices.stale_chances))


@pytest.mark.full
def test_a_biased_verifier_fails_the_test(tiny, expected):
    with tiny.start("overlap", "--speculative-accept-threshold-acc", 0.7) as server:
        assert fit(server, EVERYONE, expected)[0] < 1e-6


def penalised(tiny, worker):
    if worker == "overlap" and not since("1.0.1"):  # as a plain server with overlap counts
        return exact(tiny, (), lambda prefix: (REPEATING[-1], *prefix)[: len(prefix)], REPEATING)
    return exact(tiny, (), lambda prefix: prefix, REPEATING)


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("chain")])
def test_penalised_answers_follow_the_target(tiny, server, worker):
    p_value, accepted = fit(server, EVERYONE, penalised(tiny, worker), REPEATING, **REWARDS)
    assert p_value > 0.001
    assert accepted > 50


@pytest.mark.full
def test_a_verify_that_leaves_its_drafts_uncounted_fails_the_test(tiny):
    server = tiny.start("chain", fault="penalties_of_the_root")
    with server, pytest.raises(AssertionError, match="an answer that the target never gives"):
        fit(server, EVERYONE, penalised(tiny, "chain"), REPEATING, **REWARDS)


@pytest.mark.parametrize("worker", ["overlap"])
def test_answers_that_accept_no_drafts_follow_the_target(server, expected):
    before = server.status()["speculative_steps"]
    assert fit(server, EVERYONE + 1, expected, **OPTS_OUT)[0] > 0.001
    assert server.status()["speculative_steps"] > before
