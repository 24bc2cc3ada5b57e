"""The driver of DFlash.

Its worker drafts and verifies in one method, with one block size. So a lower depth runs that method
twice: at the full size as far as the proposal, and at its own size with the draft's pass left out.
The device is busy with the draft while the host prepares the second run.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.speculative import dflash_worker_v2
from torch import Tensor

from specdial.releases.sglang_0_5_23.block import BlockDepths, BlockDriver
from specdial.releases.sglang_0_5_23.driver import CaptureSite, Proposed
from specdial.runtime.base import Batch, Driver, Forward, Result, Step
from specdial.runtime.lookup import chances
from specdial.runtime.upkeep.fill_graphs import fill_sizes
from specdial.wrapping import replace, swapped, wrap

ALREADY_RAN = SimpleNamespace(logits_output=None, can_run_graph=True)


def build(site: CaptureSite) -> Driver:
    return DFlashDriver(site, DFlashDepths(site))


class DFlashDepths(BlockDepths):
    def _narrow(self, depth: int) -> None:
        worker, width = self.worker, self.widths[depth]
        rows = len(self.target.req_to_token_pool.req_to_token)
        had_graphs = worker._aux_graph_runner is not None
        with self.variants[depth].recording(worker):
            worker.block_size = worker.speculative_num_draft_tokens = width
            worker._block_pos_offsets = worker._block_pos_offsets[:width]
            # They are as wide as the block, and made for all requests since a variant cannot grow.
            worker._draft_block_ids_buf, worker._accept_bonus_buffer_cap = None, 0
            worker._ensure_draft_block_buffers(rows)
            worker._ensure_accept_bonus_buffers(rows)
            if had_graphs:
                sizes = fill_sizes(min(self.sizes.plan.at(depth)[-1], rows))
                with swapped(self.target, decode_cuda_graph_capture_bs=sizes):
                    worker._init_aux_graph_runner()
        self.assign(
            depth,
            worker,
            use_compact_draft_cache=False,  # only the draft's pass reads its table
            _draft_probs_buf=None,  # SGLang would double it at each change of width
            _verify_planner=None,
            _acceptance_estimator=None,
        )
        if not depth:
            self.assign(depth, worker, _batched_small_copy=False)


def _stop(draft_token: Tensor, **_: Any) -> None:
    raise Proposed(draft_token)


class Prefix:
    """In place of the sampler inside the draft's graph, with a proposal that is already made."""

    def __init__(self, sampler: Any, drafts: Tensor, odds: tuple[Tensor, Tensor] | None) -> None:
        """`odds` are the candidates for each position, and the chances that they had."""
        self.sampler, depth = sampler, drafts.shape[1]
        self.out = drafts.flatten()
        self.candidate_out, self.q_out = (
            each[:, :depth].contiguous() for each in odds or (drafts, drafts)
        )

    def prepare_step(self, **_: Any) -> None:
        pass

    def set_anchor(self, *args: Any) -> None:
        if self.sampler is not None:
            self.sampler.set_anchor(*args)


