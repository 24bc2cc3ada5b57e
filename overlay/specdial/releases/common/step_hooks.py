"""What runs around each step of a scheduler: decides it, hands it to the driver and counts it."""

from typing import Any

from sglang.srt.model_executor.forward_batch_info import ForwardMode

from specdial.catalog import methods
from specdial.control.switch import HIDDEN_STATES, IMAGES, Counters, Load, Switch
from specdial.releases.common.launch import Preview
from specdial.releases.common.live import LiveControl
from specdial.runtime import load
from specdial.runtime.base import Batch, Driver, Forward, Result, Sampling, Step
from specdial.runtime.clock import StepClock
from specdial.runtime.reports.metrics import Metrics
from specdial.runtime.requests.accept_rates import ProposedDrafts
from specdial.runtime.requests.hidden import FinalStates
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.wrapping import swapped, wrap

DECODE = ForwardMode.DECODE  # SGLang's predicates cost a step more than the decision does


def is_prefill(batch: Any) -> bool:
    mode = batch.forward_mode
    return bool(batch.is_extend_in_batch or (mode is not DECODE and mode.is_extend()))


class StepHooks:
    """The part of an attachment that runs while it serves. `BaseAttachment` sets these fields."""

    scheduler: Any
    preview: Preview
    switch: Switch
    counters: Counters
    proposed: ProposedDrafts
    driver: Driver
    sampling: Sampling
    guard: SamplingGuard
    live: LiveControl
    clock: StepClock
    final_states: FinalStates
    metrics: Metrics | None
    always_drafts_prefill: bool
    shares_load: bool
    agreed: Load
    step: Step
    ordinary: list[Any] | None

    def share_load(self, synchroniser: Any, info_class: Any) -> None:
        """Adds each rank's load to the counts that DP attention gathers before every step."""

        def measure(stock: Any, *args: Any) -> Any:
            self.agreed = self._load(args[-1])
            return stock(*args)

        def gather(stock: Any, info: Any, *args: Any, **kwargs: Any) -> None:
            packed = load.pack(info.num_tokens_for_logprob, self.agreed)
            if self.live.waiting:
                packed |= load.CHANGE_WAITS
            with swapped(info, num_tokens_for_logprob=packed):
                stock(info, *args, **kwargs)
            gathered = info.global_num_tokens_for_logprob
            info.global_num_tokens_for_logprob, self.agreed = load.unpack(gathered)
            if self.live.waiting and max(gathered) < 0:  # every rank has set the sign bit
                self.live.make_change()

        self.shares_load = True
        wrap(synchroniser, "prepare_mlp_sync_batch", measure)
        wrap(info_class, "all_gather", gather)

    def _load(self, batch: Any) -> Load:
        return load.local_load(batch, self.scheduler.running_batch.reqs, self.guard)

    def _run_batch(self, stock: Any, batch: Batch, *args: Any, **kwargs: Any) -> Result:
        decodes = batch.forward_mode is DECODE
        if decodes or not batch.forward_mode.is_prebuilt():
            same = decodes and batch.reqs == self.ordinary and not batch.is_extend_in_batch
            self.step = self._decide_again() if same else self._decide(batch)
            self.driver.prepare(batch)
            if not same:
                self.sampling.prepare(batch.reqs)
        return stock(batch, *args, **kwargs)

    def _decide(self, batch: Batch) -> Step:
        switch, driver = self.switch, self.driver
        now = self.agreed if self.shares_load else self._load(batch)
        eager = now.unverifiable == HIDDEN_STATES
        self.ordinary = None
        if is_prefill(batch):
            # Only the draft's own extend has the embeddings of images. A larger code may hide them.
            images = now.unverifiable >= IMAGES and self.preview.target.is_multimodal
            drafts = switch.prefill(now) or self.always_drafts_prefill or images
            return Step(switch.full_depth if drafts else 0, True, now, eager)
        owed = driver.upkeep.owed(batch.reqs) if driver.any_parked else None
        depth = switch.decode(now, owed)
        catches_up = owed is not None and (depth > 0 or switch.catching_up)
        # Under DP attention the agreed load does not say which rank has them.
        declining = self.guard.declining(batch.reqs) if now.declining or self.shares_load else ()
        if switch.auto or switch.watched:
            switch.learner.tally.count(len(batch.reqs), len(declining))
        switch.ledger.launched()
        special = self.shares_load or now.unverifiable or now.declining
        if not special and driver.upkeep.name != methods.CATCH_UP:
            self.ordinary = list(batch.reqs)
        return Step(depth, False, now, eager, catches_up, declining, switch.cause)

    def _decide_again(self) -> Step:
        """Most steps have the last one's requests. A call that is saved is a cache miss too."""
        switch, step = self.switch, self.step
        depth = switch.decode(step.load)
        if switch.auto or switch.watched:
            switch.learner.tally.count(step.load.running, 0)
        switch.ledger.launched()
        if depth == step.depth and switch.cause == step.cause:
            return step
        return step._replace(depth=depth, cause=switch.cause)

    def _forward(self, stock: Forward, batch: Batch, **kwargs: Any) -> Result:
        """Runs on the forward stream, where the clock's events have to be."""
        step, driver = self.step, self.driver
        verifies = step.depth > 0 and not step.prefill
        self.proposed.depth = step.depth  # The v1 worker counts a verify as it runs.
        if self.switch.measuring or self.clock.running:
            self._time(batch, step)
        if step.catches_up:
            tokens = driver.upkeep.catch_up(batch, wholly=verifies)
            self.counters.caught_up_tokens += tokens
            self.clock.caught_up(tokens)
        if verifies and driver.any_parked:
            driver.resume(batch)
            self.clock.restart()
        if step.eager or step.declining:
            result = self._forward_specially(stock, batch, step, kwargs)
        else:
            result = driver.forward(stock, batch, step, **kwargs)
        if verifies:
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
            context = load.mean_context(batch.reqs) or learner.planner.context
            self.clock.begin((step.depth, step.load.running, context), learner.timings)
        elif self.clock.running and step.prefill and step.load.running:
            self.clock.end()  # with requests still running, the server has not been idle
        elif self.clock.running:
            self.clock.interrupt()

    def _process(self, stock: Any, batch: Batch, result: Result) -> None:
        step = getattr(result, "specdial_step", None)  # a prebuilt batch runs no step
        if step:
            self.proposed.depth = step.depth
        stock(batch, result)
        if step is None or step.prefill:
            self.switch.ledger.prefilled()
        else:
            self.switch.ledger.decoded(step.depth, step.cause, step.load.running, self.step.prefill)
        if step and step.depth and batch.forward_mode is DECODE:
            accepted = self.driver.accepted(result)
            if step.declining:  # they say nothing of the draft
                declining = set(step.declining)
                accepted = [count for row, count in enumerate(accepted) if row not in declining]
            self.switch.verified(step.depth, accepted)
        if self.metrics:
            reqs = batch.reqs  # an idle DP rank has none, step after step
            ends = bool(reqs) and reqs[-1].finished() and all(req.finished() for req in reqs)
            self.metrics.publish(ends)
