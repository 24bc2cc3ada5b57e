"""A true decode step in a worker that only knows how to verify.

A one-node verify gives the same token, but through the attention kernels of a prefill.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.runner import base_runner
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import eagle_worker_common
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from specdial.releases.sglang_0_5_23.draft import Draft
from specdial.releases.sglang_0_5_23.names import edits_logits
from specdial.releases.sglang_0_5_23.recurrent import RecurrentStates
from specdial.runtime.upkeep.choice import DECODE, Extend
from specdial.wrapping import swapped

NO_SPECULATION = dict.fromkeys(
    f"speculative_{name}" for name in ("algorithm", "num_steps", "eagle_topk", "num_draft_tokens")
)


@contextlib.contextmanager
def as_plain_server(runner: Any) -> Iterator[None]:
    with (
        swapped(runner, spec_algorithm=SpeculativeAlgorithm.NONE),
        get_spec().override(**NO_SPECULATION),
    ):
        yield


def can_decode(worker: Any, draft: Draft) -> bool:
    return draft.choice.off_step == DECODE


def is_ordinary(batch: Any) -> bool:
    """Whether the scheduler needs nothing of a step but its tokens."""
    if batch.return_logprob or batch.has_grammar or batch.return_hidden_states:
        return False
    return not edits_logits(batch.sampling_info)


def committed_already(*args: Any, **kwargs: Any) -> None:
    """A decode step updates recurrent states in place."""


class Decoder:
    def __init__(self, worker: Any, draft: Any) -> None:
        """`draft` is a Draft, or what another method has in its place."""
        self.worker, self.draft = worker.target_worker, draft
        self.runner = self.worker.model_runner
        self.table = self.runner.req_to_token_pool.req_to_token
        self.states = RecurrentStates(self.runner)
        needs_states = isinstance(draft, Draft) and not draft.standalone
        self.hidden_mode = CaptureHiddenMode["FULL" if needs_states else "NULL"]
        self.ones: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Backends and graph runners that are made here are those of a plain server."""
        mode = max(self.hidden_mode, base_runner.get_server_return_hidden_states_mode())
        with (
            as_plain_server(self.runner),
            swapped(base_runner, get_server_return_hidden_states_mode=lambda: mode),
        ):
            yield

    def _prepare(self, batch: Any, tokens: Tensor, lens: Tensor) -> Any:
        """The scheduler has allocated ahead, and undoes what a step assigns on its batch."""
        if batch.reqs:
            batch.input_ids = tokens.long()
            batch.out_cache_loc = self.table[batch.req_pool_indices, batch.seq_lens].long()
        step = object.__new__(type(batch))
        step.__dict__ = batch.__dict__.copy()
        step.spec_info, step.spec_algorithm, step.seq_lens = None, SpeculativeAlgorithm.NONE, lens
        step.forward_mode = ForwardMode.DECODE if batch.reqs else ForwardMode.IDLE
        step.seq_lens_sum = None
        if batch.seq_lens_cpu is not None:
            step.seq_lens_cpu = batch.seq_lens_cpu + 1
        if self.states.exist and batch.reqs:
            self.states.before_decode(step)
        return step

    def step(self, batch: Any, lens: Tensor) -> Any:
        """Decodes an ordinary batch up to the new `lens`. The result is shaped as a verify's."""
        step = self._prepare(batch, self._roots(batch), lens)
        self.runner.shared_read_done_event = None
        result = self.worker.forward_batch_generation(step, capture_hidden_mode=self.hidden_mode)
        # The scheduler asks the draft when it may write the slot table. Rows of a fill never read
        # that, and an extend gives its own answer.
        self.draft.runner.shared_read_done_event = self.runner.shared_read_done_event
        if self.draft.upkeep.extend is not Extend.NONE:
            self.draft.runner.shared_read_done_event = None
        self._finish(step, result)
        self.draft.after_decode(batch, result)
        return result

    def _roots(self, batch: Any) -> Tensor:
        roots: Tensor = batch.spec_info.bonus_tokens
        return roots

    def _finish(self, step: Any, result: Any) -> None:
        count, lens = len(step.reqs), step.seq_lens
        if count not in self.ones:
            self.ones[count] = torch.ones_like(lens, dtype=torch.int32)
        result.accept_lens, result.speculative_num_draft_tokens = self.ones[count], 1
        result.new_seq_lens, result.extra_keep_alive_refs = lens, [step]
        result.next_draft_input = self._next_input(result.next_token_ids, lens)

    def _next_input(self, tokens: Tensor, lens: Tensor) -> Any:
        return EagleDraftInput(bonus_tokens=tokens.int())

    def under_verify(self) -> Any:
        """For other batches: SGLang's verify samples, from the logits of a decode step."""
        return swapped(
            eagle_worker_common,
            eagle_prepare_for_verify=self._prepare_verify,
            commit_mamba_states_after_verify=committed_already,
        )

    def verify_logits(self, batch: Any, **kwargs: Any) -> Any:
        """In place of the target's pass over a one-node verify that is ready to run."""
        forward_batch, _ = self._prepare_verify(batch.spec_info, None, batch, None)
        run = type(self.worker).forward_batch_generation  # the instance's is this method
        return run(self.worker, None, forward_batch=forward_batch, **kwargs)

    def without_mask(self, stock: Any, batch: Any) -> Any:
        """A verify's input has a mask over every context, which a decode step never reads."""
        with swapped(batch, seq_lens_sum=0):
            return stock(batch)

    def _prepare_verify(self, verify: Any, _pool: Any, batch: Any, _worker: Any) -> Any:
        forward_batch = ForwardBatch.init_new(
            self._prepare(batch, verify.draft_token, batch.seq_lens + 1),
            self.runner,
            capture_hidden_mode=self.hidden_mode,
            return_hidden_states_before_norm=False,
        )
        if batch.reqs:
            batch.forward_mode = ForwardMode.TARGET_VERIFY
        graphs = self.runner.decode_cuda_graph_runner
        return forward_batch, bool(graphs and graphs.can_run_graph(forward_batch))
