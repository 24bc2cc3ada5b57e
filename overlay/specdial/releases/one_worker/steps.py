"""An off step: SGLang's one-node verify, with the fill in place of the draft's extend."""

from abc import ABC, abstractmethod
from typing import Any

from specdial.releases.common.attach import is_prefill
from specdial.releases.one_worker.depths import BaseDepths, Depths
from specdial.releases.one_worker.draft import Draft
from specdial.runtime.switch import Counters
from specdial.wrapping import swapped, wrap


class BaseSteps(ABC):
    unverifiable = ("penalties", "min_new_tokens")

    def __init__(self, worker: Any, depths: BaseDepths, draft: Any, counters: Counters) -> None:
        self.depths, self.draft, self.counters = depths, draft, counters
        self.depth, self.eager = 0, False
        wrap(worker, "forward_batch_generation", self._forward)

    @abstractmethod
    def resume(self, batch: Any) -> None: ...

    def begin(self, batch: Any, depth: int) -> None:
        self.depth = depth

    def without_graphs(self) -> Any:
        return swapped(self, eager=True)

    def _forward(self, stock: Any, batch: Any, **kwargs: Any) -> Any:
        if is_prefill(batch):
            return stock(batch, **kwargs)
        if self.depth:
            if self.draft.any_parked:
                self.resume(batch)
            with self.depths.at(self.depth):
                return stock(batch, **kwargs)
        # The scheduler waits for the new lengths. They are known before the forward pass, so it
        # can prepare the next step meanwhile, as it does on a plain server.
        if publish := kwargs.pop("on_publish", None):
            publish(batch.seq_lens + 1)
        with self.depths.at(0):
            if self.eager:
                self.depths.target.decode_cuda_graph_runner = None  # leaving the depth puts it back
            result = stock(batch, **kwargs)
        result.specdial_plain = True  # the patches keep it out of the figures of speculation
        self.counters.plain_graph_steps += bool(result.can_run_cuda_graph)
        return result


class Steps(BaseSteps):
    def __init__(self, worker: Any, depths: Depths, draft: Draft, counters: Counters) -> None:
        super().__init__(worker, depths, draft, counters)
        self.extend = worker.draft_worker._draft_extend_for_decode
        wrap(worker.draft_worker, "_draft_extend_for_decode", self._draft_decode)
        wrap(worker.draft_worker, "_draft_extend_for_prefill", self._draft_prefill)

    def resume(self, batch: Any) -> None:
        with self.depths.at(0):
            self.draft.resume(batch, self.extend)

    def _draft_decode(self, stock: Any, batch: Any, result: Any, **kwargs: Any) -> None:
        if self.depth or self.draft.why_no_fill:
            stock(batch, result, **kwargs)
        else:
            self.draft.after_decode(batch, result)

    def _draft_prefill(self, stock: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.draft.fills_prefill(batch, self.depth > 0):
            return self.draft.after_prefill(batch, *args[:2])
        return stock(batch, *args, **kwargs)
