"""The driver of EAGLE, MTP and draft models: off is a decode step, or else a one-node verify."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import eagle_worker_v2
from torch import Tensor

from specdial.control.modes import Lookups
from specdial.releases.sglang_0_5_23.cutting import Uncut
from specdial.releases.sglang_0_5_23.decode import is_ordinary
from specdial.releases.sglang_0_5_23.depths import Depths
from specdial.releases.sglang_0_5_23.draft import Draft
from specdial.releases.sglang_0_5_23.driver import BaseDriver, CaptureSite, Proposed
from specdial.runtime.base import Batch, Driver, Forward, Result, Step, Upkeep
from specdial.runtime.lookup import chances
from specdial.runtime.upkeep.choice import Extend
from specdial.runtime.upkeep.coverage import agreed
from specdial.runtime.upkeep.fill import TOLERANCE
from specdial.runtime.upkeep.ways import KeepingWarm
from specdial.wrapping import swapped, wrap


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    draft = Draft(worker, site.counters)
    depths = Depths(worker, draft, site.sizes)
    return EagleDriver(worker, depths, draft, site.counters)


class SplicingDriver(BaseDriver):
    """For the workers that build their verify as EAGLE's does."""

    @functools.cached_property
    def relays_probabilities(self) -> bool:
        return bool(get_spec().speculative_use_rejection_sampling)

    def _splice(self, build: Any, batch: Batch, state: Any, *args: Any, **shape: Any) -> Any:
        *tree, tokens, probabilities = args
        if self.lookup and batch.reqs:
            step, vocabulary = self.step, self.lookup.vocabulary
            proposal = self.lookup.propose(batch, step, state.bonus_tokens, tokens, step.depth)
            tokens = proposal.guesses
            if self.relays_probabilities and not batch.sampling_info.facts.all_greedy:
                spliced = proposal.spliced
                probabilities = chances.probabilities(probabilities, tokens, spliced, vocabulary)
        return build(batch, state, *tree, tokens, probabilities, **shape)

    def _one_node(self, stock: Any, batch: Batch) -> Any:
        decoder = self.depths.decoder
        verify = decoder.without_mask(stock, batch) if decoder else stock(batch)
        if self.relays_probabilities:  # it wants them even for no drafts
            shape = len(batch.reqs), 1, self.depths.target.model_config.vocab_size
            verify.draft_probs = batch.seq_lens.new_zeros(1, dtype=torch.float32).expand(shape)
        return verify


class EagleDriver(SplicingDriver):
    depths: Depths
    draft: Draft

    @property
    def upkeep(self) -> Upkeep:
        return self.draft.upkeep

    def start(self) -> None:
        self.draft.choose_upkeep()
        self.depths.follow_upkeep()
        self.hook_worker()

    def hook_worker(self) -> None:
        drafter = self.worker.draft_worker
        self.extend = self.draft.extend
        wrap(self.worker, "_build_trivial_verify_input", self._one_node)
        wrap(drafter, "_draft_extend_for_prefill", self._draft_prefill)
        if self.lookup:
            self.build_verify = eagle_worker_v2.build_eagle_verify_input
            wrap(eagle_worker_v2, "build_eagle_verify_input", self._splice)

    def _lookups(self, depths: list[int]) -> Lookups:
        can_skip = self.draft.upkeep.extend is Extend.NONE
        return Lookups(alone=depths if can_skip else (), wider=depths)

    def _skipping(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        drafter = self.draft.worker
        own = self._propose(stock, batch, step.drafted) if step.drafted else (None, None)
        extend = self.extend if step.drafted else self.draft.stand_in_after_verify
        chain = functools.partial(self._chain, *own)
        with swapped(drafter, draft=chain, _draft_extend_for_decode=extend):
            return self._step(stock, batch, step, **kwargs)

    def _propose(self, stock: Forward, batch: Batch, depth: int) -> tuple[Any, Any]:
        """Runs the worker's step as far as the draft's guesses. Returns them and their chances."""

        def stop(*args: Any, **_: Any) -> None:
            raise Proposed(*args[4:])

        try:
            with self.depths.at(depth), swapped(eagle_worker_v2, build_eagle_verify_input=stop):
                stock(batch)
        except Proposed as proposed:
            tokens, probabilities = proposed.args
            return tokens, probabilities
        raise AssertionError("EAGLE's worker ended a step without a verify")

    def _chain(self, tokens: Tensor | None, probabilities: Tensor | None, batch: Batch) -> Any:
        """In place of the worker's drafting, for a verify of more than the draft has guessed."""
        drafter, requests = self.draft.worker, len(batch.reqs)
        return self._splice(
            self.build_verify,
            batch,
            batch.spec_info,
            drafter._topk1_parents_prealloc[:requests],
            drafter._topk1_score_indices_prealloc[:requests],
            tokens,
            probabilities,
            target_worker=drafter.target_worker,
            topk=1,
            num_steps=self.step.depth,
            num_draft_tokens=self.step.depth + 1,
            tree_mask_mode=drafter.tree_mask_mode,
            device=drafter.device,
        )

    def resume(self, batch: Batch) -> None:
        with self.depths.at(0):
            self.draft.resume(batch, self.extend)

    def check_upkeep(self, run: Callable[[], object]) -> str | None:
        """Rows were checked against an extend. A cut extend is compared here with a whole one."""
        if self.draft.upkeep.extend is not Extend.CUT:
            return None
        # The cut one comes first, or the whole one's rows would plug its holes.
        try:
            cut = self._proposal(run)
            with self._kept_warm():
                whole = self._proposal(run)
        except Uncut:
            fault: str | None = "the draft's attention does not go through its backend"
        except Exception as failure:  # whatever it is, the draft has a slower way
            fault = f"its check fails with {failure!r}"
        else:
            errors = (cut - whole).norm(dim=1) / whole.norm(dim=1)
            error, allowed = float(errors.median()), TOLERANCE[self.draft.runner.model_config.dtype]
            fault = None if error <= allowed else f"a shortcut moves its guesses by {error:.1%}"
        if fault := agreed(fault, self.draft.group):
            self.draft.upkeep = KeepingWarm(fault)
            self.depths.follow_upkeep()
        return fault and (
            f"dropped the fill: the draft must run in every step to keep its cache, since {fault}"
        )

    def _proposal(self, run: Callable[[], object]) -> Tensor:
        """The draft's states as the last step of the run begins to draft."""
        seen, stock = [], self.draft.worker.draft

        def draft(batch: Batch) -> Any:
            seen.append(batch.spec_info.hidden_states.float().clone())
            return stock(batch)

        with swapped(self.draft.worker, draft=draft):
            run()
        return seen[-1]

    @contextlib.contextmanager
    def _kept_warm(self) -> Iterator[None]:
        draft = self.draft

        def eagerly(*args: Any, **kwargs: Any) -> None:
            with swapped(draft.worker, cuda_graph_runner_for_draft_extend=None):
                self.extend(*args, **kwargs)

        with swapped(draft, upkeep=KeepingWarm(None), extend=eagerly):
            yield

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder and batch.reqs and is_ordinary(batch) and not self.step.eager:
            with self.depths.decoding:
                return decoder.step(batch, lens)
        with (
            decoder.under_verify() if decoder else contextlib.nullcontext(),
            swapped(self.draft.worker, _draft_extend_for_decode=self.draft.stand_in),
        ):
            return super()._off(stock, batch, lens, kwargs)

    def _draft_prefill(self, stock: Any, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if self.draft.fills_prefill(batch, self.step.depth > 0):
            return self.draft.after_prefill(batch, *args, **kwargs)
        return stock(batch, *args, **kwargs)
