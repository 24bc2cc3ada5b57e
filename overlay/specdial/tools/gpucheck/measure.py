"""What the check measures on one running server."""

import contextlib
import itertools
import json
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from specdial.errors import SpecdialError
from specdial.operating.client import Client, greedy
from specdial.tools.server import Server

THRESHOLD, CROWD = 2, 16
TEXTS = [f"Count from {number} to 90: {number}, {number + 1}," for number in range(CROWD)]

Tokens = list[list[int]]


class Step(NamedTuple):
    """A line that audit.py wrote."""

    process: int
    started: float
    requests: int
    context: int  # tokens, over all requests
    depth: int
    graph: bool
    timed: int = 0  # how many steps' times auto has had so far
    waits: int = 0
    ours: int = 0
    bytes: int = 0
    mode: int = 0
    modes: int = 0  # how many that speculate are taking turns


class Audit(NamedTuple):
    waits: float  # for the device, in a typical step
    ours: int  # those in specdial's own code, over all steps
    bytes: int


def prompts(client: Client) -> Tokens:
    """Read from logprobs, since /tokenize fails on some releases and tokenizers."""
    options = {"sampling_params": greedy(1), "return_logprob": True, "logprob_start_len": 0}
    replies = client.call("/generate", {"text": TEXTS, **options})
    return [[entry[1] for entry in r["meta_info"]["input_token_logprobs"]] for r in replies]


def answers(client: Client, ids: Tokens, lengths: list[int]) -> Tokens:
    replies = client.generate(ids, [greedy(length) for length in lengths])
    return [reply["output_ids"] for reply in replies]


def wave(client: Client, ids: Tokens) -> Tokens:
    """One long answer, during which a crowd comes and goes."""
    crowd: list[dict[str, Any]] = []
    for chunk in client.stream({"input_ids": ids[0], "sampling_params": greedy(200)}):
        crowd = crowd or client.generate(ids[1:6], greedy(12))
        long = chunk
    return [reply["output_ids"] for reply in (long, *crowd)]


def largest_gap(plain: Client, ids: Tokens, outputs: Tokens) -> float:
    """How much less likely than its own choice the plain server finds any of these tokens."""
    ids = ids[: len(outputs)]
    texts = [prompt + output for prompt, output in zip(ids, outputs, strict=True)]
    start = min(map(len, ids)) - 1  # a long prompt's logits would take gigabytes
    options = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 1}
    gaps = []
    for reply, output in zip(plain.generate(texts, greedy(1), **options), outputs, strict=True):
        chosen, best = (reply["meta_info"][f"input_{key}_logprobs"] for key in ("token", "top"))
        pairs = zip(chosen[-len(output) :], best[-len(output) :], strict=True)
        gaps += [top[0][0] - token[0] for token, top in pairs]
    return float(max(gaps))


@contextlib.contextmanager
def recording(server: Server, waits: bool = False) -> Iterator[list[Step]]:
    """The list is filled as the block ends, with every rank's decode steps."""
    record, marker = server.folder / "steps", server.folder / "waits"
    steps: list[Step] = []
    server.flush_cache()
    if waits:
        marker.touch()
    record.touch()
    yield steps
    server.flush_cache()
    steps += [Step(**json.loads(line)) for line in record.read_text().splitlines()]
    record.unlink()
    marker.unlink(missing_ok=True)
    if not steps:
        raise SpecdialError("The server answered, but its scheduler recorded no decode step.")


def of_one_rank(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.process == steps[0].process]


def audit(server: Server, ids: Tokens) -> Audit:
    """Of a full batch that thins out to one request."""
    with recording(server, waits=True) as steps:
        answers(server, ids, [20, *[10] * (len(ids) - 1)])
    most = max(step.requests for step in steps)
    return Audit(
        statistics.median(step.waits for step in steps if step.requests == most),
        sum(step.ours for step in steps),
        max(step.bytes for step in steps),
    )


def step_time(server: Server, ids: Tokens, requests: int, tokens: int) -> float | None:
    """The median seconds from one step's start to the next's, while the batch is whole.

    Under overlap scheduling the host runs only one step ahead, so it keeps the device's pace.
    """
    batch = list(itertools.islice(itertools.cycle(ids), requests))
    with recording(server) as recorded:
        answers(server, batch, [tokens] * requests)
    steps = of_one_rank(recorded)
    most = max(step.requests for step in steps)
    times = [b.started - a.started for a, b in itertools.pairwise(steps) if a.requests == most]
    return statistics.median(times) if times else None
