"""The driver of a server that has no draft. It keeps NGRAMWorker's verify, without its trie."""

import functools
from typing import Any, NoReturn

import numpy as np
import torch
from sglang.srt.speculative import ngram_worker
from sglang.srt.speculative.ngram_info import NgramVerifyInput
from torch import Tensor

from specdial.catalog.methods import TRIE
from specdial.control.modes import Lookups
from specdial.releases.sglang_0_5_23.decode import Decoder, is_ordinary
from specdial.releases.sglang_0_5_23.driver import CaptureSite
from specdial.releases.sglang_0_5_23.ngram import NgramDepths, NgramDriver, last_tokens
from specdial.runtime.base import Batch, Driver, Forward, Result, Worker
from specdial.runtime.upkeep.choice import Extend
from specdial.runtime.upkeep.ways import NeverBehind
from specdial.wrapping import replace, swapped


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


class LookupDecoder(Decoder):
    def _roots(self, batch: Batch) -> Tensor:
        return last_tokens(batch)

    def _next_input(self, tokens: Tensor, lens: Tensor) -> Any:
        width = self.draft.full_width
        return NgramVerifyInput(
            draft_token_num=width,
            new_seq_lens=lens,
            accept_tokens=tokens.int().repeat_interleave(width),
            accept_lens=self.ones[len(tokens)],
        )


@functools.lru_cache(256)
def _blank_chains(requests: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens and masks, as the trie would give them."""
    masks = np.tile(np.tri(width, dtype=bool).ravel(), requests)
    return np.zeros(requests * width, dtype=np.int64), masks


@functools.cache
def _unseen(width: int, device: torch.device) -> Tensor:
    """Each pair of a node and a later one, which it must not see."""
    return torch.triu_indices(width, width, 1, device=device)


def _causal_mask(batch: Batch, width: int) -> Tensor:
    """Each request has a row for each node, over its context and the nodes."""
    spans = batch.seq_lens[:, None] + width
    node, later = _unseen(width, spans.device)
    starts = (spans.cumsum(0) - spans) * width
    size = (sum(batch.seq_lens_cpu.tolist()) + len(spans) * width) * width
    hidden = starts + (node + 1) * spans - width + later
    return spans.new_ones(size, dtype=torch.bool).index_fill_(0, hidden.flatten(), False)


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    nothing = NoDraft(worker)
    depths = NgramDepths(worker, nothing, site.sizes, LookupDecoder)
    return LookupDriver(worker, depths, nothing, site.counters)


class LookupDriver(NgramDriver):
    def _lookups(self, depths: list[int]) -> Lookups:
        return Lookups(has_draft=False)

    def hook_worker(self) -> None:
        super().hook_worker()
        replace(self.worker, insert_prompt_tails=lambda batch: None)

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder and is_ordinary(batch) and not self.step.eager:
            with self.depths.at(0):
                return decoder.step(batch, lens)
        return super()._off(stock, batch, lens, kwargs)

    def _prepare(self, stock: Any, batch: Batch) -> None:
        step = self.step
        if step.prefill or not step.depth:
            super()._prepare(stock, batch)
            return
        assert self.lookup is not None
        roots, width = last_tokens(batch), step.depth + 1
        guesses = self.lookup.propose(batch, step, roots, None, step.depth).guesses
        blank = _blank_chains(len(roots), width)
        with (
            swapped(ngram_worker, USE_FULL_MASK=False),  # it is built request by request
            swapped(self.worker, _prepare_draft_tokens=lambda _: blank),
        ):
            stock(batch)
        torch.cat([roots[:, None], guesses], 1, out=batch.input_ids.view(-1, width))
        batch.spec_info.custom_mask = _causal_mask(batch, width)
        if self._read_on_host(batch):
            self.worker.staged_tree_parts = blank[1], batch.input_ids.cpu().numpy()

    def _update_trie(self, stock: Any, batch: Batch) -> None:
        pass

    def _move_accepted(self, stock: Any, *args: Any) -> None:
        """A chain's accepted tokens are in their places already."""
