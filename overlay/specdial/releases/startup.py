"""A scheduler's start-up. The patches call the three phases of `Attachment` in their order."""

import functools
import logging
from collections.abc import Callable

from sglang.srt.model_executor.forward_batch_info import ForwardMode

import specdial
from specdial.catalog import features, methods
from specdial.catalog.supported import RELEASES
from specdial.control.auto import Planner
from specdial.control.changes import on_threshold
from specdial.control.learner import Learner
from specdial.control.load import OPT_OUT
from specdial.control.settings import STOCK_DEPTH
from specdial.control.status import Counters, Status
from specdial.control.switch import Switch
from specdial.releases import adapters
from specdial.releases.common import saved_state, verify_buffers, windows
from specdial.releases.common.budget import GraphBudget
from specdial.releases.common.launch import read_settings
from specdial.releases.common.records import Records
from specdial.releases.common.selfcheck import Checker
from specdial.runtime.base import Driver, Scheduler
from specdial.runtime.clock import StepClock
from specdial.runtime.graphs import fit
from specdial.runtime.live import LOCAL_BROADCAST, LiveControl
from specdial.runtime.load import SharedLoad
from specdial.runtime.ranks import SharedLearner
from specdial.runtime.reports.metrics import Metrics
from specdial.runtime.requests import prefixes
from specdial.runtime.requests.accept_rates import ProposedDrafts
from specdial.runtime.requests.hidden import FinalStates
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.runtime.step_loop import Serving, StepLoop
from specdial.runtime.weights.updates import route_updates

logger = logging.getLogger("specdial")

# Before 1.0.1 these are applied by position, which a tree's accepted path does not follow.
IN_A_TREE = {"penalties", "min_new_tokens"}


