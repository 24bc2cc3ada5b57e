"""A simulated server of requests: a queue, prefills, a KV pool, and decode steps by the switch."""

import random
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from specdial.control.costs import Timing
from specdial.control.load import Load
from specdial.control.modes import depth_of, drafted_of
from specdial.files.arrivals import Arrival
from specdial.tools.simulation.engine import measured
from specdial.tools.simulation.server import Server

CHUNK = 8192  # tokens in one prefill step, which SGLang runs before any decode step
# What the draft adds to a prefill: a layer of 32 and its projection, or the fill's part of that.
DRAFT_PREFILL, FILL_PREFILL = 0.035, 0.012
AGREEMENT = 20  # of the beta distribution of acceptance: requests differ by about 0.1


@dataclass
class Served:
    tokens: int = 0
    seconds: float = 0  # from the first arrival to the last token
    token_seconds: list[float] = field(default_factory=list)  # each request's, after its first
    waits: list[float] = field(default_factory=list)  # from each request's arrival to its end
    # Of each decode step: when it ended, its requests, its depth and its length in seconds.
    steps: list[tuple[float, int, int, float]] = field(default_factory=list)

    @property
    def throughput(self) -> float:
        return self.tokens / self.seconds

    def time_per_token(self, percentile: float) -> float:
        return float(np.percentile(self.token_seconds or [0], percentile))


@dataclass(slots=True)
class _Request:
    held: int  # tokens of the KV pool, for its prompt and its whole answer
    unread: int  # of its prompt
    output: int
    left: int
    log_chance: float  # that a draft position is accepted
    arrived_at: float
    first_token_at: float = 0


class _Run:
    def __init__(self, server: Server, arrivals: list[Arrival], noise: float, seed: int) -> None:
        self.server = server
        self.noise = noise
        self.rng = random.Random(seed)
        self.text = server.text(seed)
        self.switch = server.switch()
        self.switch.learner.replay = lambda *args: self.text.replay(self.switch.requests, *args)
        mean = min(max(server.profile.acceptance, 0.01), 0.99)
        chances = self.text.draws.beta(AGREEMENT * mean, AGREEMENT * (1 - mean), len(arrivals))
        logs = np.log(chances.clip(1e-9, 1 - 1e-9)).tolist()
        self.coming = deque(zip(arrivals, logs, strict=True))
        self.prefilling: deque[_Request] = deque()
        self.running: list[_Request] = []
        self.free = server.kv_tokens
        self.context = 0  # tokens, over the running requests
        self.now = 0.0
        self.drafted = 1  # guesses, in the last decode step
        self.served = Served()

    def run(self) -> Served:
        while self.coming or self.prefilling or self.running:
            self._admit()
            if self.prefilling:
                self._prefill()
            elif self.running:
                self._decode()
            else:
                self.now = self.coming[0][0].seconds
        self.served.seconds = self.now
        return self.served

    def _admit(self) -> None:
        while self.coming and self.coming[0][0].seconds <= self.now:
            (seconds, prompt, output), log_chance = self.coming[0]
            present = len(self.running) + len(self.prefilling)
            if present >= self.server.cap or (present and prompt + output > self.free):
                return
            self.coming.popleft()
            self.free -= prompt + output
            request = _Request(prompt + output, prompt, output, output, log_chance, seconds)
            self.prefilling.append(request)

    def _prefill(self) -> None:
        room, done = CHUNK, []
        while self.prefilling and room:
            request = self.prefilling[0]
            taken = min(request.unread, room)
            request.unread -= taken
            room -= taken
            if not request.unread:
                done.append(self.prefilling.popleft())
        running = len(self.running)
        drafts = self.switch.prefill(Load(running, running + max(len(done), 1)))
        upkeep = DRAFT_PREFILL if drafts else FILL_PREFILL
        self.now += self.server.profile.prefill_seconds(CHUNK - room) * (1 + upkeep)
        for request in done:
            request.first_token_at = self.now
            request.left -= 1
            self.context += request.held - request.left
        self.running += done
        self._retire()

    def _decode(self) -> None:
        requests, learner = len(self.running), self.switch.learner
        mode = self.switch.decode(Load(requests, requests))
        context = self.context / requests
        seconds = self.server.seconds(mode, requests, context)
        timing = Timing(mode, requests, context, measured(seconds, self.noise, self.rng))
        if drafted_of(mode) and not self.drafted:
            seconds += self.server.resume_seconds
        self.drafted = drafted_of(mode)
        self.now += seconds
        self.served.steps.append((self.now, requests, depth_of(mode), seconds))
        self._advance(mode)
        # A real server cannot tell a step's end from the idle time after it.
        if learner.timed and self.switch.measuring and self.running:
            learner.timings.append(timing)

    def _advance(self, mode: int) -> None:
        accepted = [0] * len(self.running)
        if mode:
            logs = np.array([request.log_chance for request in self.running])
            trust, mean = self.switch.trust, self.server.profile.acceptance
            accepted, guesses = self.text.verify(mode, trust, mean, logs)
            self.switch.verified(mode, accepted, guesses, trust)
        self.context += len(accepted) + sum(accepted)
        ended = False
        for request, drafts in zip(self.running, accepted, strict=True):
            request.left -= 1 + drafts
            if request.left <= 0:
                ended = True
        if ended:
            self._retire()

    def _retire(self) -> None:
        for request in self.running:
            if request.left <= 0:
                self.free += request.held
                self.context -= request.held - request.left
                self.served.tokens += request.output
                self.served.waits.append(self.now - request.arrived_at)
                if request.output > 1:
                    seconds = (self.now - request.first_token_at) / (request.output - 1)
                    self.served.token_seconds.append(seconds)
        self.running = [request for request in self.running if request.left > 0]


def serve(server: Server, arrivals: list[Arrival], noise: float = 0.2, seed: int = 0) -> Served:
    """A request has the same acceptance on every server, for one seed."""
    return _Run(server, arrivals, noise, seed).run()
