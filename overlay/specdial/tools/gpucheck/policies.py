"""Drives one switching server through each policy, by live changes."""

import bisect
import math
import random
from typing import Any, NamedTuple

from specdial.control.policy import SchedulePolicy
from specdial.control.settings import Schedule, format_schedule
from specdial.tools.gpucheck import measure
from specdial.tools.gpucheck.measure import CROWD, Step, Tokens
from specdial.tools.gpucheck.report import Finding
from specdial.tools.server import Server

LONG_CONTEXT = 8192  # in all; from here some attention backends take another path
LONG_PROMPT = 600
WHILE_OFF = {
    "fill": "its cache is written without running it",
    "catch-up": "it reads the missed text later",
    "none": "n-gram has no draft model",
    "shared": "it reads the target's KV",
}


class Exercise(NamedTuple):
    """A finding that holds only if the plain server agrees with these answers."""

    finding: Finding
    prompts: Tokens
    outputs: Tokens


def upkeep(status: dict[str, Any], passes: int) -> Finding:
    if status["draft_upkeep"] in WHILE_OFF:
        passed, how = passes == 0, WHILE_OFF[status["draft_upkeep"]]
    else:
        passed, how = None, f"it runs on every step, because {status['draft_upkeep_reason']}"
    return Finding("draft", passed, f"{passes} passes while off ({how})")


def threshold(server: Server, ids: Tokens) -> tuple[list[Finding], Exercise, int]:
    """Also returns the full depth. The server's threshold is measure.THRESHOLD."""
    before = server.status()
    with measure.recording(server) as steps:
        outputs = measure.wave(server, ids)
    after = server.status()
    added = {key: after[key] - before[key] for key in after if type(after[key]) is int}
    measure.answers(server, ids, [8] * len(ids))
    passes = server.status()["draft_forwards"] - after["draft_forwards"]
    counters = "{switches} switches, {speculative_steps} steps on, {plain_steps} off, "
    counters += "{accepted_tokens} drafts accepted"
    crossed = added["switches"] >= 2 and added["accepted_tokens"] > 0
    findings = [
        Finding("counters", crossed, counters.format(**added)),
        upkeep(after, passes),
        Finding(
            "graphs",
            added["plain_graph_steps"] == added["plain_steps"] > 0,
            "{plain_graph_steps} of {plain_steps} steps while off used a graph".format(**added),
        ),
    ]
    equality = Exercise(Finding("equality", True, "across the threshold"), ids, outputs)
    return findings, equality, max(step.depth for step in steps)


def _by_depth(steps: list[Step], depths: set[int]) -> str:
    ran = [step.depth for step in steps]
    return ", ".join(f"{ran.count(depth)} at depth {depth}" for depth in sorted(depths | {*ran}))


def every_depth(depths: list[int], running: int = CROWD) -> Schedule:
    """Two batch sizes for each depth, if the server runs enough requests to go past them."""
    width = 2 if running > 2 * len(depths[1:]) else 1
    return tuple((width * (band + 1), depth) for band, depth in enumerate(reversed(depths[1:])))


def judge_schedule(schedule: Schedule, steps: list[Step], one_rank: bool = True) -> Finding:
    """Under DP attention the busiest rank decides, so a rank's own batch does not tell."""
    policy, wanted = SchedulePolicy(schedule), {depth for _, depth in schedule}
    if schedule[-1][0] < CROWD:
        wanted.add(0)
    faults = [f"depth {depth} never ran" for depth in wanted - {step.depth for step in steps}]
    for step in steps:
        if one_rank and step.depth != policy.decode(step.requests).depth:
            faults.append(f"{step.requests} requests ran at depth {step.depth}")
        if not step.graph:
            faults.append(f"depth {step.depth} replayed no graph")
    text = f"{format_schedule(schedule)} ran {_by_depth(steps, wanted)}"
    return Finding("schedule", not faults, "; ".join([text, *sorted(set(faults))]))


def schedule(server: Server, ids: Tokens, chosen: Schedule) -> Exercise:
    """A batch that thins out through every size of the schedule."""
    server.set(speculative_batch_schedule=format_schedule(chosen))
    ranks, sizes = len(server.statuses()), [size for size, _ in chosen]
    lengths = []
    for index in range(min(CROWD, ranks * (int(sizes[-1]) + 1))):
        # The gaps widen, since deeper steps take more tokens, and no size may be jumped over.
        outlasts = len(sizes) - bisect.bisect_left(sizes, index // ranks + 1)
        lengths.append(6 + 4 * outlasts * (outlasts + 1))
    with measure.recording(server) as steps:
        outputs = measure.answers(server, ids[: len(lengths)], lengths)
    return Exercise(judge_schedule(chosen, measure.of_one_rank(steps), ranks == 1), ids, outputs)


def auto(server: Server, ids: Tokens, tokens: int) -> Exercise:
    """Which depth is best depends on the machine, so this asks only that auto can time steps."""
    server.set(speculative_disable_batch_threshold="auto")
    with measure.recording(server) as recorded:
        outputs = measure.answers(server, ids, [4 * tokens, *[tokens] * (len(ids) - 1)])
    steps = measure.of_one_rank(recorded)
    status, timed = server.status(), max(step.timed for step in recorded) - recorded[0].timed
    text = f"ran {_by_depth(steps, set())}; timed {timed}; learnt {status['schedule'] or 'off'}"
    passed = status["threshold"] == "auto" and timed > 0
    return Exercise(Finding("auto", passed, text), ids, outputs)


def judge_long_batch(steps: list[Step], ranks: int = 1) -> Finding:
    off, on = (
        ranks * max((step.context for step in steps if bool(step.depth) == mode), default=0)
        for mode in (False, True)
    )
    text = f"off with {off} tokens of context, and on again with {on}"
    return Finding("long batch", min(off, on) > LONG_CONTEXT, text)


def _long_threshold(ranks: int) -> int:
    """Two under a rank's share: beside a chunked prompt, SGLang may stop one short of its cap."""
    return max(CROWD // ranks - 2, 1)


def _long_prompt(ranks: int) -> int:
    return max(LONG_PROMPT, math.ceil(LONG_CONTEXT / (ranks * _long_threshold(ranks))))


def long_batch_lacks(info: dict[str, Any], running: int, ranks: int = 1) -> str | None:
    """What the user's model or flags leave too small, by the server's /server_info."""
    longest = _long_prompt(ranks) + 40  # with its answer and its drafts
    if running < CROWD:
        return f"--max-running-requests {CROWD}"
    if info["max_req_input_len"] < longest:
        return f"a context of over {longest} tokens (--context-length)"
    needed = math.ceil(CROWD / ranks) * longest  # each rank has a pool
    if info["max_total_num_tokens"] < needed:
        return f"--max-total-tokens {needed}"
    return None


def long_batch(server: Server, ids: Tokens) -> Exercise:
    """It starts off, and resumes when its short requests have ended."""
    ranks = len(server.statuses())
    threshold = _long_threshold(ranks)
    staying = ranks * threshold
    server.set(speculative_disable_batch_threshold=threshold)
    words, choose = sorted({token for prompt in ids for token in prompt}), random.Random(0).choices
    prompts = [choose(words, k=_long_prompt(ranks) + index) for index in range(CROWD)]
    with measure.recording(server) as steps:
        outputs = measure.answers(server, prompts, [4] * (CROWD - staying) + [12] * staying)
    return Exercise(judge_long_batch(measure.of_one_rank(steps), ranks), prompts, outputs)
