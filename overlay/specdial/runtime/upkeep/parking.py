"""The draft's side of off steps, as far as it is the same on every release.

The fill parks a request: its draft state holds the target's features in place of a proposal. The
state keeps the usual shape, so SGLang filters, merges and relays it as its own until the resume.
A draft model is parked in the same way, with a backlog in place of the fill.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from specdial.catalog import methods
from specdial.control.status import Counters
from specdial.runtime.base import Batch, Group, ModelRunner, Request
from specdial.runtime.upkeep import coverage
from specdial.runtime.upkeep.backlog import Backlog
from specdial.runtime.upkeep.choice import ROWS, Choice, Extend, Facts
from specdial.runtime.upkeep.coverage import Fill, Trial
from specdial.runtime.upkeep.fill import Store
from specdial.runtime.upkeep.fill_graphs import Capture, FillGraphs
from specdial.runtime.upkeep.forward_fill import ForwardFill
from specdial.runtime.upkeep.ways import CatchingUp, DraftUpkeep, Filling, KeepingWarm
from specdial.wrapping import wrap

logger = logging.getLogger("specdial")


class BaseDraft(ABC):
    """A draft's model runner. It owns the draft's upkeep."""

    group: Group  # the target's tensor-parallel group
    target: ModelRunner
    own_group: bool  # whether the draft has a parallel group of its own, as under DP attention
    choice: Choice  # Each release makes it from `facts`. It never changes.

    def __init__(self, runner: ModelRunner, topk: int, counters: Counters) -> None:
        self.runner = runner
        self.topk = topk
        self.counters = counters
        self.table = runner.req_to_token_pool.req_to_token
        self.standalone = runner.spec_algorithm.is_standalone()
        self.keeps_states = not self.standalone  # SGLang's state of a draft model has none
        self.upkeep: DraftUpkeep = KeepingWarm(None)  # as in stock SGLang, until `start_upkeep`
        # True after any fill, even of no rows, so that all ranks resume on the same step.
        self.any_parked = False
        self._marked: list[Request] = []  # the last requests to be parked
        self._no_proposal: tuple[Tensor, ...] = ()
        self._no_proposal_rows = -1

    @abstractmethod
    def context(self) -> AbstractContextManager[None]:
        """The parallel groups and backends under which SGLang runs the draft."""

    @abstractmethod
    def extend_trial(self, trial: Trial) -> None:
        """A real pass of the draft."""

    def run_rows(self, states: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> None:
        """The draft's model on rows that are each a decode step, with no attention metadata."""
        raise NotImplementedError("this release cannot run the draft by rows")

    def state_width(self) -> int:
        """Of what the target hands to the draft for a token, or 0 to leave that to the fill."""
        return 0

    def facts(self, args: Any, target: Any, backends: list[str]) -> Facts:
        """Those that every release has. `args` are the server's, and `target` is a runner."""
        pool = self.runner.token_to_kv_pool
        return Facts(
            methods.named(self.runner.spec_algorithm.name),
            target.model_config,
            self.runner.model_config,
            draft_backends=backends,
            kv_dtype=pool.dtype,
            attn_dp_size=coverage.attention_ranks(args),
            enable_hierarchical_cache=args.enable_hierarchical_cache,
            disaggregation_mode=args.disaggregation_mode,
            draft_pool=type(pool).__name__,
        )

    def start_upkeep(self, store: Store, prefill_chunk: int | None) -> None:
        if self.choice.upkeep == methods.FILL:
            self.upkeep = self._first_sound_fill(store)
        elif self.choice.upkeep == methods.CATCH_UP:
            backlog = Backlog(self.runner, self._catch_up, prefill_chunk or 0)
            self.upkeep = CatchingUp(backlog, self.no_features)
        else:
            self.upkeep = KeepingWarm(self.choice.upkeep_reason)

    def _first_sound_fill(self, store: Store) -> DraftUpkeep:
        fault = None
        for fill in self._fills(store):
            if not (fault := self.check(fill)):
                return self._filling(fill)
            logger.info("specdial: a shortcut for the draft's cache is not used, since %s.", fault)
        return self.without_rows(fault)

    def _fills(self, store: Store) -> Iterator[Fill]:
        """The cheapest comes first."""
        if self.choice.fill_form != ROWS:
            return
        config, pool = self.runner.model_config, self.runner.token_to_kv_pool
        unlisted = coverage.unlisted_by_config(config, self.target.model_config, [], pool.dtype)
        if type(pool).__name__ in coverage.POOLS and not unlisted:
            kind = coverage.DRAFTS[config.hf_config.architectures[0]]
            yield kind(self.runner.model.model, store)
        yield ForwardFill(self.runner, self.run_rows)

    def _filling(self, fill: Fill) -> Filling:
        runs_model = isinstance(fill, ForwardFill)
        filling = Filling(fill, self.no_features, self.counters, runs_model or self.own_group)
        if runs_model and self._has_mrope():
            filling.mrope = self._watch_mrope()
        return filling

    def without_rows(self, fault: str | None) -> DraftUpkeep:
        """The upkeep of a draft that cannot be filled row by row. A release may have a faster."""
        return KeepingWarm(fault)

    def capture_fill(self, largest: int, capture: Capture) -> None:
        """For decode steps of up to `largest` requests."""
        upkeep = self.upkeep
        if isinstance(upkeep, Filling):
            dtype = self.runner.model_config.dtype
            states = self.table.new_zeros((largest, self.state_width()), dtype=dtype)
            with self.context(), torch.no_grad():
                upkeep.graphs = FillGraphs(upkeep.fill, states, 4 if upkeep.mrope else 1, capture)

    def _has_mrope(self) -> bool:
        """The earlier releases note it on the runner."""
        owners = (
            each if hasattr(each, "model_is_mrope") else each.model_config
            for each in (self.runner, self.target)
        )
        return all(owner.model_is_mrope for owner in owners)

    def _watch_mrope(self) -> Callable[[], Tensor]:
        """A row of the draft has the position of the target's row, which an image shifts."""
        last: list[Tensor] = []

        def forward(stock: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            last[:] = [batch.mrope_positions]
            return stock(batch, *args, **kwargs)

        wrap(self.target, "forward", forward)
        return lambda: last[0]

    def _catch_up(self, trial: Trial) -> None:
        with self.context():
            self.extend_trial(trial)

    def check(self, candidate: Fill) -> str | None:
        with self.context():
            fault = coverage.check(candidate, self.runner, self.extend_trial, self.state_width())
        return coverage.agreed(fault, self.group)

    def no_features(self, rows: int = 0) -> Tensor:
        """For an idle DP rank, or a draft model."""
        config = self.runner.model_config
        width = getattr(config, "spec_hidden_size", config.hidden_size)
        return self.table.new_zeros((rows, width), dtype=config.dtype)

    def write_prefill(self, batch: Batch, lens: list[int], hidden: Tensor, tails: Tensor) -> Tensor:
        """Returns the features of each request's last row, which is paired with its `tails`."""
        if not batch.reqs:
            return self.no_features()
        assert self.upkeep.extend is Extend.NONE, "the draft's own extend writes these rows"
        return self.upkeep.write_prefill(batch, lens, hidden, tails)

    def fills_prefill(self, batch: Batch, speculate: bool) -> bool:
        if self.upkeep.takes_prefill(batch, speculate):
            return True
        self._mark(batch.reqs, False)  # an earlier chunk may have been filled
        return False

    def park(self, reqs: list[Request], state: Any, features: Tensor) -> Any:
        self.upkeep.note_parked(reqs)
        self.any_parked = True
        if reqs != self._marked:  # Most off steps have the last one's requests.
            self._mark(reqs, True)
        if len(reqs) != self._no_proposal_rows:  # else steps share one
            self._no_proposal_rows = len(reqs)
            shape = (len(reqs), self.topk)
            kinds = (torch.float32, torch.int64)
            self._no_proposal = tuple(self.table.new_zeros(shape, dtype=kind) for kind in kinds)
        state.hidden_states = features if self.keeps_states else None
        state.topk_p, state.topk_index = self._no_proposal
        return state

    def take_parked(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Which rows of a decode batch were parked, and the slot of each one's last position.

        The other rows go through the resume too, so that every rank has the batch that DP
        attention agreed on. They write to slot 0, the pool's padding, and `merge` drops them.
        """
        rows = [getattr(req, "specdial_parked", False) for req in batch.reqs]
        self._mark(batch.reqs, False)
        self.any_parked = False
        parked = torch.tensor(rows, dtype=torch.bool).to(self.table.device, non_blocking=True)
        slots = self.table[batch.req_pool_indices, batch.seq_lens - 1].long() * parked
        self.upkeep.note_resumed(slots)
        return parked, slots

    def forget(self) -> None:
        """Once no request and no cached text is left."""
        self.any_parked = False
        self._marked = []
        self.upkeep.forget()

    def _mark(self, reqs: list[Request], parked: bool) -> None:
        self._marked = list(reqs) if parked else []
        for req in reqs:
            req.specdial_parked = parked


def merge(state: Any, fresh: Any, parked: Tensor) -> None:
    """Not in place: the state's tensors may be a graph's outputs."""
    for name in ("topk_p", "topk_index", "hidden_states", "draft_probs", "dsa_topk_indices"):
        if (old := getattr(state, name, None)) is not None:
            setattr(state, name, torch.where(parked[:, None], getattr(fresh, name), old))


def rows_batch(tokens: Tensor, positions: Tensor, slots: Tensor) -> dict[str, Any]:
    """The fields of a ForwardBatch for `BaseDraft.run_rows`. `positions` may have mrope's below."""
    plain = positions if positions.dim() == 1 else positions[0]
    return {
        "batch_size": len(tokens),
        "input_ids": tokens,
        "positions": plain,
        "mrope_positions": plain.expand(3, -1) if positions.dim() == 1 else positions[1:],
        "out_cache_loc": slots,
        "req_pool_indices": None,
        "seq_lens": None,
        "seq_lens_sum": 0,
    }
