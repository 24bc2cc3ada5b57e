"""What the drivers of this generation share. Its workers only know how to verify."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from specdial.control.load import OPT_OUT
from specdial.control.modes import Lookups
from specdial.control.status import Counters
from specdial.releases.sglang_0_5_23.depths import BaseDepths, GraphSizes
from specdial.releases.sglang_0_5_23.names import HAS_PIPELINE
from specdial.runtime.base import NO_STEP, Batch, Forward, Result, Site, Step, Upkeep
from specdial.runtime.lookup.proposer import Lookup
from specdial.runtime.requests.sampling import OWN_SEED
from specdial.runtime.upkeep.choice import DECODE, VERIFY
from specdial.wrapping import swapped


@dataclass(frozen=True)
class CaptureSite(Site):
    """Here a driver is built while SGLang captures its graphs, before it sizes the KV pool."""

    sizes: GraphSizes


def chain_links(requests: int, depth: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The parents and the nodes of chains, as a draft's passes would leave them."""
    nodes = torch.arange(depth, device=device).repeat(requests, 1)
    return (nodes - 1 if depth > 1 else nodes[:, :0]), nodes


class Proposed(Exception):
    """Ends the worker's step once the draft has proposed."""


class Drafter(Protocol):
    """Whatever makes a method's guesses."""

    @property
    def any_parked(self) -> bool: ...

    def forget(self) -> None:
        """Drops what it holds of requests, all of which have gone."""


class BaseDriver(ABC):
    unverifiable: tuple[str, ...] = ()

    def __init__(self, worker: Any, depths: BaseDepths, draft: Drafter, counters: Counters) -> None:
        self.worker = worker
        self.depths = depths
        self.draft = draft
        self.counters = counters
        self.step = NO_STEP  # the one that is running, for the hooks inside SGLang's forward pass
        self.lookup: Lookup | None = None
        if all(shape := depths.sizes.plan.texts):
            target, widest = depths.target, max(depths.widths.values())
            device = target.req_to_token_pool.req_to_token.device
            self.lookup = Lookup(shape, widest, target.model_config.vocab_size, device)

    @property
    @abstractmethod
    def upkeep(self) -> Upkeep: ...

    @abstractmethod
    def hook_worker(self) -> None:
        """Wraps the parts of the worker's forward pass that an off step changes."""

    @abstractmethod
    def resume(self, batch: Batch) -> None: ...

    @property
    def off_step(self) -> str:
        return DECODE if self.depths.decoder else VERIFY

    @property
    def edited_apart(self) -> bool:
        return self.off_step == DECODE

    @property
    def declined(self) -> tuple[str, ...]:
        # A processor may read the answer so far. Only the pipeline shows it a row's drafts.
        features = (OPT_OUT, OWN_SEED if HAS_PIPELINE else "custom_logit_processor")
        if get_exec().deterministic.enable_deterministic_inference:  # it seeds every request
            return (*features, "sampling_seed")
        return features

    @property
    def any_parked(self) -> bool:
        return self.draft.any_parked

    @property
    def lookups(self) -> Lookups | None:
        if self.lookup is None:
            return None
        depths = [depth for depth in self.depths.widths if depth]
        texts = self.lookup.texts
        return self._lookups(depths)._replace(requests=len(texts.table), span=texts.span)

    def _lookups(self, depths: list[int]) -> Lookups:
        return Lookups()

    def start(self) -> None:
        self.hook_worker()

    def prepare(self, batch: Batch) -> None:
        self.depths.bounds.reqs = batch.reqs

    def forward(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        self.step = step
        if self.lookup is None:
            return self._step(stock, batch, step, **kwargs)
        self.lookup.begin_step()
        result = (self._skipping if step.skipped else self._step)(stock, batch, step, **kwargs)
        result.specdial_notes = self.lookup.notes
        return result

    def _skipping(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        """A step in which the draft leaves some guesses, or all, to lookup."""
        return self._step(stock, batch, step, **kwargs)

    def _step(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        if step.depth and not step.prefill and self.depths.decoder:
            self.depths.decoder.states.verified = True
        if step.prefill or step.depth == self.depths.full_depth:
            return stock(batch, **kwargs)
        if step.depth:
            with self.depths.at(step.depth):
                return stock(batch, **kwargs)
        lens = self._lengths(batch, kwargs.pop("on_publish", None))
        result = self._off(stock, batch, lens, kwargs)
        result.specdial_plain = True  # the patches keep it out of the figures of speculation
        self.counters.plain_graph_steps += bool(result.can_run_cuda_graph)
        return result

    def accepted(self, result: Result) -> list[int]:
        counts: list[int] = result.num_correct_drafts_per_req_cpu
        return counts

    def replace_off_step(self) -> bool:
        return self.depths.stop_decoding()

    def check_lookup(self) -> str | None:
        return self.lookup.check_kernel() if self.lookup else None

    def check_upkeep(self, run: Callable[[], object]) -> str | None:
        return None

    def forget(self) -> None:
        self.draft.forget()

    def _lengths(self, batch: Batch, publish: Any) -> Tensor:
        """The scheduler waits for the new lengths. They are known before the forward pass, so it
        can prepare the next step meanwhile, as it does on a plain server."""
        lens: Tensor = batch.seq_lens + 1
        if publish:
            publish(lens)
        return lens

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        """SGLang's own verify, of one node."""
        with self.depths.at(0):
            if not self.step.eager:
                return stock(batch, **kwargs)
            with swapped(self.depths.target, decode_cuda_graph_runner=None):
                return stock(batch, **kwargs)
