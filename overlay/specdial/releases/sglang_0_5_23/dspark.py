"""The driver of DSpark. Its worker has a proposer and a verifier, so each keeps its own width."""

import functools
from typing import Any

import msgspec
from sglang.srt.speculative.dspark_components import dspark_draft, dspark_planner
from sglang.srt.speculative.ragged_verify import RaggedVerifyMode
from torch import Tensor

from specdial.releases.sglang_0_5_23.block import BlockDepths, BlockDriver
from specdial.releases.sglang_0_5_23.driver import CaptureSite
from specdial.runtime.base import Batch, Driver, Forward, Result, Step
from specdial.runtime.lookup import chances
from specdial.runtime.lookup.proposer import Proposal
from specdial.wrapping import swapped, wrap


def build(site: CaptureSite) -> Driver:
    return DSparkDriver(site, DSparkDepths(site))


class DSparkDepths(BlockDepths):
    def _hooks_for_any_width(self) -> list[Any]:
        epilogue = self.worker._verify_epilogue
        hooks = self.target.capture_tail_hooks
        return [hook for hook in hooks if epilogue is None or hook != epilogue.capture_hook]

    def _narrow(self, depth: int) -> None:
        worker, width = self.worker, self.widths[depth]
        shape = {"gamma": depth, "verify_num_draft_tokens": width}
        offsets = worker._block_pos_offsets[:width]
        self.assign(depth, worker, **shape, _block_pos_offsets=offsets, _verify_epilogue=None)
        self.assign(depth, worker._verify_executor, **shape, verify_epilogue=None)
        self.assign(depth, worker._verify_planner, _ragged_verify_mode=RaggedVerifyMode.STATIC)
        if not depth:  # no rank drafts, so an idle one has nothing to take part in
            self.assign(depth, worker, _draft_requires_dp_sync=False)


class DSparkDriver(BlockDriver):
    def hook_worker(self) -> None:
        super().hook_worker()
        worker = self.worker
        self.block_offsets = worker._block_pos_offsets
        self.full_config = self.depths.config_of(self.depths.full_depth)
        wrap(worker._proposer, "propose", self._propose)
        wrap(worker._verify_executor, "accept_and_finalize", self._accept)
        wrap(worker._observers, "observe_verify_step", self._observe)

    def _skipping(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        with swapped(self.worker, _draft_requires_dp_sync=False):  # No rank drafts.
            return self._step(stock, batch, step, **kwargs)

    def _propose(self, stock: Any, *, batch: Batch, **given: Any) -> Any:
        step, roots, info = self.step, batch.spec_info.bonus_tokens, given["sampling_info"]
        if not step.depth:
            return _certain(roots, roots[:, None][:, :0], info)
        if self.lookup and not step.drafted:
            ours = self.lookup.propose(batch, step, roots, None, step.depth)
            return _certain(roots, ours.guesses, info)
        proposal = self._draft(stock, batch, **given)
        if self.lookup:
            drafts = proposal.draft_block.draft_tokens
            ours = self.lookup.propose(batch, step, roots, drafts, step.depth)
            self._splice(proposal, ours, samples=not info.facts.all_greedy)
        return proposal

    def _splice(self, proposal: Any, ours: Proposal, samples: bool) -> None:
        """In place, since the target's graph may read the draft's own buffers."""
        block = proposal.draft_block
        block.draft_tokens.copy_(ours.guesses)
        if proposal.verify_ids is not None:
            proposal.verify_ids[:, 1:] = ours.guesses
        if samples and not block.greedy_draft:
            start = block.vocab_shard.start if block.vocab_shard else 0
            chances.edit_logits(block.corrected_logits, ours.guesses, ours.spliced, start)
        self.be_confident(proposal.confidence, ours)

    def _draft(self, stock: Any, batch: Batch, verify_window: Any, **given: Any) -> Any:
        if self.is_narrow:
            with self.full_config:  # under DP attention the draft's pass is padded to its width
                whole = self._whole_window(batch, verify_window)
                return _prefix(stock(batch=batch, verify_window=whole, **given), self.step.depth)
        proposal = stock(batch=batch, verify_window=verify_window, **given)
        if self.step.declining:  # or the target's graph would accept and commit their drafts
            return msgspec.structs.replace(proposal, folded=False)
        return proposal

    def _whole_window(self, batch: Batch, narrow: Any) -> Any:
        return dspark_planner.alloc_verify_window(
            batch=batch,
            bs=len(batch.reqs),
            device=self.worker.device,
            verify_num_draft_tokens=len(self.block_offsets),
            block_pos_offsets=self.block_offsets,
            model_runner=self.depths.target,
            seq_lens_cpu=narrow.iteration_ids.seq_lens_cpu,
        )

    def fill(self, batch: Batch, result: Result, slots: Any) -> None:
        window = dspark_planner.VerifyWindow(
            positions_2d=batch.seq_lens[:, None],
            verify_cache_loc=batch.out_cache_loc,
            verify_cache_loc_2d=batch.out_cache_loc[:, None],
            iteration_ids=slots,
        )
        with self.worker._draft_context():
            self.worker._verify_executor.commit_hidden(
                batch=batch,
                layout=None,
                hidden_strided=None,
                verify_window=window,
                logits_output=result.logits_output,
                commit_lens=result.accept_lens,
                bs=len(batch.reqs),
                run_compact=False,
            )

    def _accept(self, stock: Any, **given: Any) -> Any:
        logits, info = given["target_logits"], given["sampling_info"]
        return self.accept(functools.partial(stock, **given), logits, info, given["prefix_lens"])

    def _observe(self, stock: Any, **kwargs: Any) -> None:
        """SGLang's debugging records have one width."""
        if self.is_narrow:
            self.worker._observers.note_idle_decode_step()
        else:
            stock(**kwargs)


def _prefix(proposal: Any, depth: int) -> Any:
    """Without its confidence, which only a ragged verify reads."""
    block = proposal.draft_block
    logits = block.corrected_logits
    block = msgspec.structs.replace(
        block,
        draft_tokens=block.draft_tokens[:, :depth].contiguous(),
        corrected_logits=None if logits is None else logits[:, :depth].contiguous(),
    )
    return dspark_draft.DraftProposal(proposal.draft_block_ids, block)


def _certain(roots: Tensor, guesses: Tensor, info: Any) -> Any:
    """A proposal of guesses that were not drawn, or of none."""
    block = dspark_draft.DraftBlockResult(
        draft_tokens=guesses,
        corrected_logits=None,
        greedy_mask=info.top_ks.view(-1) <= 1,
        temperatures=info.temperatures.view(-1),
        greedy_draft=True,
    )
    return dspark_draft.DraftProposal(roots.view(-1, 1), block)
