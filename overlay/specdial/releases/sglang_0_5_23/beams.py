"""Beam search with lookup alone. SGLang has it only for batches that do not speculate.

A batch that holds a beam request is a plain server's, from its allocation to its result. So is
a batch that merges with it, and it speculates again once its beams have left.
"""

import contextlib
import functools
from typing import Any

import torch
from sglang.srt.beam_search.coordinator import BeamCoordinator
from sglang.srt.managers.overlap_utils import RelayPayload
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.sglang_0_5_23.decode import as_plain_server
from specdial.releases.sglang_0_5_23.ngram import NgramDriver, after_one_token, last_tokens
from specdial.runtime.base import Batch, Forward, Request, Result, Scheduler, Step
from specdial.wrapping import swapped, wrap

PLAIN, SPECULATIVE = SpeculativeAlgorithm.NONE, SpeculativeAlgorithm.NGRAM


def _holds_beams(batch: Batch) -> bool:
    return any(req.beam_group is not None for req in batch.reqs)


class Beams:
    """The scheduler has these hooks only while there are beams, so other steps pay for none."""

    def __init__(self, scheduler: Scheduler, driver: NgramDriver) -> None:
        self.scheduler, self.driver, self.target = scheduler, driver, driver.depths.target
        self.hooks: contextlib.ExitStack | None = None

    def install(self) -> None:
        wrap(BeamCoordinator, "validate_and_init", self._admit)

    def _admit(self, stock: Any, coordinator: Any, req: Request, *args: Any) -> Any:
        with swapped(coordinator, spec_algorithm=PLAIN):
            refusal = stock(coordinator, req, *args)
        if not (refusal or self.hooks):
            self.hooks = contextlib.ExitStack()
            for owner, name, hook in (
                (self.scheduler, "run_batch", self._run),
                (self.scheduler, "update_running_batch", self._update),
                (self.scheduler, "should_process_last_batch_early", self._waits_for_tokens),
                (ScheduleBatch, "merge_batch", self._merge),
            ):
                self.hooks.enter_context(swapped(owner, **{name: getattr(owner, name)}))
                wrap(owner, name, hook)
        return refusal

    def _run(self, stock: Any, batch: Batch, *args: Any, **kwargs: Any) -> Result:
        if not _holds_beams(batch):
            return stock(batch, *args, **kwargs)
        batch.spec_algorithm = PLAIN  # A prefill is built the same either way.
        with (
            swapped(self.scheduler, spec_algorithm=PLAIN),
            swapped(self.scheduler.future_map, spec_algo=PLAIN),
            swapped(self.driver, _step=self._step),
        ):
            return stock(batch, *args, **kwargs)

    def _step(self, _stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        depths = self.driver.depths
        forward = self.driver.worker.target_worker.forward_batch_generation
        if step.prefill:
            return forward(batch, **kwargs)
        changes = {} if depths.decoder else {"attn_backend": self._plain_backend}
        if step.eager or not depths.decoder:
            changes["decode_cuda_graph_runner"] = None
        with depths.at(0), swapped(self.target, **changes):
            result = forward(batch, **kwargs)
        self.driver.counters.plain_graph_steps += bool(result.can_run_cuda_graph)
        return result

    @functools.cached_property
    def _plain_backend(self) -> Any:
        """Where an off step is a verify, no backend has been made for decoding."""
        with as_plain_server(self.target):
            return self.driver.depths.target_backend()

    def _waits_for_tokens(self, stock: Any, last: Batch | None) -> Any:
        """This server has no sampling barrier, so a grammar waits for the last step's result."""
        with swapped(last, spec_algorithm=SPECULATIVE) if last else contextlib.nullcontext():
            return stock(last)

    def _merge(self, stock: Any, running: Batch, prefilled: Batch) -> None:
        if running.spec_algorithm is not prefilled.spec_algorithm:
            self._stop_speculating(prefilled if running.spec_algorithm is PLAIN else running)
        stock(running, prefilled)

    def _update(self, stock: Any, batch: Batch) -> Any:
        """SGLang has just dropped the requests that ended."""
        if _holds_beams(batch):
            with as_plain_server(self.target):  # It then needs room for one token a row.
                return stock(batch)
        if batch.spec_algorithm is PLAIN:
            self._speculate(batch)
        if self.hooks and not self.scheduler.beam_coordinator._num_live_groups:
            self.hooks.close()
            self.hooks = None
        return stock(batch)

    def _stop_speculating(self, batch: Batch) -> None:
        """The last step was a prefill, so the host has the length of each request."""
        relay = self._settled_relay()
        relay._resolve_spec_extras(batch)
        relay.stash_bonus_tokens(batch.req_pool_indices, last_tokens(batch))
        batch.spec_algorithm, batch.spec_info = PLAIN, None
        for req in batch.reqs:
            if ahead := range(req.kv.kv_committed_len, req.kv.kv_allocated_len):
                batch.tree_cache.free_kv_row(req.kv, [(ahead.start, ahead.stop)])
                req.kv.set_row_len(ahead.start)
        batch.seq_lens_cpu = torch.tensor([req.kv.kv_committed_len for req in batch.reqs])
        batch.seq_lens = batch.seq_lens_cpu.to(batch.device, non_blocking=True)
        batch.orig_seq_lens = batch.seq_lens.int()

    def _speculate(self, batch: Batch) -> None:
        """Leaves what an off step would have left."""
        relay, rows = self._settled_relay(), batch.req_pool_indices
        tokens, width = relay.output_tokens_buf[rows], self.driver.draft.full_width
        state = after_one_token(tokens, batch.seq_lens, torch.ones_like(tokens).int(), width)
        batch.spec_algorithm, batch.spec_info = SPECULATIVE, state
        if get_schedule().launches_before_result:
            relay.publish(rows, batch.seq_lens)
            relay.stash(rows, RelayPayload.from_ngram(state))
            state.future_indices = rows

    def _settled_relay(self) -> Any:
        """The step in flight writes to it. The scheduler's stream waits, and the host does not."""
        self.scheduler.schedule_stream.wait_stream(self.scheduler.forward_stream)
        return self.scheduler.future_map
