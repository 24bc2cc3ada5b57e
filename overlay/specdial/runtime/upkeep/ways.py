"""The ways to keep a draft's KV cache whole while speculation is off."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from specdial.catalog.methods import CATCH_UP, FILL, KEPT_WARM, SHARED
from specdial.control.arrears import Arrears
from specdial.control.status import Counters
from specdial.runtime.base import Batch, Request
from specdial.runtime.upkeep.backlog import Backlog
from specdial.runtime.upkeep.choice import Extend
from specdial.runtime.upkeep.coverage import Fill
from specdial.runtime.upkeep.fill import prefill_rows
from specdial.runtime.upkeep.fill_graphs import FillGraphs

NoFeatures = Callable[[int], Tensor]  # makes this many rows of zeros, as wide as the draft


class NeverBehind:
    """For an upkeep that leaves nothing to catch up on."""

    def owed(self, reqs: list[Request]) -> Callable[[], Arrears] | None:
        return None

    def catch_up(self, batch: Batch, wholly: bool) -> int:
        return 0

    def after_speculating(self, batch: Batch) -> None:
        pass

    def note_parked(self, reqs: list[Request]) -> None:
        pass

    def note_resumed(self, slots: Tensor) -> None:
        pass

    def forget(self) -> None:
        pass


class SharingCache(NeverBehind):
    """The draft reads the target's KV cache, which is always whole."""

    name = SHARED
    reason = None
    extend: Literal[Extend.NONE] = Extend.NONE


class Filling(NeverBehind):
    """Writes the draft's K and V without a pass of the draft."""

    name = FILL
    reason = None
    extend: Literal[Extend.NONE] = Extend.NONE

    def __init__(
        self, fill: Fill, no_features: NoFeatures, counters: Counters, scoped: bool
    ) -> None:
        """A `scoped` fill needs the draft's parallel groups, unless a graph replays it."""
        self.fill = fill
        self.scoped = scoped
        self.no_features = no_features
        self.counters = counters
        self.graphs: FillGraphs | None = None
        self.mrope: Callable[[], Tensor] | None = None  # the target's last positions of that kind

    def write(self, hidden: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        if not (self.graphs and len(slots) and self.graphs.holds(len(slots))):
            return self._write_eagerly(hidden, tokens, positions, slots)
        self.counters.filled_tokens += len(slots)
        self.counters.fill_graph_steps += 1
        hidden = hidden if len(hidden) == len(slots) else hidden[: len(slots)]
        return self.graphs.write(hidden, tokens, self._all_axes(positions), slots)

    def _all_axes(self, positions: Tensor) -> Tensor:
        if self.mrope is None:
            return positions
        return torch.cat([positions[None], self.mrope()[:, : len(positions)]])

    def _write_eagerly(
        self, hidden: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        if not len(slots):
            return self.no_features(0)
        features = self.fill.features(hidden[: len(slots)])
        self.fill.write(features, tokens.long(), self._all_axes(positions), slots)
        self.counters.filled_tokens += len(slots)
        return features

    def write_prefill(self, batch: Batch, lens: list[int], hidden: Tensor, tails: Tensor) -> Tensor:
        tokens, positions, last = prefill_rows(batch.input_ids, tails, batch.seq_lens, lens)
        return self._write_eagerly(hidden, tokens, positions, batch.out_cache_loc)[last]

    def takes_prefill(self, batch: Batch, speculate: bool) -> bool:
        return not speculate

    def needs_scope(self, rows: int) -> bool:
        return self.scoped and not (self.graphs and self.graphs.holds(rows))


class CatchingUp:
    """Leaves a draft model idle, and notes the slots that it has missed."""

    name = CATCH_UP
    reason = None
    extend: Literal[Extend.NONE] = Extend.NONE

    def __init__(self, backlog: Backlog, no_features: NoFeatures) -> None:
        self.backlog = backlog
        self.no_features = no_features

    def owed(self, reqs: list[Request]) -> Callable[[], Arrears]:
        return functools.partial(self.backlog.arrears, reqs)

    def catch_up(self, batch: Batch, wholly: bool) -> int:
        return self.backlog.catch_up(batch, wholly)

    def after_speculating(self, batch: Batch) -> None:
        self.backlog.written(batch.out_cache_loc)

    def write(self, hidden: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        self.backlog.skip(slots)
        return self.no_features(len(slots))

    def write_prefill(self, batch: Batch, lens: list[int], hidden: Tensor, tails: Tensor) -> Tensor:
        self.backlog.skip(batch.out_cache_loc)
        self.backlog.note(batch.reqs, prefill=True)
        return self.no_features(len(batch.reqs))

    def takes_prefill(self, batch: Batch, speculate: bool) -> bool:
        if not speculate:
            return True
        self.backlog.written(batch.out_cache_loc)
        return self.backlog.has_stale_prefix(batch)

    def needs_scope(self, rows: int) -> bool:
        return False

    def note_parked(self, reqs: list[Request]) -> None:
        self.backlog.note(reqs, prefill=False)

    def note_resumed(self, slots: Tensor) -> None:
        self.backlog.written(slots)

    def forget(self) -> None:
        self.backlog.forget()


class KeepingWarm(NeverBehind):
    """Lets SGLang's own extend of the draft run after every step, so it stands in for nothing."""

    name = KEPT_WARM
    extend: Literal[Extend.WHOLE] = Extend.WHOLE

    def __init__(self, reason: str | None) -> None:
        self.reason = reason

    def takes_prefill(self, batch: Batch, speculate: bool) -> bool:
        return False

    def needs_scope(self, rows: int) -> bool:
        return True


class CutExtending(NeverBehind):
    """A fill that is SGLang's own extend, which the draft stops once its attention has run."""

    name = FILL
    reason = None
    extend: Literal[Extend.CUT] = Extend.CUT

    def takes_prefill(self, batch: Batch, speculate: bool) -> bool:
        return not speculate

    def needs_scope(self, rows: int) -> bool:
        return True


# The upkeep of a draft that has a KV cache. Those that run no extend `write` its rows themselves.
# `takes_prefill` says whether one stands in for the draft's pass over a prefill, and `needs_scope`
# whether a decode step of so many requests must enter the draft's parallel groups.
DraftUpkeep = Filling | CatchingUp | KeepingWarm | CutExtending
