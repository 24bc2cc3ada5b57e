"""The shapes of load. Each runs once on an idle server, and returns its figures."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

from specdial.tools.bench.records import Figures
from specdial.tools.bench.traffic import Prompt, Stream, Traffic, accepted

HOVER_STEPS = 2  # between a request's coming and its going, and before the next one
MOST_OPEN = 512  # each takes a thread and a socket, so further arrivals wait in the client

Schedule = Sequence[tuple[float, Prompt]]  # each request, with its seconds after the start


def whole(traffic: Traffic, clients: int, prompts: Iterable[Prompt]) -> Figures:
    """Every answer to its end, timed from before the first prefill."""
    with traffic:
        streams = traffic.serve(clients, prompts)
        traffic.finish()
    figures = _answered(streams)
    if window := _while_whole(streams[:clients]):
        figures["decode_rate"] = window["rate"]
    # An answer of one token never decodes, and is no sign of a queue.
    decoded = [stream for stream in streams if len(stream.times) > 2]
    peak = max((count for _, count in in_flight(decoded, since=1)), default=0)
    figures["running"] = min(clients, peak + len(streams) - len(decoded))
    return figures


def scheduled(traffic: Traffic, schedule: Schedule) -> Figures:
    """Requests come at their times, however the server copes. So it shows in their latency."""
    with traffic:
        start = traffic.now()
        for seconds, prompt in schedule:
            traffic.send_at(start + seconds, prompt, MOST_OPEN)
        traffic.finish()
    figures = _answered(traffic.streams)
    tokens = sum(stream.counts[-1] for stream in traffic.streams)
    figures["speed"] = round(tokens / sum(map(_latency, traffic.streams)), 4)
    return figures


def trace(
    traffic: Traffic, quiet: int, busy: int, seconds: float, crowd: Iterable[Prompt] | None = None
) -> Figures:
    """Quiet for half of `seconds`, busy until a crowd has its answers, and then quiet again, for as
    long in all as it was busy. The quiet clients' answers run through both changes."""
    crowd = crowd or list(itertools.islice(traffic.prompts, busy - quiet))
    with traffic:
        start = traffic.now()
        _settle(traffic, quiet)
        traffic.wait(lambda: False, max(start + seconds / 2 - traffic.now(), 0))
        came = traffic.now()
        streams = traffic.serve(busy - quiet, crowd)
        traffic.wait(lambda: all(stream.ended for stream in streams))
        left = traffic.now()
        traffic.wait(lambda: False, max((left - came) - (came - start), seconds / 2))
        traffic.finish()
        end = traffic.now()
    spans = list(itertools.pairwise((start, came, left, end)))
    before, during, after = (_tokens(traffic.streams, *span) for span in spans)
    halves = [(before + after) / ((came - start) + (end - left)), during / (left - came)]
    phases = [[a - start, b - start, _rate(traffic.streams, a, b)] for a, b in spans]
    return {
        **_answered(traffic.streams),
        # The last answers overrun the quiet half, so each half's rate is weighted as a half.
        "rate": round(sum(halves) / 2, 3),
        "halves": [round(half, 3) for half in halves],
        "phases": [[round(value, 3) for value in phase] for phase in phases],
    }


def hover(traffic: Traffic, threshold: int, seconds: float) -> Figures:
    """One request more than the threshold comes and goes every few steps."""
    with traffic:
        start = _settle(traffic, threshold)
        while traffic.now() < start + seconds:
            _arrive(traffic, 1)
            traffic.wait_steps(HOVER_STEPS)
            traffic.drop(1)
            traffic.wait_steps(HOVER_STEPS)
        end = traffic.now()
    return _between(traffic.streams, start, end)


