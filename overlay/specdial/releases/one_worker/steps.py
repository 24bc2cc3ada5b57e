"""An off step: SGLang's one-node verify, with the fill in place of the draft's extend."""

from typing import Any

from specdial.releases.common.attach import is_prefill
from specdial.releases.one_worker.draft import Draft
from specdial.releases.one_worker.states import OffState
from specdial.runtime.switch import Counters
from specdial.wrapping import swapped, wrap


class Steps:
    unverifiable = ("penalties", "min_new_tokens")

    def __init__(self, scheduler: Any, off: OffState, draft: Draft, counters: Counters) -> None:
        self.off, self.draft, self.counters = off, draft, counters
        self.speculate, self.eager = True, False
        worker = scheduler.draft_worker
        self.extend = worker.draft_worker._draft_extend_for_decode
        wrap(worker, "forward_batch_generation", self._forward)
        wrap(worker.draft_worker, "_draft_extend_for_decode", self._draft_decode)
        wrap(worker.draft_worker, "_draft_extend_for_prefill", self._draft_prefill)
        wrap(scheduler, "process_batch_result", self._process)

    def begin(self, batch: Any, speculate: bool) -> None:
        self.speculate = speculate

    def without_graphs(self) -> Any:
        return swapped(self, eager=True)

    def _forward(self, stock: Any, batch: Any, **kwargs: Any) -> Any:
        if is_prefill(batch):
            return stock(batch, **kwargs)
        if self.speculate:
            if self.draft.any_parked:
                with self.off():
                    self.draft.resume(batch, self.extend)
            return stock(batch, **kwargs)
        # The scheduler waits for the new lengths. They are known before the forward pass, so it
        # can prepare the next step meanwhile, as it does on a plain server.
        if publish := kwargs.pop("on_publish", None):
            publish(batch.seq_lens + 1)
        with self.off():
            if self.eager:
                self.off.target.decode_cuda_graph_runner = None  # the state puts it back
            result = stock(batch, **kwargs)
        result.specdial_plain = True  # the patches keep it out of the figures of speculation
        self.counters.plain_graph_steps += bool(result.can_run_cuda_graph)
        return result

    def _draft_decode(self, stock: Any, batch: Any, result: Any, **kwargs: Any) -> None:
        if self.speculate or self.draft.fill is None:
            stock(batch, result, **kwargs)
        else:
            self.draft.after_decode(batch, result)

    def _draft_prefill(self, stock: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if self.draft.fills_prefill(batch.reqs, self.speculate):
            return self.draft.after_prefill(batch, *args[:2])
        return stock(batch, *args, **kwargs)

    def _process(self, stock: Any, batch: Any, result: Any) -> None:
        stock(batch, result)
        if batch.forward_mode.is_decode() and not hasattr(result, "specdial_plain"):
            self.counters.verified_requests += len(batch.reqs)
            self.counters.accepted_tokens += result.num_correct_drafts
