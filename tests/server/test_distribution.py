"""Sampled tokens follow the target's distribution in every mode. Seeded, so never flaky."""

from collections import Counter

import pytest
from scipy import stats

from support import fleet
from support.runs import Flip, Request, prompts, run

pytestmark = pytest.mark.proof
PROMPT, LENGTH, SAMPLES, EVERYONE = prompts(1, seed=5, longest=6)[0], 4, 750, 250
# Both filters cut at some positions, so their order matters too.
TEMPERATURE, TOP_K, TOP_P = 1.3, 4, 0.6


def exact(models, prefix=()):
    """The probability of each answer. Top-k and top-p both look at the whole distribution."""
    if len(prefix) == LENGTH:
        return {prefix: 1.0}
    probs, tokens = (
        (models.logits([*PROMPT, *prefix])[-1].double() / TEMPERATURE).softmax(-1).topk(TOP_K)
    )
    probs = probs[probs.cumsum(0) - probs < TOP_P]
    return {
        answer: float(prob / probs.sum()) * rest
        for prob, token in zip(probs, tokens.tolist(), strict=False)
        for answer, rest in exact(models, (*prefix, token)).items()
    }


@pytest.fixture(params=fleet.EVERY_METHOD)
def worker(request):
    return request.param


@pytest.fixture(scope="module")
def expected(tiny):
    return exact(tiny)


def fit(server, mode, expected):
    """The p-value of a chi-squared test, and the drafts accepted. Rare answers share a cell."""
    server.probe("seed", 0)
    sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
    batch = [Request(PROMPT, LENGTH, sampling=sampling)] * EVERYONE
    flips = [Flip(0.7, seed) if mode == "flipping" else mode for seed in range(SAMPLES // EVERYONE)]
    flush = server.status()["worker"] != "NGRAMWorker"  # its drafts are earlier answers
    runs = [run(server, batch, threshold, flush=flush) for threshold in flips]
    counts = Counter(tuple(tokens) for result in runs for tokens in result.tokens)
    assert counts.keys() <= expected.keys()
    common = [answer for answer, prob in expected.items() if prob * SAMPLES >= 8]
    seen, wanted = [counts[a] for a in common], [expected[a] * SAMPLES for a in common]
    seen, wanted = [*seen, SAMPLES - sum(seen)], [*wanted, SAMPLES - sum(wanted)]
    assert len(common) > 10
    return stats.chisquare(seen, wanted).pvalue, sum(result.accepted for result in runs)


@pytest.mark.parametrize("mode", [EVERYONE, 0, "flipping"], ids=["on", "off", "flipping"])
def test_sampled_answers_follow_the_target(server, mode, expected):
    p_value, accepted = fit(server, mode, expected)
    assert p_value > 0.001
    assert (accepted > 50) == (mode != 0)


def test_a_biased_verifier_fails_the_test(tiny, expected):
    with tiny.start("overlap", "--speculative-accept-threshold-acc", 0.7) as server:
        assert fit(server, EVERYONE, expected)[0] < 1e-6
