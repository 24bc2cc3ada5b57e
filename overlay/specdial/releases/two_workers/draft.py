"""Keeps the draft's KV cache whole while speculation is off, and resumes it."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import MISSING, fields
from typing import Any

import torch
from sglang.srt.layers.moe.utils import (
    speculative_moe_a2a_backend_context,
    speculative_moe_backend_context,
)
from sglang.srt.managers.schedule_batch import ModelWorkerBatch
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.utils.common import fast_topk, require_mlp_sync, require_mlp_tp_gather
from torch import Tensor

from specdial.runtime import fill, parking, upkeep
from specdial.runtime.switch import Counters
from specdial.wrapping import wrap


class Draft:
    def __init__(self, worker: Any, runner: Any, target: Any, counters: Counters) -> None:
        self.worker, self.runner, self.counters = worker, runner, counters
        self.pool, self.table = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        self.parked = parking.Parked()
        self.fill: fill.Eagle3Fill | None = None
        self.why_no_fill = upkeep.unlisted(runner, target, self._attention_backends())
        if not self.why_no_fill:
            model = runner.model.model
            candidate = fill.Eagle3Fill(model, model.midlayer, self.pool.set_kv_buffer)
            self.why_no_fill = self.check(candidate, target.tp_group)
            self.fill = None if self.why_no_fill else candidate

        self._count(runner, "forward", 1)
        self._count(worker.cuda_graph_runner, "replay", worker.speculative_num_steps - 1)
        self._count(worker.cuda_graph_runner_for_draft_extend, "replay", 1)

    def _attention_backends(self) -> list[str]:
        args = self.runner.server_args
        own = args.speculative_draft_attention_backend
        return [own] if own else list(args.get_attention_backends())

    def _count(self, owner: Any, method: str, passes: int) -> None:
        def counted(stock: Any, *args: Any, **kwargs: Any) -> Any:
            self.counters.draft_forwards += passes
            return stock(*args, **kwargs)

        if owner is not None:
            wrap(owner, method, counted)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with (
            self.worker.draft_tp_context(self.runner.tp_group),
            speculative_moe_backend_context(),
            speculative_moe_a2a_backend_context(),
        ):
            yield

    def after_decode(self, step: Any, hidden: Tensor, tokens: Tensor) -> Any:
        """Returns the draft's state after an off step."""
        if self.fill is None:
            with self.context():
                return self._extend_one(step, hidden, tokens, step.out_cache_loc)
        with self.worker.draft_tp_context(self.runner.tp_group):
            features = self._fill(hidden, tokens, step.seq_lens - 1, step.out_cache_loc)
        return self._park(step.reqs, features, tokens)

    def after_prefill(self, step: Any, hidden: Tensor, tokens: Tensor) -> Any:
        """Stands in for the draft's prefill, inside SGLang's draft context."""
        if step.forward_mode.is_idle():
            return self._park([], self._fill(hidden, tokens, tokens, tokens), tokens)
        # As in SGLang's own extend, a chunk's last row is paired with the sampled token.
        next_tokens, positions, last = fill.prefill_rows(
            step.input_ids, tokens, step.extend_prefix_lens, step.extend_seq_lens
        )
        features = self._fill(hidden[: len(positions)], next_tokens, positions, step.out_cache_loc)
        return self._park(step.reqs, features[last], tokens)

    def _fill(self, hidden: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        assert self.fill is not None
        if not len(slots):  # an idle DP rank
            config = self.runner.model_config
            return slots.new_empty((0, config.hidden_size), dtype=config.dtype)
        features = self.fill.features(hidden)
        self.fill.write(features, tokens, positions, slots)
        self.counters.filled_tokens += len(slots)
        return features

    def _park(self, reqs: list[Any], features: Tensor, tokens: Tensor) -> Any:
        """A state of the usual shape, so that SGLang filters, merges and relays it as its own."""
        self.parked.add(reqs)
        topk_p, topk_index = self.parked.no_proposals(len(reqs), self.worker.topk, features.device)
        return _state(features, tokens, topk_p, topk_index)

    def resume(self, step: Any) -> None:
        """Redoes the last position of each parked request with a full pass, to get a proposal."""
        parked = self.parked.take(step.reqs, step.seq_lens.device)
        state = step.spec_info
        if step.forward_mode.is_idle():
            nothing = step.out_cache_loc
            with self.context():
                self._extend_one(step, self._fill(*[nothing] * 4), nothing, nothing)
            return
        # Other requests go along, so that every rank has the batch that DP attention agreed on.
        # They write to slot 0, the pool's padding, and their results are dropped.
        slots = self.table[step.req_pool_indices, step.seq_lens - 1].long() * parked
        with self.context():
            fresh = self._extend_one(step, state.hidden_states, state.verified_id, slots)
        parking.merge(state, fresh, parked)

    def _extend_one(self, step: Any, hidden: Tensor, tokens: Tensor, slots: Tensor) -> Any:
        extend, count = copy.copy(step), len(slots)
        extend.extend_seq_lens = [1] * count
        extend.extend_prefix_lens = (step.seq_lens_cpu - 1).tolist()
        extend.seq_lens_sum = sum(extend.extend_prefix_lens) + count
        output = self._extend(extend, hidden, tokens, slots)
        probs = torch.softmax(output.next_token_logits[:count], dim=-1)
        topk_p, topk_index = fast_topk(probs, self.worker.topk, dim=-1)
        return _state(output.hidden_states[:count], tokens, topk_p, topk_index)

    def _extend(self, batch: Any, hidden: Tensor, tokens: Tensor, slots: Tensor) -> Any:
        """A pass of the draft by the route that every prefill takes, so any backend has it."""
        vars(batch).update(
            forward_mode=ForwardMode.EXTEND if len(slots) else ForwardMode.IDLE,
            input_ids=tokens.long(),
            out_cache_loc=slots,
            extend_num_tokens=len(slots),
            spec_algorithm=self.runner.spec_algorithm,
            spec_info=_state(hidden, tokens),
            capture_hidden_mode=CaptureHiddenMode.LAST,
            is_extend_in_batch=True,
            can_run_dp_cuda_graph=False,
            return_logprob=False,
            extend_input_logprob_token_ids=None,
            input_embeds=None,
            mamba_track_indices=None,
            mamba_track_mask=None,
        )
        forward_batch = ForwardBatch.init_new(batch, self.runner)
        forward_batch.mm_inputs = None  # they gave the positions; a generated token is text
        return self.runner.forward(forward_batch).logits_output

    def check(self, candidate: fill.Eagle3Fill, group: Any) -> str | None:
        with self.context():
            return upkeep.check(candidate, self.runner, group, self._extend_trial)

    def _extend_trial(self, trial: upkeep.Trial) -> None:
        required = [field.name for field in fields(ModelWorkerBatch) if field.default is MISSING]
        batch, count = ModelWorkerBatch(**dict.fromkeys(required)), len(trial.slots)
        batch.seq_lens_cpu, batch.seq_lens_sum = torch.tensor([count]), count
        batch.seq_lens = batch.seq_lens_cpu.to(trial.slots.device)
        batch.req_pool_indices, batch.lora_ids = torch.zeros_like(batch.seq_lens), [None]
        batch.extend_seq_lens, batch.extend_prefix_lens = [count], [0]
        args = self.runner.server_args
        if require_mlp_sync(args):
            ranks = args.dp_size if require_mlp_tp_gather(args) else 1
            batch.global_num_tokens = [count] * ranks
            batch.global_num_tokens_for_logprob = [1] * ranks
        self._extend(batch, trial.hidden, trial.tokens, trial.slots)


def _state(hidden: Tensor, tokens: Tensor, topk_p: Any = None, topk_index: Any = None) -> Any:
    return EagleDraftInput(
        hidden_states=hidden,
        verified_id=tokens,
        topk_p=topk_p,
        topk_index=topk_index,
        num_tokens_per_req=1,
        num_tokens_for_logprob_per_req=1,
    )
