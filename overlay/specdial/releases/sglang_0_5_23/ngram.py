"""NGRAMWorker at each depth. Off, it looks nothing up, and its token never leaves the device."""

from typing import Any

import numpy as np
import torch
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

from specdial.catalog import methods
from specdial.releases.common.trie import Trie
from specdial.releases.sglang_0_5_23.decode import Decoder, committed_already
from specdial.releases.sglang_0_5_23.depths import BaseDepths, GraphSizes
from specdial.releases.sglang_0_5_23.draft import shards_slots, verifier
from specdial.releases.sglang_0_5_23.driver import BaseDriver, CaptureSite
from specdial.runtime.base import Batch, Driver, Forward, Result, Step, Upkeep
from specdial.runtime.upkeep.choice import Facts, why_verify
from specdial.wrapping import on_import, swapped, wrap


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    trie = Trie(worker, get_parallel().tp_group, site.counters)
    depths = NgramDepths(worker, trie, site.sizes)
    return NgramDriver(worker, depths, trie, site.counters)


def last_tokens(batch: Batch) -> Tensor:
    last = batch.spec_info
    ends = (last.accept_lens.long()[:, None] - 1).clamp_(min=0)
    tokens: Tensor = last.accept_tokens.view(len(ends), -1).gather(1, ends)
    return tokens.flatten().long()


def after_one_token(tokens: Tensor, lens: Tensor, ones: Tensor, width: int) -> Any:
    """What a step that decoded these leaves for the next one."""
    return NgramVerifyInput(
        draft_token_num=width,
        new_seq_lens=lens,
        accept_tokens=tokens.int().repeat_interleave(width),
        accept_lens=ones,
    )


def _seed_after_transfer(module: Any) -> None:
    """A PD decode server's first step needs its roots. SGLang's trie reads them on the host."""
    make = module.NgramVerifyInput

    def build(stock: Any, batch: Batch, roots: Tensor, *args: Any) -> Any:
        def seeded(**given: Any) -> Any:
            given["accept_tokens"].view(len(roots), -1)[:, 0] = roots
            return make(**given)

        with swapped(module, NgramVerifyInput=seeded):
            return stock(batch, roots, *args)

    wrap(module, "build_ngram_disagg_draft_input", build)


class NgramDepths(BaseDepths):
    def __init__(
        self, worker: Any, draft: Any, sizes: GraphSizes, decoder: type[Decoder] = Decoder
    ) -> None:
        method = methods.named(get_spec().speculative_algorithm)
        target = worker.target_worker.model_runner
        facts = Facts(method, None, shards_slots=shards_slots(target), verifier=verifier(worker))
        if why_verify(facts) is None:
            self.decoder = decoder(worker, draft)
        super().__init__(worker, draft, sizes)

    def _record(self, depth: int) -> None:
        worker, target, width = self.worker, self.target, self.widths[depth]
        with (
            self.variants[depth].recording(worker, target),
            self._config(depth),
            self._capturing(depth),
        ):
            worker.speculative_num_steps, worker.speculative_num_draft_tokens = depth, width
            self.draft.build(width)
            self._build_target(depth)


class NgramDriver(BaseDriver):
    draft: Trie

    @property
    def upkeep(self) -> Upkeep:
        return self.draft

    def hook_worker(self) -> None:
        from sglang.srt.speculative import ngram_worker

        self.module = ngram_worker
        on_import("sglang.srt.speculative.ngram_disaggregation")(_seed_after_transfer)
        wrap(self.worker, "_prepare_for_speculative_decoding", self._prepare)
        wrap(self.worker, "_update_ngram_corpus", self._update_trie)
        wrap(ngram_worker, "move_accept_tokens_to_target_kvcache", self._move_accepted)

    def resume(self, batch: Batch) -> None:
        self.draft.resume(batch)

    def _step(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        """What a step leaves for the next one is padded to the full width."""
        result = super()._step(stock, batch, step, **kwargs)
        state = result.next_draft_input
        width, full = state.draft_token_num, self.draft.full_width
        if width < full:
            padded = torch.nn.functional.pad(state.accept_tokens.view(-1, width), (0, full - width))
            state.accept_tokens = padded.flatten()
            state.draft_token_num = full
        return result

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        """SGLang's verify samples, from the logits of a decode step."""
        decoder = self.depths.decoder
        if decoder is None:
            return super()._off(stock, batch, lens, kwargs)
        with (
            swapped(decoder.worker, forward_batch_generation=decoder.verify_logits),
            swapped(self.module, commit_mamba_states_after_verify=committed_already),
        ):
            return super()._off(stock, batch, lens, kwargs)

    def _prepare(self, stock: Any, batch: Batch) -> None:
        if self.step.depth or self.step.prefill:
            stock(batch)
            return
        tokens, count, on_host = last_tokens(batch), len(batch.reqs), self._read_on_host(batch)
        roots = tokens.cpu().numpy() if on_host else np.zeros(count, dtype=np.int64)
        with (
            swapped(self.module, USE_FULL_MASK=False),  # it is built request by request
            swapped(self.worker, _prepare_draft_tokens=lambda _: (roots, np.ones_like(roots))),
        ):
            stock(batch)
        batch.input_ids.copy_(tokens)
        if self.depths.decoder:  # it reads no mask
            return
        visible = sum(req.kv.kv_allocated_len for req in batch.reqs) + count  # More does no harm.
        batch.spec_info.custom_mask = tokens.new_ones(visible, dtype=torch.bool)

    def _read_on_host(self, batch: Batch) -> bool:
        """Whether a step's tokens are. SGLang does not overlap such a batch in this worker."""
        return bool(batch.has_grammar or any(req.custom_logit_processor for req in batch.reqs))

    def _update_trie(self, stock: Any, batch: Any) -> None:
        if self.step.depth:
            with self.draft.at_full_width():
                stock(batch)
        else:
            self.draft.after_decode(batch)

    def _move_accepted(self, stock: Any, *args: Any) -> None:
        if self.step.depth:  # one node is in its place already
            stock(*args)
