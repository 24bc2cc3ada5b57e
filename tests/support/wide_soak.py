"""The soak with server and request features drawn together. bench/soak.py --wide runs more seeds.

A seed fixes the flags, the requests and the flips. Sessions and pauses come from other threads, so
the step on which they land varies; the answers must not.
"""

import collections
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from support import fleet, sessions, soak, updates
from support.runs import RETRACTIONS, Flip, run

EOS = 2
PRIORITIES = (0, 0, 20, 50)


@dataclass(frozen=True)
class Setup:
    worker: str
    page_size: int
    chunk: int
    mixed: bool
    graphs: bool

    @classmethod
    def draw(cls, seed):
        """Consecutive seeds go through the workers."""
        rng, workers = random.Random(seed), [*fleet.WORKERS, *fleet.OTHERS]
        worker = workers[seed % len(workers)]
        is_tree = "tree" in worker or worker == "ngram"  # SGLang pages trees on GPU backends only
        page_size = 1 if is_tree else rng.choice([1, 4, 16])
        return cls(worker, page_size, rng.choice([16, 32]), rng.random() < 0.5, rng.random() < 0.5)

    @classmethod
    def with_everything(cls, worker):
        return cls(worker, page_size=16, chunk=32, mixed=True, graphs=True)

    def start(self, models):
        flags = ["--max-total-tokens", 400, "--schedule-conservativeness", 0.05]
        flags += ["--page-size", self.page_size, "--chunked-prefill-size", self.chunk]
        flags += ["--enable-priority-scheduling", "--max-running-requests", 4]
        flags += ["--enable-mixed-chunk"] * self.mixed
        flags += ["--enable-streaming-session"] * sessions.CAN_STREAM
        flags += fleet.with_lookup(self.worker)
        if not self.graphs:
            return models.start(self.worker, *flags)
        flags += [fleet.LARGEST_GRAPH, 2, "--context-length", 192]
        return models.start(self.worker, *flags, environment=fleet.GRAPHS)


def add_stops(models, rng, request):
    """Ways to stop at neighbouring tokens, in any order. Returns the answer up to the first."""
    (answer,) = models.greedy([request])
    decode, place = models.tokenizer.decode, rng.randrange(1, len(answer) - 3)
    ends = rng.sample(range(place, place + 3), 3)
    texts, token = [decode(answer[end - 1 : end + 1]) for end in ends[:2]], answer[ends[2]]
    request.sampling = {"stop": texts, "stop_token_ids": [token], "ignore_eos": False}
    for count, last in enumerate(answer, 1):
        if last in (token, EOS) or any(text in decode(answer[:count]) for text in texts):
            return answer[:count]


def check_traffic(models, server, rng, flip):
    requests, stopped = soak.traffic(rng, count=12), {}
    for index, request in enumerate(requests):
        request.priority = rng.choice(PRIORITIES)
        if 8 < request.tokens < 40 and not request.abort_at:
            stopped[index] = add_stops(models, rng, request)
    result = run(server, requests, flip, flush=False)
    for index, (request, reply) in enumerate(zip(requests, result.replies, strict=True)):
        if index in stopped:
            assert reply["output_ids"] == stopped[index], f"another stop won: {request.sampling}"
            assert reply["meta_info"]["finish_reason"]["type"] == "stop"
        else:
            soak.check_reply(models, request, reply)
    return collections.Counter(
        switches=result.counters["switches"],
        accepted=result.accepted,
        looked_up=result.counters["lookup_accepted_tokens"],
        tokens=result.total("completion_tokens"),
        retractions=result.total(RETRACTIONS),
        graph_steps=sum(step["graph"] for step in result.steps),
        stops=len(stopped),
    )


def check_sessions(models, server, seed):
    turns = sessions.converse(models, server, sessions.CAN_STREAM, sessions.by_length, 3, seed)
    turns += sessions.converse(models, server, False, sessions.by_a_stop_token, 3, seed)
    return collections.Counter(turns=len(turns))


def keep_pausing(server, rng, done):
    """Counts the pauses that found requests running."""
    counts = collections.Counter()
    for _ in range(4):
        target = server.probe("count_steps") + rng.randint(5, 25)
        while server.probe("count_steps") < target:
            if done.wait(0.02):
                return counts
        server.call("/pause_generation", {"mode": rng.choice(["retract", "in_place"])})
        counts["pauses"] += not done.is_set()
        server.call("/continue_generation", {})
    return counts


def one_round(models, server, seed):
    rng, done = random.Random(seed), threading.Event()
    server.probe_all("reset")
    with ThreadPoolExecutor(2) as pool:
        talks = pool.submit(check_sessions, models, server, seed)
        pauses = pool.submit(keep_pausing, server, random.Random(seed), done)
        try:
            counts = check_traffic(models, server, rng, Flip(rng.choice(soak.CHANCES), seed))
        finally:
            done.set()
        counts += talks.result() + pauses.result()
    soak.assert_nothing_is_held(server)
    return counts


def soak_setup(models, folder, seed, rounds=2, setup=None):
    """Counts what happened. Between rounds the target's weights change."""
    setup, counts = setup or Setup.draw(seed), collections.Counter()
    versions = [models, updates.trained(models, folder)]
    with setup.start(models) as server:
        for index in range(rounds):
            current = versions[index % 2]
            if index and (seed + index) % 2:
                updates.from_disk(server, current.target)
            elif index:
                updates.from_tensors(server, updates.weights_of(current.target))
            counts["updates"] += index > 0
            counts += one_round(current, server, 1000 * seed + index)
        counts["mixed_batches"] = server.probe("count_mixed_batches")
    return counts
