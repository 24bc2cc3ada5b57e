"""What runs around each step of a scheduler: decides it, hands it to the driver and counts it."""

import random
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specdial.catalog import methods
from specdial.control.hindsight import REQUESTS, replay
from specdial.control.load import HIDDEN_STATES, IMAGES
from specdial.control.lookup_yields import LookupTally
from specdial.control.modes import SKIPPED
from specdial.control.switch import Switch
from specdial.runtime import load
from specdial.runtime.base import (
    NO_STEP,
    Batch,
    Driver,
    Forward,
    Request,
    Result,
    Sampling,
    Scheduler,
    Step,
)
from specdial.runtime.clock import StepClock
from specdial.runtime.lookup.proposer import read_notes
from specdial.runtime.reports.metrics import Metrics
from specdial.runtime.requests.accept_rates import ProposedDrafts
from specdial.runtime.requests.hidden import FinalStates
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.wrapping import wrap

CONTEXT_EVERY = 4  # steps between two readings of a batch's mean context


class Serving(NamedTuple):
    """What the loop needs to know of the server."""

    decode_mode: object  # SGLang's ForwardMode.DECODE. Its predicates cost more than a decision.
    multimodal: bool
    disaggregated: bool
    overlaps: bool


@dataclass(eq=False)
class StepLoop:
    """A step is decided in `_run_batch`, run in `_forward` and counted in `_process`.

    Under overlap scheduling the next step is decided and run before this one is counted.
    """

    scheduler: Scheduler
    serving: Serving
    switch: Switch
    driver: Driver
    sampling: Sampling
    guard: SamplingGuard
    clock: StepClock
    final_states: FinalStates
    proposed: ProposedDrafts
    metrics: Metrics | None = None
    shared: load.SharedLoad | None = None  # under DP attention
    step: Step = field(default=NO_STEP, init=False)  # the latest
    batch: Batch = field(default=None, init=False)  # the latest
    # The latest step's requests, if only their number mattered, and no draft model keeps a backlog.
    ordinary: list[Request] | None = field(default=None, init=False)
    timed: Step = field(default=NO_STEP, init=False)  # the latest that the clock began
    context: float = field(default=0, init=False)  # its requests' mean
    context_due: int = field(default=0, init=False)  # the learner's step at which to read it again

    def install(self) -> None:
        self.switch.learner.replay = self._replay
        wrap(self.scheduler, "run_batch", self._run_batch)
        wrap(self.scheduler.draft_worker, "forward_batch_generation", self._forward)
        wrap(self.scheduler, "process_batch_result", self._process)

    def _run_batch(self, stock: Any, batch: Batch, *args: Any, **kwargs: Any) -> Result:
        decodes = batch.forward_mode is self.serving.decode_mode
        same = decodes and batch.reqs == self.ordinary and not batch.is_extend_in_batch
        if same and batch is self.batch:
            if self.switch.measuring or not self.switch.repeats():
                self._decide_again(batch)
        elif decodes or not batch.forward_mode.is_prebuilt():
            self.batch, self.step = batch, self._decide(batch)
            self.driver.prepare(batch)
            self.sampling.prepare(batch.reqs)
        return stock(batch, *args, **kwargs)

    def _decide(self, batch: Batch) -> Step:
        switch, driver, serving = self.switch, self.driver, self.serving
        if self.shared:
            now = self.shared.agreed
        else:
            now = load.local_load(batch, self.scheduler.running_batch.reqs, self.guard)
        eager = now.unverifiable == HIDDEN_STATES
        self.ordinary = None
        kind = batch.forward_mode
        if batch.is_extend_in_batch or (kind is not serving.decode_mode and kind.is_extend()):
            # Only the draft's own extend has the embeddings of images. A larger code may hide them.
            images = now.unverifiable >= IMAGES and serving.multimodal
            # A PD peer may speculate at once on what it is sent, so it needs a proposal.
            drafts = switch.prefill(now) or serving.disaggregated or images
            depth = switch.full_depth if drafts else 0
            return Step(depth, True, now, eager, mode=depth)
        owed = driver.upkeep.owed(batch.reqs) if driver.any_parked else None
        skipped, depth = divmod(mode := switch.decode(now, owed), SKIPPED)
        catches_up = owed is not None and (depth > skipped or switch.catching_up)
        # Under DP attention the agreed load does not say which rank has them.
        declining = self.guard.declining(batch.reqs) if now.declining or self.shared else ()
        if switch.measuring:
            switch.learner.tally.count(len(batch.reqs), len(declining))
        switch.ledger.launched()
        special = self.shared or now.unverifiable or now.declining
        if not special and driver.upkeep.name != methods.CATCH_UP:
            self.ordinary = list(batch.reqs)
        cause, trust = switch.cause, switch.trust
        return Step(depth, False, now, eager, catches_up, declining, cause, skipped, trust, mode)

    def _decide_again(self, batch: Batch) -> None:
        """Most steps have the last one's requests. A call that is saved is a cache miss too."""
        switch, step = self.switch, self.step
        mode = switch.decode(step.load)
        if switch.measuring:
            switch.learner.tally.count(step.load.running, 0)
        switch.ledger.launched()
        cause, trust = switch.cause, switch.trust if switch.lookups else step.trust
        if (mode, cause, trust) != (step.mode, step.cause, step.trust):
            skipped, depth = divmod(mode, SKIPPED)
            self.step = step._replace(
                depth=depth, skipped=skipped, mode=mode, cause=cause, trust=trust
            )
            self.driver.prepare(batch)

    def _replay(self, tally: LookupTally, trust: int) -> None:
        reqs = self.scheduler.running_batch.reqs
        drawn = random.Random(self.switch.learner.steps).sample(reqs, min(len(reqs), REQUESTS))
        texts = ((req.origin_input_ids, req.output_ids) for req in drawn)
        if lookups := self.switch.lookups:
            replay(texts, tally, trust, lookups.span)

    def _forward(self, stock: Forward, batch: Batch, **kwargs: Any) -> Result:
        """Runs on the forward stream, where the clock's events have to be."""
        step, driver = self.step, self.driver
        drafts = step.depth > step.skipped and not step.prefill
        if step.depth and step is not self.proposed.step and not self.serving.overlaps:
            self.proposed.expect(step, batch.reqs)  # The v1 worker counts a verify as it runs.
        if (self.switch.measuring and self.switch.learner.timed) or self.clock.running:
            self._time(batch, step)
        if step.catches_up:
            tokens = driver.upkeep.catch_up(batch, wholly=drafts)
            self.switch.counters.caught_up_tokens += tokens
            self.clock.caught_up(tokens)
        if drafts and driver.any_parked:
            driver.resume(batch)
            self.clock.restart()
        if step.eager or step.declining:
            result = self._forward_specially(stock, batch, step, kwargs)
        else:
            result = driver.forward(stock, batch, step, **kwargs)
        if drafts and self.ordinary is None:
            driver.upkeep.after_speculating(batch)
        result.specdial_step = step  # under overlap it is processed after the next decision
        return result

    def _forward_specially(
        self, stock: Forward, batch: Batch, step: Step, kwargs: dict[str, Any]
    ) -> Result:
        with self.sampling.declining(batch, step.declining):
            if not step.eager:
                return self.driver.forward(stock, batch, step, **kwargs)
            with self.final_states.watching():
                result = self.driver.forward(stock, batch, step, **kwargs)
                return self.final_states.substitute(result)

    def _time(self, batch: Batch, step: Step) -> None:
        learner = self.switch.learner
        if learner.timed and self.switch.measuring and not (step.prefill or step.load.unverifiable):
            if step is not self.timed or learner.steps >= self.context_due:
                self.timed, self.context_due = step, learner.steps + CONTEXT_EVERY
                self.context = load.mean_context(batch.reqs) or learner.planner.context
            self.clock.begin((step.mode, step.load.running, self.context), learner.timings)
        elif self.clock.running and step.prefill and step.load.running:
            self.clock.end()  # with requests still running, the server has not been idle
        elif self.clock.running:
            self.clock.interrupt()

    def _process(self, stock: Any, batch: Batch, result: Result) -> None:
        step = getattr(result, "specdial_step", NO_STEP)  # A prebuilt batch runs no step.
        if verified := step.depth and batch.forward_mode is self.serving.decode_mode:
            if step is not self.proposed.step:
                self.proposed.expect(step, batch.reqs)
            self.proposed.add_batch(len(batch.reqs))
        stock(batch, result)
        accepted = self.driver.accepted(result) if verified else []
        if step.prefill or step is NO_STEP:
            self.switch.ledger.prefilled()
        else:
            self.switch.ledger.decoded(
                step.mode, step.cause, step.load.running, self.step.prefill, accepted
            )
        if verified:
            self._count_verify(step, result, accepted)
        if self.step.prefill:  # Under overlap, that verify came before it.
            self.switch.end_stretch()
        if self.metrics:
            reqs = batch.reqs  # an idle DP rank has none, step after step
            ends = bool(reqs) and reqs[-1].finished() and all(req.finished() for req in reqs)
            self.metrics.publish(ends)

    def _count_verify(self, step: Step, result: Result, accepted: list[int]) -> None:
        notes = result.specdial_notes if self.switch.lookups else None
        guesses = None if notes is None else read_notes(notes, result.next_token_ids)
        if step.declining:  # They say nothing of the guesses.
            rows = sorted(set(range(len(accepted))) - set(step.declining))
            accepted = [accepted[row] for row in rows]
            guesses = guesses and [guesses[row] for row in rows]
        self.switch.verified(step.mode, accepted, guesses, step.trust)
