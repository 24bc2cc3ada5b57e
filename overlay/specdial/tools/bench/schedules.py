"""When requests arrive, under --rate and --arrivals. Every variant gets a round's same schedule."""

import itertools
import random
from collections.abc import Iterator

from specdial.errors import SpecdialError
from specdial.files.arrivals import Arrival
from specdial.tools.bench.plan import Plan
from specdial.tools.bench.traffic import Request

MOST_REQUESTS = 20_000  # in one round
MARGIN = 64  # tokens of the context, since some servers keep room for a step's drafts

Stretches = dict[tuple[float, int], list[Arrival]]  # by scale and round


def check_size(requests: float, flags: str) -> None:
    if requests > MOST_REQUESTS:
        raise SpecdialError(
            f"A round would send {requests:,.0f} requests, and the most is {MOST_REQUESTS:,}. "
            f"Lower {flags}."
        )


def poisson(rate: float, seconds: float, index: int) -> list[float]:
    """The times of round `index`. The first is at 0, so that no round is empty."""
    draw = random.Random(index)
    times = itertools.accumulate((draw.expovariate(rate) for _ in itertools.count()), initial=0.0)
    return list(itertools.takewhile(lambda moment: moment < seconds, times))


def stretch(
    arrivals: list[Arrival], scale: float, seconds: float, index: int, rounds: int
) -> list[Arrival]:
    """The part of a file for round `index`, at `scale` times its rate, with times from 0.

    Rounds start at evenly spread requests. A file that fits in `seconds` is replayed whole.
    """
    fits = arrivals[-1].seconds / scale < seconds
    first = 0 if fits else len(arrivals) * index // rounds
    start = arrivals[first].seconds
    rest = itertools.islice(arrivals, first, None)
    timed = (each._replace(seconds=(each.seconds - start) / scale) for each in rest)
    return list(itertools.takewhile(lambda each: each.seconds < seconds, timed))


def stretches(arrivals: list[Arrival], plan: Plan, notes: list[str]) -> Stretches:
    found: Stretches = {}
    for scale in plan.rate_scales:
        for index in range(plan.pairs):
            found[scale, index] = stretch(arrivals, scale, plan.arrival_seconds, index, plan.pairs)
            check_size(len(found[scale, index]), "--rate-scale or --arrival-seconds")
        counts = [len(found[scale, index]) for index in range(plan.pairs)]
        if min(counts) < len(arrivals):
            notes.append(
                f"At {scale:g}x, each round replays {plan.arrival_seconds:g} s of the arrivals: "
                f"{min(counts):,} to {max(counts):,} of the {len(arrivals):,} requests."
            )
    return found


def within(found: Stretches, room: float, notes: list[str]) -> Stretches:
    """For a server with `room` tokens of context."""
    room = max(room - MARGIN, room / 2)
    every = [each for arrivals in found.values() for each in arrivals]
    if over := sum(each.prompt + each.output > room for each in every):
        notes.append(f"{over:,} of {len(every):,} arrivals are shortened to fit the context.")
    return {key: [_fitted(each, room) for each in arrivals] for key, arrivals in found.items()}


def _fitted(arrival: Arrival, room: float) -> Arrival:
    """A prompt gives way first, down to half of the room. An empty request gets a token."""
    prompt, output = max(arrival.prompt, 1), max(arrival.output, 1)
    prompt = int(min(prompt, max(room - output, room / 2)))
    return Arrival(arrival.seconds, prompt, int(min(output, room - prompt)))


def with_lengths(arrival: Arrival, requests: Iterator[Request]) -> Request:
    """A real prompt, cut at its start or lengthened there with others, so it ends as a question."""
    last = next(requests)
    parts = [last.tokens]
    length = len(last.tokens)
    while length < arrival.prompt:
        parts.append(next(requests).tokens)
        length += len(parts[-1])
    tokens = list(itertools.chain.from_iterable(reversed(parts)))[-arrival.prompt :]
    sampling = {k: v for k, v in last.sampling.items() if k != "stop"}
    sampling.update(max_new_tokens=arrival.output, ignore_eos=True)
    return Request(tokens, sampling, last.salt)
