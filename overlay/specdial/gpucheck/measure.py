"""What the check measures on one running server."""

import json
import statistics
from typing import Any, NamedTuple

from specdial.harness.client import Client, greedy
from specdial.harness.server import Server

THRESHOLD, CROWD = 2, 16
TEXTS = [f"Count from {number} to 90: {number}, {number + 1}," for number in range(CROWD)]


class Audit(NamedTuple):
    waits: float  # for the device, in a typical step
    ours: int  # those in specdial's own code, over all steps
    bytes: int


def prompts(client: Client) -> list[list[int]]:
    """Read from logprobs, since /tokenize fails on some releases and tokenizers."""
    options = {"sampling_params": greedy(1), "return_logprob": True, "logprob_start_len": 0}
    replies = client.call("/generate", {"text": TEXTS, **options})
    return [[entry[1] for entry in r["meta_info"]["input_token_logprobs"]] for r in replies]


def wave(client: Client, ids: list[list[int]]) -> list[list[int]]:
    """One long answer, during which a crowd comes and goes."""
    crowd: list[dict[str, Any]] = []
    for chunk in client.stream({"input_ids": ids[0], "sampling_params": greedy(200)}):
        crowd = crowd or client.generate(ids[1:6], greedy(12))
        long = chunk
    return [reply["output_ids"] for reply in (long, *crowd)]


def largest_gap(plain: Client, ids: list[list[int]], outputs: list[list[int]]) -> float:
    """How much less likely than its own choice the plain server finds any of these tokens."""
    texts = [prompt + output for prompt, output in zip(ids, outputs, strict=False)]
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    gaps = []
    for reply, output in zip(plain.generate(texts, greedy(1), **options), outputs, strict=True):
        chosen, best = (reply["meta_info"][f"input_{key}_logprobs"] for key in ("token", "top"))
        pairs = zip(chosen[-len(output) :], best[-len(output) :], strict=True)
        gaps += [top[0][0] - token[0] for token, top in pairs]
    return float(max(gaps))


def audit(server: Server, ids: list[list[int]]) -> Audit:
    """Of a full batch that thins out to one request."""
    record = server.folder / "audit"
    record.touch()
    server.generate(ids, [greedy(20), *[greedy(10)] * (len(ids) - 1)])
    server.flush_cache()
    steps = [json.loads(line) for line in record.read_text().splitlines()]
    record.unlink()
    most = max(step["requests"] for step in steps)
    return Audit(
        statistics.median(step["waits"] for step in steps if step["requests"] == most),
        sum(step["ours"] for step in steps),
        max(step["bytes"] for step in steps),
    )
