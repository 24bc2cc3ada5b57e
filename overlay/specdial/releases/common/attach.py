"""Attaches the switch to one scheduler. A driver runs the steps that it decides on."""

import functools
import logging
import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.distributed.parallel_state import get_world_group

import specdial
from specdial import releases
from specdial.catalog import methods
from specdial.catalog.supported import RELEASES
from specdial.control.auto import Learner, Planner
from specdial.control.settings import STOCK_DEPTH, THRESHOLD, flag
from specdial.control.switch import OPT_OUT, Counters, Load, Switch
from specdial.errors import SpecdialError
from specdial.releases.common import (
    forecast,
    reserve,
    saved_state,
    selfcheck,
    verify_buffers,
    windows,
)
from specdial.releases.common.launch import read_settings
from specdial.releases.common.live import LOCAL_BROADCAST, LiveControl
from specdial.releases.common.records import Records
from specdial.releases.common.step_hooks import StepHooks
from specdial.runtime.base import NO_STEP, Driver, Sampling
from specdial.runtime.clock import StepClock
from specdial.runtime.graphs import fit
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.fit import Pool
from specdial.runtime.graphs.plan import GraphPlan
from specdial.runtime.ranks import SharedLearner
from specdial.runtime.reports.metrics import Metrics
from specdial.runtime.requests.accept_rates import ProposedDrafts
from specdial.runtime.requests.hidden import FinalStates
from specdial.runtime.requests.sampling import SamplingGuard
from specdial.runtime.weights.updates import route_updates
from specdial.wrapping import wrap

logger = logging.getLogger("specdial")

# Before 1.0.1 these are applied by position, which a tree's accepted path does not follow.
IN_A_TREE = {"penalties", "min_new_tokens"}
WHILE_OFF = {
    methods.FILL: "the draft's KV is filled",
    methods.KEPT_WARM: "the draft's KV is kept warm by its own extend, because {}",
    methods.CATCH_UP: "the draft does not run, and catches up later",
    methods.TRIE: "nothing is looked up",
    methods.SHARED: "the draft does not run, and has no KV of its own",
}


def count_passes(counters: Counters, owner: Any, method: str, passes: int) -> None:
    """Counts at the runners, since a graph's replay runs no Python of the model."""

    def counted(stock: Any, *args: Any, **kwargs: Any) -> Any:
        counters.draft_forwards += passes
        return stock(*args, **kwargs)

    if owner is not None:
        wrap(owner, method, counted)


def require_known(name: str, known: Any) -> str:
    if name not in known:
        raise SpecdialError(
            f"specdial cannot switch SGLang's {name}, only {', '.join(known)}. "
            f"Remove {flag(THRESHOLD)}."
        )
    return name