class Attachment:
    def __init__(self, release: str, scheduler: Scheduler) -> None:
        """Before the workers exist: plans the graphs, and hooks the places that size memory."""
        self.release = RELEASES[release]
        self.scheduler = scheduler
        self.preview = adapters.launch(release).describe(scheduler.server_args)
        self.method = methods.named(self.preview.args.speculative_algorithm)
        self.budget = GraphBudget(self.preview)
        verify_buffers.fit(self.budget.widest)
        self.records = Records(self.preview.args, self.budget.widest)
        if not (self.release.since("1.0.1") or features.WINDOWS in features.lacking):
            windows.mend_flashinfer()
        self.counters = Counters()
        self.wiring = adapters.wiring(release)(scheduler, self.budget, self.counters)
        self.verdict: str | None = None  # of the self-check
        self.auto_state: str | None = None  # what became of `auto`'s state file

    def attach(self) -> None:
        """Once SGLang has loaded the weights and captured its graphs: builds the step loop."""
        scheduler, wiring, args = self.scheduler, self.wiring, self.preview.args
        target = scheduler.tp_worker.model_runner
        chain = self.method.drafts_a_chain(wiring.spec)

        driver = self.driver = wiring.driver()
        driver.start()
        switch = self.switch = self._make_switch()
        guard = self._make_guard(driver, chain)
        metrics = Metrics(switch, scheduler.metrics_collector.labels) if switch.watched else None

        hears_alone = wiring.has_dp_attention and getattr(args, LOCAL_BROADCAST, False)
        live = LiveControl(switch, self.status, wiring.answer_update, metrics, hears_alone)
        shared = None
        if wiring.has_dp_attention:
            shared = SharedLoad(scheduler, guard, live)
            wiring.share(shared)

        serving = Serving(
            decode_mode=ForwardMode.DECODE,
            multimodal=self.preview.target.is_multimodal,
            disaggregated=args.disaggregation_mode != "null",
            overlaps=not args.disable_overlap_schedule,
        )
        self.loop = StepLoop(
            scheduler,
            serving,
            switch,
            driver,
            wiring.sampling(chain, self.budget.widest),
            guard,
            StepClock(target.req_to_token_pool.req_to_token.device, wiring.group.world_size),
            FinalStates(target.model),
            ProposedDrafts(self.budget.plan.widths, switch.full_depth),
            metrics,
            shared,
        )
        self.loop.install()
        self.records.attach(scheduler)
        live.install(scheduler)
        if features.WEIGHT_UPDATES not in features.lacking:  # or else their routes refuse
            route_updates(scheduler, self.release, live.together)
        if switch.logs:
            self._announce()

    def self_check(self) -> None:
        """Once the scheduler is whole, before it takes a request: proves each kind of step."""
        scheduler, switch, group = self.scheduler, self.switch, self.wiring.group
        if self.release.since("1.0.1"):  # The radix cache is built after the step loop.
            prefixes.reuse_whole(scheduler.tree_cache, self.preview.args)
        rehearsal = adapters.rehearsal(self.release.version)
        checker = Checker(scheduler, self.budget, switch, self.driver, group, rehearsal)
        self.verdict = checker.verdict()
        # The check may have dropped a depth, and a saved state is for one range of depths.
        saved_state.attach(self.preview, self.release.version, switch, group, self._note_auto_state)
        self.loop.proposed.attach(scheduler)
        if metrics := self.loop.metrics:
            metrics.verdict = self.verdict
            metrics.publish(going_idle=True)

    def status(self) -> Status:
        scheduler, upkeep = self.scheduler, self.driver.upkeep
        batches = filter(None, (scheduler.running_batch, scheduler.last_batch))
        return {
            "dp_rank": self.wiring.dp_rank,
            "release": self.release.version,
            "version": specdial.__version__,
            "method": self.preview.method_name,
            "worker": type(scheduler.draft_worker).__name__,
            "off_step": self.driver.off_step,
            "draft_upkeep": upkeep.name,
            "draft_upkeep_reason": upkeep.reason,
            "self_check": self.verdict,
            "auto_state": self.auto_state,
            **self.switch.status(),
            "on_threshold": on_threshold(self.switch, scheduler.max_running_requests),
            "idle": all(request.finished() for batch in batches for request in batch.reqs),
        }

    def _make_switch(self) -> Switch:
        group, speaks = self.wiring.group, self.wiring.speaks_for_its_requests
        plan = self.budget.plan
        make_learner: Callable[[Planner], Learner] = Learner
        if group.world_size > 1:
            counts = speaks if self.wiring.has_dp_attention else None
            make_learner = functools.partial(SharedLearner, group=group, counts=counts)
        lookups = self.driver.lookups
        # DP ranks see different results, and a draft model pays dearly for each step that it skips.
        if lookups and not (
            self.wiring.has_dp_attention or self.driver.upkeep.name == methods.CATCH_UP
        ):
            lookups = lookups._replace(by_stretch=True)
        switch = Switch(
            read_settings(self.preview.args),
            plan.widths,
            bool(plan.sizes),
            counters=self.counters,
            make_learner=make_learner,
            logs=group.rank_in_group == 0,
            watched=self.scheduler.server_args.enable_metrics and speaks,
            reach=fit.reach(plan, self.preview.target.num_hidden_layers),
            threshold_depth=STOCK_DEPTH if self.preview.own_range else None,
            drafts_a_block=self.method.drafts_a_block,
            lookups=lookups,
            full_depth=plan.full_depth,
        )
        for depth, why in self.budget.capture.dropped.items():
            switch.drop(depth, why)
        return switch

    def _make_guard(self, driver: Driver, chain: bool) -> SamplingGuard:
        unverifiable = {*driver.unverifiable, "return_hidden_states"}
        declined = set(driver.declined)
        if OPT_OUT not in declined:
            unverifiable.add(OPT_OUT)
        if not (chain or self.release.since("1.0.1")):
            declined |= IN_A_TREE
        return SamplingGuard(unverifiable, declined)

    def _note_auto_state(self, outcome: str) -> None:
        self.auto_state = outcome

    def _announce(self) -> None:
        upkeep = self.driver.upkeep
        logger.info(
            "specdial: attached to %s, which SGLang picked because %s; %s; while off, %s.",
            type(self.scheduler.draft_worker).__name__,
            self.preview.why,
            self.switch.settings.describe(),
            methods.WHILE_OFF[upkeep.name].format(upkeep.reason),
        )
        self.budget.announce(self.driver.depths)
