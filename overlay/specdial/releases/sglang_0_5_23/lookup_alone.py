"""The driver of a server that has no draft. It keeps NGRAMWorker's verify, without its trie."""

import functools
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from sglang.srt.managers import scheduler
from sglang.srt.managers.req import Req
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative import ngram_worker
from sglang.srt.speculative.eagle_utils import TreeMaskMode, default_tree_mask_mode
from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from sglang.srt.speculative.spec_utils import prepare_mamba_track_for_verify
from torch import Tensor

from specdial.catalog.methods import TRIE
from specdial.control.load import BEAMS
from specdial.control.modes import Lookups
from specdial.releases.sglang_0_5_23.beams import Beams
from specdial.releases.sglang_0_5_23.decode import Decoder, as_plain_server, is_ordinary
from specdial.releases.sglang_0_5_23.driver import CaptureSite, chain_links
from specdial.releases.sglang_0_5_23.ngram import (
    NgramDepths,
    NgramDriver,
    after_one_token,
    last_tokens,
)
from specdial.runtime.base import Batch, Driver, Forward, Result, Worker
from specdial.runtime.requests.sampling import SAMPLING_MASK
from specdial.runtime.upkeep.choice import Extend
from specdial.runtime.upkeep.ways import NeverBehind
from specdial.wrapping import replace, swapped, wrap

# What n-gram's input to a verify has in common with EAGLE's.
CHAIN = (
    *("draft_token", "draft_token_num", "custom_mask", "positions"),
    *("retrieve_index", "retrieve_next_token", "retrieve_next_sibling"),
)


class NoTrie:
    """In place of SGLang's trie, which is shared between requests and needs a compiler."""

    def __init__(self, **_: Any) -> None:
        pass

    def _ignore(self, *_: Any) -> None:
        pass

    batch_put = erase_match_state = synchronize = reset = _ignore

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            "Lookup takes no corpus. For one, start with --speculative-algorithm NGRAM."
        )

    load_external_corpus_named = remove_external_corpus = _refuse

    def list_external_corpora(self) -> dict[str, int]:
        return {}


def leave_out_the_trie() -> None:
    """Before the worker is made."""
    replace(ngram_worker, NgramCorpus=NoTrie)


class NoDraft(NeverBehind):
    """Stands where other drivers have a draft. It has nothing to keep whole."""

    name = TRIE
    reason = None
    extend = Extend.NONE
    any_parked = False

    def __init__(self, worker: Worker) -> None:
        self.worker, self.runner, self.upkeep = worker, worker.model_runner, self
        self.full_width = worker.draft_token_num

    def build(self, width: int) -> None:
        """New buffers, for verifying this many tokens."""
        self.worker.draft_token_num = width
        self.worker._init_preallocated_tensors()

    def after_decode(self, *_: Any) -> None:
        pass


def _roots(batch: Batch) -> Tensor:
    return last_tokens(batch) if batch.reqs else batch.seq_lens.new_empty(0)


class LookupDecoder(Decoder):
    def _roots(self, batch: Batch) -> Tensor:
        return _roots(batch)

    def _next_input(self, tokens: Tensor, lens: Tensor) -> Any:
        return after_one_token(tokens, lens, self.ones[len(tokens)], self.draft.full_width)


_links = functools.lru_cache(256)(chain_links)


def _cut_padding(stock: Any, batch: Any, output: Any) -> None:
    """On an idle DP rank SGLang cuts the states for a draft too, and here there are none."""
    if output.hidden_states is None:
        with swapped(output, hidden_states=batch.input_ids):
            stock(batch, output)
    else:
        stock(batch, output)


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    nothing = NoDraft(worker)
    depths = NgramDepths(worker, nothing, site.sizes, LookupDecoder)
    driver = LookupDriver(worker, depths, nothing, site.counters)
    Beams(site.scheduler, driver).install()
    return driver


class LookupDriver(NgramDriver):
    unverifiable = (BEAMS,)

    def _lookups(self, depths: list[int]) -> Lookups:
        return Lookups(has_draft=False)

    @property
    def declined(self) -> tuple[str, ...]:
        return (*super().declined, SAMPLING_MASK)

    def hook_worker(self) -> None:
        super().hook_worker()
        replace(self.worker, insert_prompt_tails=lambda batch: None)
        replace(ngram_worker, VerifyRows=SimpleNamespace(tree=self._rows))
        wrap(scheduler, "decide_needs_cpu_seq_lens", self._needs_host_lengths)
        wrap(ForwardBatch, "post_forward_mlp_sync_batch", _cut_padding)
        # These serve requests that a plain server takes, and that SGLang's speculation does not.
        replace(scheduler, validate_spec_sampling_mask_request=lambda *_: None)
        replace(Req, is_prefill_only=property(lambda req: req.sampling_params.max_new_tokens == 0))

    def _needs_host_lengths(self, stock: Any, backends: Any) -> bool:
        """The trie's masks need them, so the host would wait for each verify to end."""
        with as_plain_server(self.depths.target):
            return bool(stock(backends))

    def _rows(self, verify: Any, **_: Any) -> Any:
        """A watermark reads the mask, which spans the context only if the backend reads it too."""
        own = self.depths.target.attn_backend.verify_mask
        mode = default_tree_mask_mode() if own is None else own.mode
        whole = self.step.depth > 0 and mode == TreeMaskMode.FULL_MASK
        return VerifyRows.tree(verify, full_mask=whole)

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder and (not batch.reqs or (is_ordinary(batch) and not self.step.eager)):
            with self.depths.at(0):
                return decoder.step(batch, lens)
        return super()._off(stock, batch, lens, kwargs)

    def _prepare(self, stock: Any, batch: Batch) -> None:
        step, width = self.step, self.step.depth + 1
        if step.prefill or (batch.reqs and not step.depth):
            super()._prepare(stock, batch)
            return
        chain = self._chain(batch)
        if batch.reqs:
            table, positions = batch.req_to_token_pool.req_to_token, chain.positions.view(-1, width)
            batch.out_cache_loc = table[batch.req_pool_indices[:, None], positions].flatten().long()
            batch.forward_mode, batch.input_ids = ForwardMode.TARGET_VERIFY, chain.draft_token
            prepare_mamba_track_for_verify(batch)
        batch.spec_info = NgramVerifyInput(**{name: getattr(chain, name) for name in CHAIN})
        if self._read_on_host(batch):
            masks = np.tile(np.tri(width, dtype=bool).ravel(), len(batch.reqs))
            self.worker.staged_tree_parts = masks, chain.draft_token.cpu().numpy()

    def _chain(self, batch: Batch) -> Any:
        """EAGLE's builder stays on the device, and writes only the mask that the backend reads."""
        step, roots = self.step, _roots(batch)
        guesses = None  # An idle DP rank has none.
        if self.lookup and batch.reqs:
            guesses = self.lookup.propose(batch, step, roots, None, step.depth).guesses
        return build_eagle_verify_input(
            batch,
            SimpleNamespace(bonus_tokens=roots),
            *_links(len(roots), step.depth, roots.device),
            guesses,
            None,
            target_worker=self.worker.target_worker,
            topk=1,
            num_steps=step.depth,
            num_draft_tokens=step.depth + 1,
            tree_mask_mode=default_tree_mask_mode(),
            device=self.worker.device,
        )

    def _update_trie(self, stock: Any, batch: Batch) -> None:
        pass

    def _move_accepted(self, stock: Any, *args: Any) -> None:
        """A chain's accepted tokens are in their places already."""