class BaseAttachment(StepHooks, ABC):
    """Made before the scheduler's workers exist. `attach` is called once they do."""

    def __init__(self, release: str, scheduler: Any, spec: Any, graphs: bool) -> None:
        """`spec` has the resolved arguments of speculation as attributes."""
        self.release = RELEASES[release]
        self.scheduler = scheduler
        self.spec = spec
        self.settings = read_settings(spec)
        self.method = methods.named(spec.speculative_algorithm)
        launch = releases.load(release, "launch")
        self.preview = launch.describe(scheduler.server_args)
        self.graph_cost = forecast.expected_cost(self.preview)  # until the weights are loaded
        self.capture = Capture(
            self.graph_cost.plan,
            forecast.setup(self.preview),
            self.preview.args.device,
            get_world_group,
        )
        self.has_graphs = graphs
        verify_buffers.fit(max(self.widths.values()))
        self.records = Records(self.preview.args, max(self.widths.values()))
        if not self.release.since("1.0.1"):
            windows.mend_flashinfer()
        self.counters = Counters()
        self.proposed = ProposedDrafts(forecast.whole_plan(self.preview).widths)
        self.facts: dict[str, Any] = {"release": release}  # the fixed fields of the status
        self.facts.update(version=specdial.__version__, method=self.method.algorithm)
        self.step = NO_STEP  # the latest
        self.ordinary: list[Any] | None = None  # its requests, if only their number mattered
        self.shares_load = False  # with the other ranks of DP attention
        self.agreed = Load(0, 0)  # by them, for the next step
        self.metrics: Metrics | None = None
        # A PD peer may speculate at once on what it is sent, so it needs a proposal.
        self.always_drafts_prefill = scheduler.server_args.disaggregation_mode != "null"

    @property
    def graphs(self) -> GraphPlan:
        return self.capture.plan

    @property
    def widths(self) -> Mapping[int, int]:
        return self.graphs.widths

    @abstractmethod
    def attach_steps(self) -> Driver:
        """Under DP attention it also calls `share_load`."""

    @property
    @abstractmethod
    def why(self) -> str:
        """Why SGLang picked this worker."""

    @property
    @abstractmethod
    def group(self) -> Any:
        """The target's tensor-parallel group."""

    @abstractmethod
    def speaks_for_its_requests(self) -> bool:
        """True on one of the ranks that serve the same requests."""

    @abstractmethod
    def answer_update(self, refusal: str | None) -> Any:
        """The reply to a live change, which has been made unless it was refused."""

    def find_driver(self) -> Callable[..., Driver]:
        """The function that builds one for the worker that SGLang has made."""
        drivers = self.method.drivers.get(self.release.adapter, {})
        worker = require_known(type(self.scheduler.draft_worker).__name__, drivers)
        build: Callable[..., Driver] = pkgutil.resolve_name(drivers[worker])
        return build

    def attach(self) -> None:
        scheduler, target = self.scheduler, self.scheduler.tp_worker.model_runner
        self.driver = self.attach_steps()
        self.driver.start()
        self._note_choices()
        self.switch = self._make_switch()
        for depth, why in self.capture.dropped.items():
            self.switch.drop(depth, why)
        if self.switch.watched:
            self.metrics = Metrics(self.switch, scheduler.metrics_collector.labels)
        self._attach_sampling()
        hears_alone = self.shares_load and getattr(self.preview.args, LOCAL_BROADCAST, False)
        self.live = LiveControl(self.switch, self.answer_update, self._is_idle, hears_alone)
        self.live.on_change = self._publish_now
        self.clock = StepClock(target.req_to_token_pool.req_to_token.device, self.group.world_size)
        self.final_states = FinalStates(target.model)
        wrap(scheduler, "run_batch", self._run_batch)
        wrap(scheduler.draft_worker, "forward_batch_generation", self._forward)
        self.records.attach(scheduler)
        wrap(scheduler, "process_batch_result", self._process)
        wrap(scheduler, "get_internal_state", self.live.report)
        wrap(scheduler, "set_internal_state", self.live.update)
        route_updates(scheduler, self.release, self.live.together)
        if self.switch.logs:
            self._announce()

    def _is_idle(self) -> bool:
        batches = filter(None, (self.scheduler.running_batch, self.scheduler.last_batch))
        return all(request.finished() for batch in batches for request in batch.reqs)

    def _note_choices(self) -> None:
        self.facts.update(
            worker=type(self.scheduler.draft_worker).__name__,
            off_step=self.driver.off_step,
            draft_upkeep=self.driver.upkeep.name,
            draft_upkeep_reason=self.driver.upkeep.reason,
        )

    def _attach_sampling(self) -> None:
        module, spec = releases.load(self.release.version, "sampling"), self.spec
        chain = self.method.drafts_a_chain(spec)
        self.sampling: Sampling = module.attach(self.scheduler, chain, max(self.widths.values()))
        unverifiable = {*self.driver.unverifiable, "return_hidden_states"}
        declined = set(self.driver.declined)
        if OPT_OUT not in declined:
            unverifiable.add(OPT_OUT)
        if not (chain or self.release.since("1.0.1")):
            declined |= IN_A_TREE
        self.guard = SamplingGuard(unverifiable, declined)

    def _make_switch(self) -> Switch:
        group, speaks = self.group, self.speaks_for_its_requests()
        make_learner: Callable[[Planner], Learner] = Learner
        if group.world_size > 1:
            counts = speaks if self.shares_load else None
            make_learner = functools.partial(SharedLearner, group=group, counts=counts)
        layers = self.preview.target.num_hidden_layers
        return Switch(
            self.settings,
            self.widths,
            self.has_graphs,
            counters=self.counters,
            facts=self.facts,
            make_learner=make_learner,
            logs=group.rank_in_group == 0,
            watched=self.scheduler.server_args.enable_metrics and speaks,
            reach=fit.reach(self.graphs, layers),
            threshold_depth=STOCK_DEPTH if self.preview.own_range else None,
            drafts_a_block=self.method.drafts_a_block,
        )

    def _announce(self) -> None:
        upkeep = self.driver.upkeep
        logger.info(
            "specdial: attached to %s, which SGLang picked because %s; %s; while off, %s.",
            self.facts["worker"],
            self.why,
            self.settings.describe(),
            WHILE_OFF[upkeep.name].format(upkeep.reason),
        )
        reserve.announce(self.graph_cost, self.preview.args.enable_memory_saver)
        if self.has_graphs and self.capture.setup.lower_depths:
            reserve.report(self.graph_cost, self.capture, self.driver.depths)

    def fit_into(self, pool: Pool) -> int:
        """On all ranks at once, when the KV pool is about to be sized. Returns the cap for all."""
        self.graph_cost = forecast.fit(self.preview, pool)
        self.capture.plan, cap = self.graph_cost.plan, self.graph_cost.max_running_requests
        if cap < self.preview.args.max_running_requests and not get_world_group().rank_in_group:
            reserve.announce_cap(cap)
        return cap

    def tuning_batch(self, requests: int) -> int:
        """Requests for FlashInfer's tuning pass, which verifies them all and keeps their logits.

        It needs as many tokens as the largest step has, off or on.
        """
        full, step = self.graphs.full_depth, self.graphs.alignment
        verified = (
            max(ceiling, self.graphs.limits.get(depth, 0)) * self.widths[depth]
            for depth, ceiling in self.graphs.ceilings.items()
        )
        needed = max(requests, *verified) / self.widths[full]
        return min(requests, math.ceil(min(needed, requests) / step) * step)

    def self_check(self) -> None:
        """Called once the scheduler is whole, before it takes a request."""
        self.facts["self_check"] = selfcheck.verdict(self)
        self._note_choices()  # the check may have replaced them
        self.facts["auto_state"] = saved_state.attach(self)  # and dropped some of auto's depths
        self.proposed.attach(self.scheduler)
        self._publish_now()

    def _publish_now(self) -> None:
        """An idle server has no step that would."""
        if self.metrics:
            self.metrics.publish(going_idle=True)
