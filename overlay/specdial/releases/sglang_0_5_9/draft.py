"""Keeps the draft's KV cache whole while speculation is off, and resumes it."""

import contextlib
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
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.utils.common import require_mlp_sync, require_mlp_tp_gather
from torch import Tensor

from specdial.catalog.methods import FILL
from specdial.control.status import Counters
from specdial.releases.common.workers import count_passes
from specdial.releases.sglang_0_5_9 import extend, names
from specdial.releases.sglang_0_5_9.launch import draft_backends
from specdial.runtime.graphs.variant import Variant
from specdial.runtime.upkeep import coverage, parking
from specdial.runtime.upkeep.choice import Extend, choose
from specdial.wrapping import swapped

NOTHING = contextlib.nullcontext()  # SGLang's empty context is a generator, which costs a step more


class Draft(parking.BaseDraft):
    def __init__(self, worker: Any, runner: Any, target: Any, counters: Counters) -> None:
        super().__init__(runner, worker.topk, counters)
        self.worker, self.group, self.target = worker, target.tp_group, target
        self.keeps_states |= names.STATES_FOR_DRAFT_MODELS
        args = runner.server_args
        self.is_v2 = hasattr(worker, "_draft_extend_for_decode")
        self.one_token = Variant()  # in force for a resume, and for an off step that keeps it warm
        self.own_group = args.enable_dp_attention
        self.choice = choose(self.facts(args, target, draft_backends(args)))
        self.start_upkeep(runner.token_to_kv_pool.set_kv_buffer, args.chunked_prefill_size)
        count_passes(counters, runner, "forward", 1)
        self._count_replays()

    def _count_replays(self) -> None:
        worker, counters = self.worker, self.counters
        count_passes(counters, worker.cuda_graph_runner, "replay", worker.speculative_num_steps - 1)
        count_passes(counters, worker.cuda_graph_runner_for_draft_extend, "replay", 1)

    def state_width(self) -> int:
        if self.runner.spec_algorithm.is_eagle3():
            fc = self.runner.model.model.fc
            return int(getattr(fc, "in_features", None) or fc.input_size)
        return int(self.no_features().shape[1])

    def run_rows(self, states: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> None:
        runner = self.runner
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            spec_algorithm=runner.spec_algorithm,
            spec_info=_state(tokens, hidden_states=states),
            attn_backend=runner.attn_backend,
            token_to_kv_pool=runner.token_to_kv_pool,
            req_to_token_pool=runner.req_to_token_pool,
            **parking.rows_batch(tokens, positions, slots),
        )
        runner.model.forward(tokens, batch.positions, batch)

    def build(self, _width: int) -> None:
        """New attention backends and graphs, for the depth that the worker now has."""
        worker = self.worker
        with self.context(), swapped(self.counters, draft_forwards=0):
            if self.is_v2:  # without a graph its extend takes this one, which may know the width
                self.runner.init_attention_backend()
            if worker.speculative_num_steps > 1:
                worker.init_attention_backend()
            else:
                # The draft takes no steps, but v2 tells from their backend if an extend has graphs.
                steps = worker.draft_attn_backend
                with swapped(DraftBackendFactory, create_decode_backend=lambda _: steps):
                    worker.init_attention_backend()
            worker.init_cuda_graphs()
        self._count_replays()

    def build_one_token(self) -> None:
        """The same for an extend of one token, which SGLang would have at a depth of 0."""
        worker, args = self.worker, self.runner.server_args
        self.one_token = Variant()
        with (
            self.one_token.recording(worker, self.runner, args),
            swapped(args, cuda_graph_bs=list(args.cuda_graph_bs)),  # SGLang adds its cap to this
            self._state_width(),
        ):
            for owner in (worker, args):
                owner.speculative_num_steps, owner.speculative_num_draft_tokens = 0, 1
            if self.is_v2:  # that stream would not wait for the lengths that an off step makes
                worker.plan_stream, worker.plan_stream_ctx = None, NOTHING
            self.build(1)

    def _state_width(self) -> Any:
        """A parked request has the fill's features in place of the target's states."""
        if self.upkeep.name != FILL:
            return NOTHING
        return extend.taking_features(self.worker, self.runner.model_config.hidden_size)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with (
            self.worker.draft_tp_context(self.runner.tp_group),
            speculative_moe_backend_context(),
            speculative_moe_a2a_backend_context(),
        ):
            yield

    def after_decode(
        self, step: Any, hidden: Tensor, tokens: Tensor, positions: Tensor | None = None
    ) -> Any:
        """Returns the draft's state after an off step. Given `positions`, it saves a kernel."""
        if self.upkeep.extend is not Extend.NONE:
            with self.context():
                return self._extend_one(step, hidden, tokens, step.out_cache_loc)
        if positions is None:
            positions = step.seq_lens - 1
        with self.context() if self.upkeep.needs_scope(len(step.reqs)) else NOTHING:
            features = self.upkeep.write(hidden, tokens, positions, step.out_cache_loc)
        return self.park(step.reqs, _state(tokens), features)

    def after_prefill(self, step: Any, hidden: Tensor, tokens: Tensor) -> Any:
        """Stands in for the draft's prefill, inside SGLang's draft context."""
        # As in SGLang's own extend, a chunk's last row is paired with the sampled token.
        features = self.write_prefill(step, step.extend_seq_lens, hidden, tokens)
        return self.park(step.reqs, _state(tokens), features)

    def resume(self, step: Any) -> None:
        """Redoes the last position of each parked request with a full pass, to get a proposal."""
        parked, slots = self.take_parked(step)
        state = step.spec_info if step.reqs else _state(slots, hidden_states=self.no_features())
        with self.context():
            fresh = self._extend_one(step, state.hidden_states, names.last_tokens(state), slots)
        if step.reqs:
            parking.merge(state, fresh, parked)

    def _extend_one(self, step: Any, hidden: Tensor, tokens: Tensor, slots: Tensor) -> Any:
        """By the route that follows a verify. A prefill's has no graphs, and for MLA it expands
        every request's whole context, which a PD decode server cannot do at all."""
        run, count = extend.on_v2 if self.is_v2 else extend.on_v1, len(slots)
        with self.one_token, self._state_width():
            fresh = run(self.worker, step, hidden if self.keeps_states else None, tokens, slots)
        return _state(
            tokens,
            hidden_states=fresh.hidden_states[:count] if self.keeps_states else None,
            topk_p=fresh.topk_p[:count],
            topk_index=fresh.topk_index[:count],
        )

    def _extend(self, batch: Any, hidden: Tensor | None, tokens: Tensor, slots: Tensor) -> Any:
        """A pass of the draft by the route that every prefill takes."""
        vars(batch).update(
            forward_mode=ForwardMode.EXTEND if len(slots) else ForwardMode.IDLE,
            input_ids=tokens.long(),
            out_cache_loc=slots,
            extend_num_tokens=len(slots),
            spec_algorithm=self.runner.spec_algorithm,
            spec_info=_state(tokens, hidden_states=hidden),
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

    def extend_trial(self, trial: coverage.Trial) -> None:
        required = [field.name for field in fields(ModelWorkerBatch) if field.default is MISSING]
        batch, count = ModelWorkerBatch(**dict.fromkeys(required)), len(trial.slots)
        rows, starts, ends = torch.tensor(trial.spans).T.contiguous()
        batch.seq_lens_cpu, batch.seq_lens_sum = ends, int(ends.sum())
        batch.seq_lens = batch.seq_lens_cpu.to(trial.slots.device)
        batch.req_pool_indices, batch.lora_ids = rows.to(trial.slots.device), [None] * len(rows)
        batch.extend_seq_lens, batch.extend_prefix_lens = (ends - starts).tolist(), starts.tolist()
        batch.reqs, batch.multimodal_inputs = [], [None] * len(rows)
        args = self.runner.server_args
        if require_mlp_sync(args):
            ranks = args.dp_size if require_mlp_tp_gather(args) else 1
            batch.global_num_tokens = [count] * ranks
            batch.global_num_tokens_for_logprob = [1] * ranks
        self._extend(batch, trial.hidden, trial.tokens, trial.slots)


def _state(tokens: Tensor, **more: Tensor | None) -> Any:
    more[names.LAST_TOKENS] = tokens
    return EagleDraftInput(num_tokens_per_req=1, num_tokens_for_logprob_per_req=1, **more)
