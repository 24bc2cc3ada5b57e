"""Builds the depths below the full one. A depth that fails, or finds no room, costs only itself."""

import gc
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from specdial.control.settings import MAX_BATCH, flag
from specdial.errors import SpecdialError
from specdial.runtime.graphs import footprint
from specdial.runtime.graphs.memory import Setup, estimate
from specdial.runtime.graphs.plan import GraphPlan

logger = logging.getLogger("specdial")

# Shares of the memory that is free at first, which is also the activations' room.
BEYOND_RESERVE, LEFT_FREE = 0.1, 0.5
LEAST_REACH = 8  # requests. A depth that cannot have graphs for this many is dropped.
PATIENCE = timedelta(minutes=2)  # of a rank that failed, for the others to fail too
NO_LIMIT = timedelta(0)  # beyond the group's own


class Outcome(NamedTuple):
    """The worst of all ranks."""

    failed: bool
    taken: int  # bytes
    free: int


class Capture:
    def __init__(
        self, plan: GraphPlan, setup: Setup, device: str, world: Callable[[], Any]
    ) -> None:
        """`world` gives SGLang's group of all ranks, once they have one."""
        self.plan, self.setup, self.device, self.world = plan, setup, device, world
        self.dropped: dict[int, str] = {}  # with what befell each
        self.taken = self.free = 0  # bytes of the device

    @property
    def order(self) -> list[int]:
        """Those that matter most come first, while there is surely room."""
        depths = self.plan.widths.keys() - {self.plan.full_depth, *self.dropped}
        return sorted(depths, key=lambda depth: (depth > 0, depth != self.plan.stock.depth, depth))

    def build(
        self,
        make: Callable[[int], None],
        discard: Callable[[int], None],
        replace_off: Callable[[], bool] = lambda: False,
    ) -> None:
        """On all ranks at once. `replace_off` chooses another kind of off step, if there is one."""
        free = self.free = self._agree(None, 0).free
        reserved = sum(estimate(self.plan, self.setup).by_depth.values())
        budget = reserved + BEYOND_RESERVE * free
        expected = 0  # of the depths built so far
        for depth in self.order:
            if depth and self.device != "cpu":
                overrun = max(self.taken / max(expected, 1), 1)
                # What is free also shows the growth of the pool for graphs' activations.
                room = min(budget - self.taken, self.free - LEFT_FREE * free)
                self._shrink(depth, room / overrun)
            if depth in self.dropped:
                continue
            failure = self._attempt(depth, make, discard)
            if failure and not depth and replace_off():
                self._warn(
                    "SGLang's slower verify pass runs while off, since decode steps %s", failure
                )
                failure = self._attempt(depth, make, discard)
            if not failure:
                expected += self._needs(depth)
            elif depth:
                self._drop(depth, failure)
            else:
                raise SpecdialError(
                    f"The steps without speculation {failure}. If memory ran out, lower "
                    "--max-running-requests or --mem-fraction-static."
                )

    def _needs(self, depth: int) -> int:
        return estimate(self.plan, self.setup).by_depth[depth]

    def _shrink(self, depth: int, room: float) -> None:
        planned = self.plan.reach(depth)
        while self._needs(depth) > room:
            sizes = self.plan.of_target[depth]
            shared = (size for size in sizes if size % self.plan.alignment == 0)
            half = max((size for size in shared if size <= sizes[-1] / 2), default=0)
            if half < LEAST_REACH:
                self._drop(depth, "has no memory left for its graphs")
                return
            self.plan = self.plan.up_to(depth, half)
        if (reach := self.plan.reach(depth)) < planned:
            self._warn(
                "graphs take more memory than was reserved, so depth %d has them for %d requests, "
                "not %d",
                *(depth, reach, planned),
            )

    def _attempt(
        self, depth: int, make: Callable[[int], None], discard: Callable[[int], None]
    ) -> str | None:
        """Returns how it failed, if it did on any rank."""
        started, held = time.perf_counter(), footprint.held_bytes(self.device)
        error = None
        try:
            make(depth)
        except SpecdialError:
            raise
        except Exception as raised:  # SGLang raises a bare Exception for a capture
            logger.debug("specdial: depth %d could not be built.", depth, exc_info=True)
            error = str(raised).strip().partition("\n")[0] or type(raised).__name__
        outcome = self._agree(error and f"depth {depth}: {error}", held)
        self.free = outcome.free
        if outcome.failed:
            discard(depth)
            gc.collect()
            return f"could not be captured ({error or 'on another rank'})"
        self.taken += outcome.taken
        self.announce(depth, time.perf_counter() - started)
        return None

    def _agree(self, error: str | None, held_before: int) -> Outcome:
        taken = footprint.held_bytes(self.device) - held_before
        worst = torch.tensor([bool(error), taken, -footprint.free_bytes(self.device)], device="cpu")
        if self.world().world_size > 1:
            most = torch.distributed.ReduceOp.MAX
            work = torch.distributed.all_reduce(worst, most, self.world().cpu_group, async_op=True)
            try:
                work.wait(PATIENCE if error else NO_LIMIT)
            except RuntimeError as silence:  # the others wait for this rank inside a forward pass
                raise SpecdialError(
                    f"Graphs could not be captured on one rank alone ({error or silence}). If "
                    f"memory ran out, lower {flag(MAX_BATCH)} or --mem-fraction-static."
                ) from None
        failed, taken, least_free = worst.tolist()
        return Outcome(bool(failed), max(taken, 0), -least_free)

    def announce(self, depth: int, seconds: float) -> None:
        if (sizes := self.plan.of_target[depth]) and not self.world().rank_in_group:
            logger.info(
                "specdial: depth %d has %d graphs of the target, for up to %d requests. With the "
                "draft's, they took %.1f s.",
                *(depth, len(sizes), sizes[-1], seconds),
            )

    def _drop(self, depth: int, why: str) -> None:
        self.dropped[depth] = why
        self._warn("depth %d %s, and will not be used", depth, why)

    def _warn(self, text: str, *values: object) -> None:
        if not self.world().rank_in_group:
            logger.warning(f"specdial: {text}.", *values)
