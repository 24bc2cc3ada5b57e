"""Runs the bursts. In a round every variant gets the same requests at every load."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from specdial.errors import SpecdialError
from specdial.files.arrivals import Arrival
from specdial.operating.client import RequestError
from specdial.tools.bench import bursts, schedules, timeline, variants, workload
from specdial.tools.bench.plan import SCHEDULED, TAKING_PART, Plan
from specdial.tools.bench.progress import Progress, Steps
from specdial.tools.bench.records import Burst, Counters, Figures, Timeline
from specdial.tools.bench.results import Result
from specdial.tools.bench.targets import Target
from specdial.tools.bench.traffic import Prompt, Request, Traffic

ON_CACHED_PROMPTS = ("cached", "hover")  # they come last, since the other parts empty the cache
PRIMING_BATCH = 16
LEAST_TOKENS = 8  # of an answer that is only there to hold a load
READINGS = 10  # of the mode, in --trace-seconds
CHECK_SECONDS = 30  # a guess

Work = dict[tuple[str, float], list[Target]]  # who runs each part at each load
T = TypeVar("T")


class Rounds:
    def __init__(
        self,
        plan: Plan,
        texts: Sequence[workload.Text],
        tokenizer: str | None,
        result: Result,
        arrivals: Sequence[Arrival] = (),
    ) -> None:
        self.plan = plan
        self.conversations = [workload.as_conversation(text) for text in texts]
        self.texts = [conversation.text for conversation in self.conversations]
        self.tokenizer = tokenizer
        self.result = result
        self.prompts: list[list[int]] = []
        self.requests: list[Request] = []
        self.answer_seconds = 0.0  # of one answer at the smallest load
        self.sampling = {
            "temperature": plan.temperature,
            "max_new_tokens": plan.tokens,
            "ignore_eos": plan.ignore_eos,
        }
        self.stretches = schedules.stretches(list(arrivals), plan, result.notes)
        self.progress = Progress({})

    def expect(self, largest: Mapping[str, float]) -> None:
        """Plans the progress of all the run's variants, which can each hold a `largest` load."""
        plan, planned = self.plan, self.progress.planned
        for (part, load), names in plan.taking_part(largest).items():
            rounds = 1 if part == "timeline" else plan.pairs
            planned[part, load] = Steps(rounds * len(names), plan.guess(part))
        can_run = {
            "cross-check": largest.keys() & TAKING_PART["cross-check"],
            "resume": "always" in largest and largest.keys() & variants.SWITCHING,
        }
        for check, can in can_run.items():
            planned[check] = Steps(int(check in plan.parts and bool(can)), CHECK_SECONDS)

    def _encode(self, info: dict[str, Any], trusted: bool) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = self.tokenizer or info.get("tokenizer_path") or info["model_path"]
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.tokenizer, trust_remote_code=trusted)
        except (OSError, ValueError):
            raise SpecdialError(
                f"Cannot load the tokenizer {self.tokenizer} here. Name one with --tokenizer-path."
            ) from None
        room = info.get("max_req_input_len") or float("inf")
        notes = self.result.notes
        self.requests = workload.encode(
            tokenizer, self.conversations, self.plan.tokens, room, notes
        )
        self.prompts = [request.tokens for request in self.requests]
        self.stretches = schedules.within(self.stretches, room, notes)

    def prepare(self, targets: list[Target], own: bool = True) -> None:
        """For the variants of one server. Only a server of our own may name code to run."""
        first = targets[0]
        plan = self.plan
        if not self.prompts:
            self._encode(first.info, own and bool(first.info.get("trust_remote_code")))
        held = [load for part, load in plan.points() if part not in SCHEDULED]
        if max(held, default=0) > first.capacity:
            raise SpecdialError(
                f"The server runs {first.capacity:.0f} requests at most, and the load reaches "
                f"{max(held)}. Lower --loads, or raise --max-running-requests."
            )
        self.progress.announce(f"Warming up {', '.join(target.name for target in targets)}")
        few = self.requests[:PRIMING_BATCH]
        self._prime(first, few)
        for target in targets:
            loads = [load for load in plan.batches if load <= min(target.largest, first.capacity)]
            for load in {*loads[:1], *loads[-1:]}:
                bursts.steady(self._holding(target, few, 0), load, 0)
            if target.name not in variants.LEARNING:
                continue
            deadline = time.monotonic() + plan.warm_up
            for index, load in enumerate(itertools.cycle(loads)):
                if time.monotonic() >= deadline:
                    break
                seconds = plan.warm_up / len(loads) / 2
                bursts.steady(self._holding(target, few, index * load), load, seconds)
        if held and not (plan.answers or self.answer_seconds):
            self.answer_seconds = self._time_an_answer(first)

    def _time_an_answer(self, target: Target) -> float:
        traffic, clients = self._traffic(target, 0), self.plan.batches[0]
        latencies = bursts.whole(traffic, clients, _take(traffic, clients))["latency_ms"]
        return sum(latencies) / len(latencies) / 1000

    def _answers(self, seconds: float) -> int:
        """For each client in a burst. A count gives every variant the same work; a time doesn't."""
        return self.plan.answers or max(round(seconds / self.answer_seconds), 1)

    def _prime(self, target: Target, requests: list[Request]) -> None:
        for start in range(0, len(requests), PRIMING_BATCH):
            batch = [request.tokens for request in requests[start : start + PRIMING_BATCH]]
            target.client.generate(batch, {"max_new_tokens": 1, "temperature": 0})

    def _choose(self, target: Target) -> None:
        if target.setting:
            try:
                target.admin.set(**target.setting)
            except RequestError as error:
                raise SpecdialError(f"{target.name} was refused: {error.body}") from None

    def _traffic(self, target: Target, offset: int, cached: bool = False) -> Traffic:
        self._choose(target)
        if self.plan.cold and not cached:
            target.admin.flush_cache()
        prompts = workload.in_turn(self.requests, offset, cached)
        return Traffic(target.client, target.admin, prompts, self.sampling, target.clock)

    def _holding(self, target: Target, requests: list[Request], offset: int) -> Traffic:
        """Cached prompts whose answers all run to the limit."""
        self._choose(target)
        prompts = (request.tokens for request in workload.in_turn(requests, offset, cached=True))
        tokens = max(self.plan.tokens, LEAST_TOKENS)
        sampling = {**self.sampling, "max_new_tokens": tokens, "ignore_eos": True}
        return Traffic(target.client, target.admin, prompts, sampling, target.clock)

    def whole_answers(self, target: Target, load: int) -> list[float]:
        """Each request's milliseconds for a token, from its first to its last."""
        traffic = self._holding(target, self.requests, 0)
        return list(bursts.steady(traffic, load, target.client.timeout)["tpot_ms"])

    def _trace(self, target: Target, index: int) -> tuple[Traffic, Callable[[], Figures]]:
        quiet, busy = self.plan.trace
        seconds = self.plan.trace_seconds
        count = (busy - quiet) * self._answers(seconds)
        traffic = self._traffic(target, index * (count + quiet))
        crowd = _take(traffic, count)
        return traffic, functools.partial(bursts.trace, traffic, quiet, busy, seconds, crowd)

    def _scheduled(self, target: Target, part: str, load: float, index: int) -> Figures:
        if part == "rate":
            times = schedules.poisson(load, self.plan.arrival_seconds, index)
            traffic = self._traffic(target, index * len(times))
            return bursts.scheduled(traffic, list(zip(times, traffic.prompts, strict=False)))
        arrivals = self.stretches[load, index]
        requests = workload.in_turn(self.requests, index * len(arrivals), cached=False)
        schedule = [(each.seconds, schedules.with_lengths(each, requests)) for each in arrivals]
        return bursts.scheduled(self._traffic(target, 0), schedule)

    def _figures(self, target: Target, part: str, load: float, index: int) -> Figures:
        if part in SCHEDULED:
            return self._scheduled(target, part, load, index)
        if part == "trace":
            _, trace = self._trace(target, index)
            return trace()
        clients = int(load)
        if part == "hover":
            traffic = self._holding(target, self.requests[:PRIMING_BATCH], index * clients)
            return bursts.hover(traffic, clients - 1, self.plan.trace_seconds)
        count = clients * self._answers(self.plan.seconds)
        traffic = self._traffic(target, index * count, cached=part == "cached")
        return bursts.whole(traffic, clients, _take(traffic, count))

    def burst(self, target: Target, part: str, load: float, index: int) -> Burst:
        before = target.counters()
        figures = self._figures(target, part, load, index)
        counted = {name: count - before[name] for name, count in target.counters().items()}
        return {
            "part": part,
            "load": load,
            "variant": target.name,
            "round": index,
            **figures,
            **cast(Counters, counted),
        }

    def _timeline(self, target: Target) -> Timeline:
        traffic, trace = self._trace(target, 0)
        return timeline.record(target, traffic, self.plan.trace_seconds / READINGS, trace)

    def _each(self, measure: Callable[[Target], T], targets: list[Target]) -> Iterator[T]:
        if not (self.plan.side_by_side and targets):
            return map(measure, targets)
        pool = ThreadPoolExecutor(len(targets))
        figures = pool.map(measure, targets)
        pool.shutdown(wait=False)  # so that Ctrl-C does not wait for the bursts
        return figures

    def run(self, targets: list[Target], note_memory: Callable[[], None] = lambda: None) -> None:
        result = self.result
        targets = sorted(targets, key=lambda target: variants.NAMES.index(target.name))
        named = {target.name: target for target in targets}
        chosen = self.plan.taking_part({target.name: target.largest for target in targets})
        work: Work = {point: [named[name] for name in names] for point, names in chosen.items()}
        pictured_point = ("timeline", self.plan.trace[1])
        pictured = work.pop(pictured_point, [])

        def save() -> None:
            note_memory()
            result.variants.update({target.name: target.facts() for target in targets})
            result.save()

        result.groups.append([target.name for target in targets])
        cached = {point: work.pop(point) for point in list(work) if point[0] in ON_CACHED_PROMPTS}
        self._rounds(work, save)
        self._prime_for(cached)
        self._rounds(cached, save)
        if pictured:
            self.progress.announce("Recording the timeline")
        for target, found in zip(pictured, self._each(self._timeline, pictured), strict=True):
            result.timelines[target.name] = found
            self.progress.advance(pictured_point, f"timeline, {target.name}")
            save()

    def _bursts(self, targets: list[Target], part: str, load: float, index: int) -> Iterator[Burst]:
        return self._each(lambda target: self.burst(target, part, load, index), targets)

    def _prime_for(self, work: Work) -> None:
        every = any(part == "cached" for part, _ in work)
        requests = self.requests if every else self.requests[:PRIMING_BATCH]
        servers = {target.client: target for chosen in work.values() for target in chosen}
        list(self._each(lambda target: self._prime(target, requests), list(servers.values())))

    def _rounds(self, work: Work, save: Callable[[], None]) -> None:
        for index, (part, load) in itertools.product(range(self.plan.pairs), work):
            # Reversing every second round cancels a drift, and keeps neighbours together.
            ordered = work[part, load][:: -1 if index % 2 else 1]
            for burst in self._bursts(ordered, part, load, index):
                label = f"round {index + 1}, {part} at {load:g}, {burst['variant']}"
                burst["seconds"] = round(self.progress.advance((part, load), label), 3)
                self.result.bursts.append(burst)
            save()


def _take(traffic: Traffic, count: int) -> list[Prompt]:
    return list(itertools.islice(traffic.prompts, count))