class DFlashDriver(BlockDriver):
    @property
    def declined(self) -> tuple[str, ...]:
        """Without its kernel, SGLang would verify a request that samples as if it were greedy."""
        samples = dflash_worker_v2.is_dflash_sampling_verify_available()
        return super().declined if samples else (*super().declined, "sampling_seed")

    def hook_worker(self) -> None:
        super().hook_worker()
        wrap(self.worker, "_accept_block", self._accept)
        wrap(self.worker, "_can_skip_verify_logits", self._skips_logits)
        wrap(self.worker, "_observe_decode_step", self._observe)
        if self.worker._sparse_verify is not None:
            wrap(self.worker._sparse_verify, "eligible", self._skips_logits)
        self.unspliced: Batch = None  # the batch of the running step, until its guesses are final
        if self.lookup:
            self.block_rows = dflash_worker_v2.VerifyRows.block
            replace(dflash_worker_v2, VerifyRows=SimpleNamespace(block=self._splice))

    def _step(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        self.unspliced = batch if step.depth else None
        if step.prefill or step.depth == self.depths.full_depth or not batch.reqs:
            return super()._step(stock, batch, step, **kwargs)
        prefix = self._propose(stock, batch, step.depth) if step.drafted else None
        verify = functools.partial(self._verify, stock, prefix)
        return super()._step(verify, batch, step, **kwargs)

    def _propose(self, stock: Forward, batch: Batch, depth: int) -> Prefix:
        try:
            with swapped(dflash_worker_v2, DFlashVerifyInput=_stop):
                stock(batch)
        except Proposed as proposed:
            drafts = proposed.args[0].view(len(batch.reqs), -1)[:, 1 : depth + 1]
            return Prefix(self.worker._draft_sampler, drafts, self.worker._selector_sample)
        raise AssertionError("DFlash's worker ended a step without a verify")

    def _verify(self, stock: Forward, prefix: Prefix | None, batch: Batch, **kwargs: Any) -> Result:
        if prefix is None:
            blank = batch.seq_lens.new_zeros((len(batch.reqs), self.step.depth), dtype=torch.int64)
            prefix = Prefix(self.worker._draft_sampler, blank, None)
        with (
            swapped(self.worker, _draft_sampler=prefix),
            swapped(self.draft.runner, forward=lambda _: ALREADY_RAN),
        ):
            return stock(batch, **kwargs)

    def _splice(self, block: Tensor, **given: Any) -> Any:
        """Runs once the worker has its tokens, before a grammar or the verify reads them."""
        batch, self.unspliced = self.unspliced, None
        if self.lookup and batch is not None:
            worker, step, drafts = self.worker, self.step, block[:, 1:]
            own = drafts if step.drafted else None
            proposal = self.lookup.propose(batch, step, block[:, 0], own, drafts.shape[1])
            drafts.copy_(proposal.guesses)
            if not step.drafted:
                worker._selector_sample = None
            elif (odds := worker._selector_sample) is not None:
                worker._selector_sample = chances.candidates(
                    odds[0], odds[1], proposal.guesses, proposal.spliced, self.lookup.vocabulary
                )
            self.be_confident(worker._draft_confidence, proposal)
        return self.block_rows(block, **given)

    def fill(self, batch: Batch, result: Result, slots: Any) -> None:
        worker, reqs, positions = self.worker, batch.req_pool_indices, batch.seq_lens
        window_slots = corrector_slots = None
        if worker.draft_kv_ring is None:
            draft_slots = worker._draft_write_ids(slots)
            window_slots = worker._draft_write_ids(slots, IdSpaceKind.SLIDING_WINDOW)
        else:
            draft_slots = worker.draft_kv_ring.block_locs(reqs, positions, 1)
        if worker.corrector is not None:
            context = worker.corrector_context
            corrector_slots = context.verify_locs(reqs, positions[:, None], result.accept_lens)
        worker._join_aux()  # the last write may still be reading its inputs, on a side stream
        worker._append_target_hidden_decode(
            target_hidden=result.logits_output.hidden_states[: len(reqs)],
            cache_loc=draft_slots,
            # Every row is kept, so only a graph needs the form that masks rejected drafts.
            cache_loc_2d=draft_slots[:, None] if worker._aux_graph_runner else None,
            positions=positions,
            commit_lens=result.accept_lens,
            swa_cache_loc=window_slots,
            corrector_locs=corrector_slots,
        )
        if worker._aux_pending:
            result.side_stream_done = worker._aux_done

    def _accept(self, stock: Any, **given: Any) -> Any:
        logits, info = given["next_token_logits"], given["sampling_info"]
        return self.accept(functools.partial(stock, **given), logits, info, given["prefix_lens"])

    def _skips_logits(self, stock: Any, *args: Any, **kwargs: Any) -> bool:
        """Plain sampling needs the whole vocabulary on each rank."""
        return bool(self.step.depth and not self.step.declining and stock(*args, **kwargs))

    def _observe(self, stock: Any, **kwargs: Any) -> None:
        """SGLang's debugging records have one width."""
        if self.is_narrow:
            self.worker._note_non_decode_step()
        else:
            stock(**kwargs)