def steady(traffic: Traffic, requests: int, seconds: float) -> Figures:
    """Decoding alone, for at most `seconds`. It times the start of answers, so it is only for
    warming up and for checking the timing."""
    with traffic:
        streams = traffic.add(requests)
        traffic.wait(lambda: _all_started(streams) or any(s.ended for s in streams))
        traffic.wait(lambda: any(s.ended for s in streams), seconds)
        traffic.watched = streams[-1]
        traffic.wait(lambda: len(streams[-1].times) > 2 or any(s.ended for s in streams))
    return _while_whole(streams) or _between(streams, streams[0].times[0], traffic.now())


def in_flight(streams: list[Stream], since: int = 0) -> list[tuple[float, int]]:
    """Each change in their number. They count from being sent, or `since` their first token."""
    changes = sorted(
        [(stream.times[since], 1) for stream in streams] + [(s.times[-1], -1) for s in streams]
    )
    counts = itertools.accumulate(change for _, change in changes)
    return [(moment, count) for (moment, _), count in zip(changes, counts, strict=True)]


def _all_started(streams: list[Stream]) -> bool:
    return all(stream.started or stream.ended for stream in reversed(streams))


def _arrive(traffic: Traffic, requests: int) -> None:
    streams = traffic.add(requests)
    traffic.wait(lambda: _all_started(streams))


def _settle(traffic: Traffic, requests: int) -> float:
    traffic.replacing = True
    _arrive(traffic, requests)
    return traffic.now()


def _tokens(streams: list[Stream], start: float, end: float) -> float:
    return sum(stream.tokens(start, end) for stream in streams)


def _rate(streams: list[Stream], start: float, end: float) -> float:
    return _tokens(streams, start, end) / (end - start)


def _latency(stream: Stream) -> float:
    return stream.times[-1] - stream.times[0]


def _while_whole(streams: list[Stream]) -> Figures | None:
    """From the last first token to the first request's end. None if no step lies between."""
    end = min(stream.ended or stream.times[-1] for stream in streams)
    running = [stream for stream in streams if stream.started and stream.times[1] <= end]
    start = max((stream.times[1] for stream in running), default=end)
    gaps = []
    for stream in running:
        # Each counts up to its own last step, since a step's tokens arrive one after another.
        first, last = (bisect.bisect_right(stream.times, moment) - 1 for moment in (start, end))
        if last > first:
            gaps.append((stream.times[last] - start) / (stream.counts[last] - stream.counts[first]))
    if not gaps:
        return None
    rate = sum(1 / gap for gap in gaps) * len(running) / len(gaps)
    return {**_figures(streams, rate, gaps), "running": len(running)}


def _answered(streams: list[Stream]) -> Figures:
    """Of requests that all ran to their end."""
    start = min(stream.times[0] for stream in streams)
    end = max(stream.times[-1] for stream in streams)
    latencies = list(map(_latency, streams))
    return {
        **_between(streams, start, end),
        "latency_ms": [round(latency * 1000, 1) for latency in latencies],
        "held": round(sum(latencies) / (end - start), 2),
        "cut": sum(stream.last["finish_reason"].get("type") == "length" for stream in streams),
    }


def _between(streams: list[Stream], start: float, end: float) -> Figures:
    decoded = [stream for stream in streams if len(stream.times) > 2]
    gaps = [(s.times[-1] - s.times[1]) / (s.counts[-1] - s.counts[1]) for s in decoded]
    return _figures(streams, _rate(streams, start, end), gaps)


def _figures(streams: list[Stream], rate: float, gaps: list[float]) -> Figures:
    def total(key: str) -> int:
        return sum(stream.last.get(key) or 0 for stream in streams)

    return {
        "rate": round(rate, 3),
        "tpot_ms": [round(gap * 1000, 2) for gap in gaps],
        "ttft_ms": [round((s.times[1] - s.times[0]) * 1000, 1) for s in streams if s.started],
        "verifies": total("spec_verify_ct"),
        "accepted": sum(accepted(stream.last) for stream in streams),
        "prompt_tokens": total("prompt_tokens"),
        "cached_tokens": total("cached_tokens"),
    }
