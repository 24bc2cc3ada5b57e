"""The exact distribution of the tiny target's short answers, and a test of samples against it."""

from collections import Counter

from scipy import stats

from support.runs import Flip, Request, prompts, run

PROMPT, LENGTH, SAMPLES, EVERYONE = prompts(1, seed=5, longest=6)[0], 4, 750, 250
# Both filters cut at some positions, so their order matters too.
TEMPERATURE, TOP_K, TOP_P = 1.3, 4, 0.6
# Answers this short repeat no token by themselves, so a positive penalty would change nothing.
REWARDS = {"frequency_penalty": -2.0, "presence_penalty": -2.0}
REPEATING = prompts(1, seed=8, longest=6)[0]  # with those, its answers often repeat a draft


def exact(models, prefix=(), counted=lambda prefix: (), prompt=PROMPT):
    """The probability of each answer. Top-k and top-p both look at the whole distribution.

    `counted` gives the tokens that are penalised after a prefix.
    """
    if len(prefix) == LENGTH:
        return {prefix: 1.0}
    logits = models.logits([*prompt, *prefix])[-1].double()
    for token, count in Counter(counted(prefix)).items():
        logits[token] -= REWARDS["frequency_penalty"] * count + REWARDS["presence_penalty"]
    probs, tokens = (logits / TEMPERATURE).softmax(-1).topk(TOP_K)
    probs = probs[probs.cumsum(0) - probs < TOP_P]
    return {
        answer: float(prob / probs.sum()) * rest
        for prob, token in zip(probs, tokens.tolist(), strict=False)
        for answer, rest in exact(models, (*prefix, token), counted, prompt).items()
    }


def fit(server, mode, expected, prompt=PROMPT, samples=SAMPLES, **more):
    """The p-value of a chi-squared test, and the drafts accepted. Rare answers share a cell."""
    server.probe("seed", 0)
    sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P, **more}
    batch = [Request(prompt, LENGTH, sampling=sampling)] * EVERYONE
    if "custom_params" in more:  # or else the batch would run off
        batch.append(Request(PROMPT, 3 * LENGTH))
    flips = [Flip(0.7, seed) if mode == "flipping" else mode for seed in range(samples // EVERYONE)]
    flush = server.status()["worker"] != "NGRAMWorker"  # its drafts are earlier answers
    runs = [run(server, batch, threshold, flush=flush) for threshold in flips]
    counts = Counter(tuple(tokens) for result in runs for tokens in result.tokens[:EVERYONE])
    assert counts.keys() <= expected.keys(), "an answer that the target never gives"
    common = [answer for answer, prob in expected.items() if prob * samples >= 8]
    seen, wanted = [counts[a] for a in common], [expected[a] * samples for a in common]
    seen, wanted = [*seen, samples - sum(seen)], [*wanted, samples - sum(wanted)]
    assert len(common) > 10 * samples / SAMPLES
    return stats.chisquare(seen, wanted).pvalue, sum(result.accepted for result in runs)
