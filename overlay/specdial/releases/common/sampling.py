"""Exact sampling under verify, on the releases that have no sampling pipeline."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import apply_custom_logit_processor
from sglang.srt.sampling.penaltylib.orchestrator import BatchedPenalizerOrchestrator
from torch import Tensor

from specdial.runtime.base import Batch, Request
from specdial.runtime.requests.declining import keep_roots, on_device
from specdial.runtime.requests.penalties import Penalties, Rules
from specdial.wrapping import swapped, wrap


class KernelSampling:
    """Applies penalties in the target's pass, and cuts requests short in the kernels of verify."""

    def __init__(
        self, scheduler: Any, chain: bool, width: int, kernels: Mapping[Any, tuple[str, ...]]
    ) -> None:
        """`width` is the full depth's. `kernels` has the names that accept drafts, by module."""
        self.runner = scheduler.tp_worker.model_runner
        self.chain = chain
        self.kernels = [(module, name) for module, names in kernels.items() for name in names]
        self.counts_model_eos = False
        repetition = find_spec("sglang.srt.sampling.penaltylib.repetition_penalty") is not None
        rules = Rules(self.stop_tokens, repetition, late=scheduler.enable_overlap)
        # Under overlap one step's tokens have not reached the host when the next adds its own.
        self.penalties = Penalties(rules, self.runner.device, most_pending=2 * width + 2)
        self.rows: tuple[int, ...] = ()
        self.batch: Batch = None
        self.has_processor = False
        self.roots: tuple[Tensor, Tensor] | None = None  # the verify's logits and positions
        wrap(BatchedPenalizerOrchestrator, "__init__", _without_penalisers)
        wrap(self.runner, "forward", self._forward)

    def stop_tokens(self, req: Request) -> set[int]:
        tokens = set(req.sampling_params.stop_token_ids or ())
        if req.tokenizer is not None:
            tokens |= {req.tokenizer.eos_token_id, *(req.tokenizer.additional_stop_token_ids or ())}
        if self.counts_model_eos or req.tokenizer is None:
            tokens |= set(req.eos_token_ids or ())
        vocabulary = self.runner.model_config.vocab_size
        return {token for token in tokens if token is not None and 0 <= token < vocabulary}

    def prepare(self, reqs: list[Request]) -> None:
        self.penalties.prepare(reqs)

    @contextlib.contextmanager
    def declining(self, batch: Batch, rows: tuple[int, ...]) -> Iterator[None]:
        with swapped(self, batch=batch, rows=rows, roots=None), contextlib.ExitStack() as hooks:
            for module, name in self.kernels:  # only for this block, so other steps pay nothing
                accept = functools.partial(self._accept, getattr(module, name))
                hooks.enter_context(swapped(module, **{name: accept}))
            self.has_processor = batch.sampling_info.has_custom_logit_processor
            try:
                yield
            finally:
                batch.sampling_info.has_custom_logit_processor = self.has_processor

    def _forward(self, stock: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self.penalties.penalised or self.rows):
            return stock(forward_batch, *args, **kwargs)
        # The pass may pad these, and change the mode.
        verifies = forward_batch.forward_mode.is_target_verify()
        tokens, positions = self._inputs(forward_batch, verifies)
        output = stock(forward_batch, *args, **kwargs)
        flat = getattr(output.logits_output, "next_token_logits", None)
        if flat is None or not len(flat):  # a prefill that samples nothing
            return output
        logits = flat[: tokens.numel()].unflatten(0, tokens.shape)
        if self.penalties.penalised:
            exact = slice(None if self.chain else 1)
            self.penalties.apply(logits[:, exact], tokens[:, exact], positions)
        if self.rows:
            self.roots = logits[:, 0], positions
            if verifies:  # a processor gets one row for each request, as in plain decoding
                self.batch.sampling_info.has_custom_logit_processor = False
        return output

    def _inputs(self, forward_batch: Any, verifies: bool) -> tuple[Tensor, Tensor]:
        """The tokens [requests, nodes] that the logits follow, and each root's position."""
        count, tokens = len(self.penalties.reqs), forward_batch.input_ids
        if verifies or forward_batch.forward_mode.is_decode():
            width = forward_batch.spec_info.draft_token_num if verifies else 1
            roots = forward_batch.positions[: count * width : width]
            return tokens[: count * width].view(count, width).clone(), roots.clone()
        ends = forward_batch.extend_seq_lens[:count].cumsum(0) - 1
        return tokens[ends, None], forward_batch.seq_lens[:count] - 1

    def _accept(self, stock: Any, **kwargs: Any) -> Any:
        result = stock(**kwargs)
        if self.rows:
            rows = on_device(self.rows, kwargs["predicts"].device)
            keep_roots(rows, self._sample(), kwargs["predicts"], kwargs["accept_index"])
            kwargs["accept_token_num"].index_fill_(0, rows, 0)
        return result

    def _sample(self) -> Tensor | None:
        """Verify has added the grammar's mask and the bias to the logits by now."""
        assert self.roots is not None
        logits, positions = self.roots
        info = self.batch.sampling_info
        if self.has_processor and not info.has_custom_logit_processor:
            apply_custom_logit_processor(logits, info)  # in place, for the logprobs
        if self.batch.return_logprob and getattr(info, "has_watermark_candidates", False):
            return None  # the watermark is on a copy of the logits, so verify's own token stands
        output = LogitsProcessorOutput(next_token_logits=logits.contiguous().clone())
        with swapped(info, has_custom_logit_processor=False):
            tokens: Tensor = self.runner.sampler(output, info, False, None, None, positions)
        return tokens


def _without_penalisers(stock: Any, orchestrator: Any, **kwargs: Any) -> None:
    stock(orchestrator, **{**kwargs, "penalizers": set()})
