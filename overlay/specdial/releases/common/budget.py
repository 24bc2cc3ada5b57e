"""One scheduler's graphs: their plan, and the memory that is set aside for them."""

import math

from sglang.srt.distributed.parallel_state import get_world_group

from specdial.releases.common import forecast, reserve
from specdial.releases.common.preview import Preview
from specdial.runtime.base import DepthStates
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.fit import Pool
from specdial.runtime.graphs.plan import GraphPlan


class GraphBudget:
    def __init__(self, preview: Preview) -> None:
        self.preview = preview
        # SGLang sizes some buffers before it loads weights, so the first plan assumes their size.
        self.cost = forecast.expected_cost(preview)
        setup = forecast.setup(preview)
        self.capture = Capture(self.cost.plan, setup, preview.args.device, get_world_group)

    @property
    def plan(self) -> GraphPlan:
        return self.capture.plan

    @property
    def widest(self) -> int:
        """The most tokens that a step verifies for a request."""
        return max(self.plan.widths.values())

    def fit_into(self, pool: Pool) -> int:
        """On all ranks at once, when the KV pool is about to be sized. Returns the cap for all."""
        self.cost = forecast.fit(self.preview, pool)
        self.capture.plan, cap = self.cost.plan, self.cost.max_running_requests
        if cap < self.preview.args.max_running_requests and not get_world_group().rank_in_group:
            reserve.announce_cap(cap)
        return cap

    def tuning_batch(self, requests: int) -> int:
        """Requests for FlashInfer's tuning pass, which verifies them all and keeps their logits.

        It needs as many tokens as the largest step has, off or on.
        """
        plan, step = self.plan, self.plan.alignment
        verified = (
            max(ceiling, plan.limits.get(depth, 0)) * plan.widths[depth]
            for depth, ceiling in plan.ceilings.items()
        )
        needed = max(requests, *verified) / plan.widths[plan.full_depth]
        return min(requests, math.ceil(min(needed, requests) / step) * step)

    def announce(self, depths: DepthStates) -> None:
        if self.preview.args.pp_size > 1:  # Its stages reserve nothing.
            return
        reserve.announce(self.cost, self.preview.args.enable_memory_saver)
        if self.plan.sizes and self.capture.setup.lower_depths:
            reserve.report(self.cost, self.capture, depths)
