"""Penalised, seeded and opted-out requests, beside an ordinary one and across the threshold."""

import math
from typing import Any, NamedTuple

from specdial.operating.client import Client, greedy
from specdial.tools.gpucheck import measure
from specdial.tools.gpucheck.measure import Step, Tokens
from specdial.tools.gpucheck.report import Finding
from specdial.tools.server import Server

TOKENS = 24
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3}
# So hot that the seed alone picks among the best few. Rounding can then only swap close tokens.
SEEDED = {"temperature": 1000.0, "top_k": 3}
ACCEPTED = ("spec_num_correct_drafts", "spec_accept_token_num")  # The second is 0.5.9's name.


class Kind(NamedTuple):
    name: str
    sampling: list[dict[str, Any]]  # It has an entry for each request.
    takes_drafts: bool


class Served(NamedTuple):
    kind: Kind
    outputs: Tokens  # The last is the ordinary request's.
    accepted: list[int]
    steps: list[Step]


def penalised(ids: Tokens) -> Kind:
    """A large vocabulary seldom repeats a token, so a bias confines the last to a few."""
    few = {str(token): 50 for token in sorted(set(ids[0]))[:6]}
    free, confined = greedy(TOKENS, **PENALTIES), greedy(TOKENS, **PENALTIES, logit_bias=few)
    return Kind("penalties", [free, free, confined], takes_drafts=True)


def seeded() -> Kind:
    sampling = [greedy(TOKENS, **SEEDED, sampling_seed=seed) for seed in (1, 2, 3)]
    return Kind("seeds", sampling, takes_drafts=False)


def opted_out() -> Kind:
    sampling = [greedy(TOKENS, custom_params={"speculate": False})] * 3
    return Kind("opt-out", sampling, takes_drafts=False)


def _beside_an_ordinary_one(kind: Kind) -> list[dict[str, Any]]:
    """It is longer, since it takes several tokens in a step."""
    return [*kind.sampling, greedy(2 * TOKENS)]


def serve(server: Server, ids: Tokens, kind: Kind) -> Served:
    """One more request holds speculation off for the first steps."""
    sampling = _beside_an_ordinary_one(kind)
    server.set(speculative_disable_batch_threshold=len(sampling))
    with measure.recording(server, waits=True) as steps:
        *replies, _ = server.generate(ids[: len(sampling) + 1], [*sampling, greedy(4)])
    accepted = [sum(reply["meta_info"].get(key, 0) for key in ACCEPTED) for reply in replies]
    return Served(kind, [reply["output_ids"] for reply in replies], accepted, steps)


def first_difference(output: list[int], reply: dict[str, Any]) -> tuple[int, float]:
    """How many tokens equal the plain server's, and how far apart it then finds the two."""
    tops = reply["meta_info"]["output_top_logprobs"]
    for place, (ours, theirs) in enumerate(zip(output, reply["output_ids"], strict=True)):
        if ours != theirs:
            logprobs = {token: logprob for logprob, token, *_ in tops[place]}
            return place, abs(logprobs[theirs] - logprobs.get(ours, -math.inf))
    return len(output), 0.0


def judge(served: Served, ids: Tokens, plain: Client, allowed: float) -> Finding:
    """A prompt's logprobs know no penalty or seed, so the plain server answers for itself."""
    kind, sampling = served.kind, _beside_an_ordinary_one(served.kind)
    replies = plain.generate(
        ids[: len(sampling)], sampling, return_logprob=True, top_logprobs_num=16
    )
    equal, largest = 0, 0.0
    for output, reply, settings in zip(served.outputs, replies, sampling, strict=True):
        count, gap = first_difference(output, reply)
        equal += count
        # SGLang divides its logprobs by the temperature.
        largest = max(largest, gap * (settings["temperature"] or 1))
    *theirs, ordinary = served.accepted
    on = sum(step.depth > 0 for step in measure.of_one_rank(served.steps))
    waits = sum(step.ours for step in served.steps)
    passed = largest <= allowed and on > 0 and not waits and (kind.takes_drafts or not any(theirs))
    text = (
        f"{sum(theirs)} drafts accepted, and {ordinary} by an ordinary request, in {on} steps on; "
        f"{equal} of {sum(map(len, served.outputs))} tokens as plain's"
    )
    if largest:
        text += f", then a gap of {largest:.2g}"
    if waits:
        text += f"; {waits} host waits in specdial"
    return Finding(kind.name, passed, text)
