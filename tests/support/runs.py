"""Runs a scripted load on a server, and the checks that every switching run must pass."""

import itertools
import random
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from specdial.control.status import Counters
from specdial.operating.client import greedy
from support import RELEASE

ACCEPTED = "spec_accept_token_num" if RELEASE == "0.5.9" else "spec_num_correct_drafts"
RETRACTIONS = "total_retractions" if RELEASE == "0.5.9" else "num_retractions"
THRESHOLD = 2
ALWAYS = 40  # a threshold that no test's load passes
OPTS_OUT = {"custom_params": {"speculate": False}}


@dataclass
class Request:
    prompt: list[int]
    tokens: int
    at: int = 0  # the decode step after which it arrives
    sampling: dict = field(default_factory=dict)
    abort_at: int | str = ""
    priority: int | str = ""


@dataclass
class Run:
    replies: list[dict]
    steps: list[dict]
    draft_kv: list[np.ndarray | None]
    counters: dict[str, int]  # what this run added

    @property
    def tokens(self):
        return [reply["output_ids"] for reply in self.replies]

    @property
    def modes(self):
        return [on for on, _ in itertools.groupby(step["on"] for step in self.steps)]

    def total(self, key):
        return sum(reply["meta_info"].get(key, 0) for reply in self.replies)

    @property
    def accepted(self):
        return self.total(ACCEPTED)


def prompts(count, seed=0, shortest=5, longest=30):
    """For the tiny target."""
    rng = random.Random(seed)
    lengths = [rng.randint(shortest, longest) for _ in range(count)]
    return [[rng.randrange(3, 128) for _ in range(length)] for length in lengths]


def wave(texts, long=60, short=10, **sampling):
    """Two long requests see the load rise above the threshold and fall again."""
    early = [Request(prompt, long, sampling=sampling) for prompt in texts[:2]]
    return early + [Request(prompt, short + index, at=4) for index, prompt in enumerate(texts[2:])]


class Flip(NamedTuple):
    chance: float  # of a change of mode, on each step
    seed: int = 0


def control(server, threshold):
    if isinstance(threshold, Flip):
        server.probe_all("flip", *threshold)
    elif ":" in str(threshold):
        server.set(speculative_batch_schedule=threshold)
    elif threshold not in (None, "keep"):
        server.set(speculative_disable_batch_threshold=threshold)


def run(server, requests, threshold=None, watch_draft=False, flush=True, **options):
    """`threshold` is a number, auto, a schedule, a Flip or "keep". None is for stock servers."""
    if flush:
        server.flush_cache()
    control(server, threshold)
    server.probe_all("reset", watch_draft)
    before = server.status() if threshold is not None else {}
    ids = [f"at{r.at}-{r.abort_at}-{r.priority}-{uuid.uuid4().hex}" for r in requests]
    sampling = [greedy(request.tokens, **request.sampling) for request in requests]
    replies = server.generate(
        [request.prompt for request in requests], sampling, rid=ids, **options
    )
    after = server.status() if before else {}
    steps, snapshots = server.probe("record")
    counters = {key: after[key] - before[key] for key in before.keys() & vars(Counters())}
    return Run(replies, steps, [(snapshots or {}).get(rid) for rid in ids], counters)


def draft_kv_gap(first, second, requests=None):
    """The largest difference in the draft's K and V, over the positions that both runs saw."""
    gaps = []
    for a, b in zip(first.draft_kv[:requests], second.draft_kv[:requests], strict=True):
        length = min(len(a), len(b))
        gaps.append(np.abs(a[:length] - b[:length]).max())
    return np.max(gaps)


def relative_gap(first, second):
    """Of the draft's cache. In fp8 a value may round the other way, so it is a share of a row."""
    pairs = zip(first.draft_kv, second.draft_kv, strict=True)
    rows = [(a[: len(b)], b[: len(a)]) for a, b in pairs]
    return max((np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)).max() for a, b in rows)


def assert_switched_cleanly(server, requests, expected_tokens, always=ALWAYS):
    """On, off and on again, with plain decoding's tokens and always-on's draft state."""
    upkeep = server.status()["draft_upkeep"]
    switched = run(server, requests, THRESHOLD, watch_draft=upkeep != "none")
    assert switched.tokens == expected_tokens, "tokens differ"
    assert switched.modes == [True, False, True], "the threshold was not crossed both ways"
    assert all(step["on"] == (step["requests"] <= THRESHOLD) for step in switched.steps)
    always = run(server, requests, always, watch_draft=upkeep != "none")
    assert always.modes == [True]
    assert always.tokens == expected_tokens, "tokens differ"
    if upkeep != "none":  # a draft model catches up only for the two requests that resume
        gap = draft_kv_gap(switched, always, 2 if upkeep == "catch-up" else None)
        assert gap < 1e-4, "the draft's KV differs"
    return switched
