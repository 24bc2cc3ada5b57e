"""Keeps `auto` the same on every rank, with CPU collectives on agreed steps."""

from typing import Any

import torch

from specdial.control.auto import Planner
from specdial.control.learner import Learner
from specdial.control.plan import Plan
from specdial.control.yields import Tally


class SharedLearner(Learner):
    """The first rank's timings decide."""

    def __init__(self, planner: Planner, group: Any, counts: bool | None) -> None:
        """`counts` is None if all ranks serve the same requests. Otherwise it says whether this
        rank reports its requests' acceptance, which one rank of each DP group does."""
        super().__init__(planner)
        self.group, self.counts = group, counts

    def pool(self, tally: Tally) -> None:
        if self.counts is not None:
            pooled = torch.tensor(tally.encode(), device="cpu") * self.counts
            torch.distributed.all_reduce(pooled, group=self.group.cpu_group)
            tally.decode(pooled.tolist())

    def share(self, plan: Plan) -> Plan:
        numbers = torch.tensor(plan.encode(), device="cpu")
        torch.distributed.broadcast(numbers, self.group.ranks[0], group=self.group.cpu_group)
        return Plan.decode(numbers.tolist())
