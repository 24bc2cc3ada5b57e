"""Keeps the draft's KV cache whole while speculation is off, and resumes it."""

import contextlib
import copy
import itertools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import (
    get_disagg,
    get_exec,
    get_memory,
    get_parallel,
    get_schedule,
    get_spec,
)
from sglang.srt.speculative import eagle_draft_extend_cuda_graph_runner as extend_graphs
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput, EagleDraftInput
from sglang.srt.speculative.eagle_utils import (
    _eagle_prefill_tail_tokens,
    get_draft_input_from_target_hidden_dim,
)
from torch import Tensor

from specdial.control.status import Counters
from specdial.releases.common.workers import count_passes
from specdial.releases.sglang_0_5_23 import cutting, names
from specdial.releases.sglang_0_5_23.facts import compresses
from specdial.releases.sglang_0_5_23.names import shards_slots
from specdial.runtime.requests.declining import on_device
from specdial.runtime.upkeep import coverage, parking
from specdial.runtime.upkeep.choice import Extend, Facts, Verifier, choose, wanted_off_step
from specdial.runtime.upkeep.forward_fill import own_features
from specdial.runtime.upkeep.ways import CutExtending, DraftUpkeep, KeepingWarm
from specdial.wrapping import swapped


def verifier(worker: Any) -> Verifier:
    target = worker.target_worker.model_runner
    return Verifier(
        backend=target.decode_attention_backend_str,
        compresses=compresses(target.model_config),
        host_cursors=get_exec().mamba.enable_linear_replayssm,
        ngram_embeddings=target.ngram_embedding_manager.enabled,
        two_batch_overlap=get_exec().overlap.enable_two_batch_overlap,
        plan_stream=bool(getattr(worker, "plan_stream", None)),
        wanted=wanted_off_step(),
    )


class Draft(parking.BaseDraft):
    def __init__(self, worker: Any, counters: Counters) -> None:
        self.worker = worker.draft_worker
        self.group = get_parallel().tp_group
        self.target = worker.target_worker.model_runner
        self.own_group = get_parallel().attn_dp_size > 1
        super().__init__(self.worker.draft_runner, self.worker.topk, counters)
        self.choice = choose(self._loaded_facts(worker))
        self.relays_probabilities = get_spec().speculative_use_rejection_sampling
        # SGLang's own, since a driver wraps them.
        self.extend = self.worker._draft_extend_for_decode
        self.prefill = self.worker._draft_extend_for_prefill

    def _loaded_facts(self, worker: Any) -> Facts:
        runner, target = self.runner, worker.target_worker.model_runner
        backends = [runner.prefill_attention_backend_str, runner.decode_attention_backend_str]
        args = SimpleNamespace(
            attn_dp_size=get_parallel().attn_dp_size,
            enable_hierarchical_cache=get_memory().enable_hierarchical_cache,
            disaggregation_mode=get_disagg().disaggregation_mode,
        )
        return replace(
            self.facts(args, target, backends),
            shards_slots=shards_slots(runner),
            canary=runner.canary_manager is not None,
            verifier=verifier(worker),
        )

    def choose_upkeep(self) -> None:
        """Once the weights are loaded and the pool is backed."""
        self.start_upkeep(self._store, get_schedule().chunked_prefill_size)
        count_passes(self.counters, self.runner, "forward", 1)
        self.count_replays()

    def without_rows(self, fault: str | None) -> DraftUpkeep:
        reason = cutting.why_not(self.runner.model)
        return KeepingWarm(reason) if reason else CutExtending()

    def state_width(self) -> int:
        return int(get_draft_input_from_target_hidden_dim(self.runner))

    def run_rows(self, states: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor) -> None:
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            spec_algorithm=self.runner.spec_algorithm,
            spec_info=EagleDraftInput(hidden_states=states),
            **parking.rows_batch(tokens, positions, slots),
        )
        if hasattr(self.runner, "runner_ids"):
            self.runner.runner_ids.bind_runner_slots(batch)
        with forward_context(ForwardContext(attn_backend=self.runner.attn_backend)):
            self.runner.model.forward(tokens, batch.positions, batch)

    def park(self, reqs: list[Any], state: Any, features: Tensor) -> Any:
        """SGLang relays these parts of a proposal too, so they need their usual shapes."""
        if self.relays_probabilities:
            # From 1.0.1 they are relayed in the draft's own vocabulary.
            vocabulary = getattr(self.worker, "draft_probs_vocab_size", None)
            shape = len(reqs), vocabulary or self.target.model_config.vocab_size
            state.draft_probs = self.table.new_zeros((1, 1), dtype=torch.float32).expand(shape)
        if self.worker.seed_dsa_topk_from_draft_extend:
            state.dsa_topk_indices = self.table.new_full((1, 1), -1).expand(
                len(reqs), names.seed_width(self.worker)
            )
        return super().park(reqs, state, features)

    def _cut(self, rows: int, hidden: Tensor, extend: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Runs one of SGLang's extends as far as attention, and returns the features of `hidden`.

        An idle rank skips it, since the ranks meet only after that point.
        """
        if not rows:
            return self.no_features()
        features = own_features(self.runner.model, hidden)
        with swapped(self.counters, draft_forwards=0):
            cutting.run(self.worker, extend, *args, **kwargs)
        self.counters.filled_tokens += rows
        return features

    def count_replays(self) -> None:
        worker, counters = self.worker, self.counters
        count_passes(
            counters, worker.cuda_graph_runner, "execute", worker.speculative_num_steps - 1
        )
        count_passes(counters, worker.cuda_graph_runner_for_draft_extend, "execute", 1)

    def _store(self, layer: Any, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.runner.token_to_kv_pool.set_kv_buffer(layer, KVWriteLoc(slots), k, v)

    def context(self) -> contextlib.AbstractContextManager[None]:
        return names.draft_scope(self.worker)

    def after_decode(self, batch: Any, result: Any) -> None:
        """The draft's side of a decode step, which SGLang has not put in the draft's scope."""
        if self.upkeep.needs_scope(len(batch.reqs)):
            with self.context():
                self.stand_in(batch, result)
        else:
            self.stand_in(batch, result)

    def stand_in(self, batch: Any, result: Any, **kwargs: Any) -> None:
        """For the draft extend of an off step."""
        hidden, tokens = result.logits_output.hidden_states, result.next_token_ids
        if self.upkeep.extend is Extend.WHOLE:
            self.extend(batch, result, **kwargs)
            return
        if self.upkeep.extend is Extend.CUT:
            count = len(batch.reqs)
            states = hidden[:count] if count else hidden
            features = self._cut(count, states, self.extend, batch, result, **kwargs)
        else:
            features = self.upkeep.write(hidden, tokens, batch.seq_lens, batch.out_cache_loc)
        self.park(batch.reqs, result.next_draft_input, features)

    def stand_in_after_verify(self, batch: Any, result: Any, **_: Any) -> None:
        """For the draft extend after lookup has guessed alone. Like it, this writes every row."""
        features, requests = self.no_features(), len(batch.reqs)
        if requests:
            assert self.upkeep.extend is Extend.NONE
            rows = torch.arange(len(batch.out_cache_loc), device=self.table.device).view(
                requests, -1
            )
            positions = (batch.seq_lens[:, None] + rows[0]).flatten()
            hidden, tokens = result.logits_output.hidden_states, result.next_token_ids
            features = self.upkeep.write(hidden, tokens, positions, batch.out_cache_loc)
            features = features[rows[:, 0] + result.accept_lens - 1]
        self.park(batch.reqs, result.next_draft_input, features)

    def after_prefill(
        self, batch: Any, hidden: Tensor, tokens: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Stands in for the draft's prefill, and takes its arguments."""
        if self.upkeep.extend is Extend.CUT and batch.reqs:
            ends = on_device(list(itertools.accumulate(batch.extend_lens)), hidden.device)
            rows, arguments = sum(batch.extend_lens), (batch, hidden, tokens, *args)
            features = self._cut(rows, hidden[ends - 1], self.prefill, *arguments, **kwargs)
        else:
            # A chunk's last row is paired with the next token of the prompt.
            tails = _eagle_prefill_tail_tokens(batch, tokens)
            features = self.write_prefill(batch, batch.extend_lens, hidden, tails)
        state = EagleDraftInput(
            bonus_tokens=tokens, num_tokens_per_req=1, num_tokens_for_logprob_per_req=1
        )
        return self.park(batch.reqs, state, features)

    def resume(self, batch: Any, extend: Any) -> None:
        """Redoes each parked request's last position with `extend`, which is one token wide."""
        parked, slots = self.take_parked(batch)
        state, last = batch.spec_info, copy.copy(batch)
        last.out_cache_loc, last.return_logprob = slots, False
        hidden, tokens = self.no_features(), slots
        if batch.reqs:
            hidden, tokens = state.hidden_states, state.bonus_tokens
            last.seq_lens = batch.seq_lens - 1
            if batch.seq_lens_cpu is not None:
                last.seq_lens_cpu = batch.seq_lens_cpu - 1
                last.seq_lens_sum = sum(last.seq_lens_cpu.tolist())
        result = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None, hidden_states=hidden),
            next_token_ids=tokens,
            accept_lens=torch.ones_like(slots, dtype=torch.int32),
            new_seq_lens=batch.seq_lens,
            next_draft_input=EagleDraftInput(),
        )
        # Before 0.5.22 an extend is planned on this stream without waiting for the lengths above.
        if stream := self.worker.plan_stream:
            stream.wait_stream(torch.get_device_module(self.runner.device).current_stream())
        # The graphs of a cut extend end at its attention, so that form resumes without one.
        cut = self.upkeep.extend is Extend.CUT
        graphs = None if cut else self.worker.cuda_graph_runner_for_draft_extend
        with self.context(), swapped(self.worker, cuda_graph_runner_for_draft_extend=graphs):
            extend(last, result)
        # A graph says when it has read the slot table. The step that follows reads it again.
        self.runner.shared_read_done_event = None
        if batch.reqs:
            parking.merge(state, result.next_draft_input, parked)

    def extend_trial(self, trial: coverage.Trial) -> None:
        rows, starts, lens = torch.tensor(trial.spans).T.contiguous()
        runner, device = self.runner, trial.slots.device
        batch = ScheduleBatch(reqs=[], device=runner.device, model_config=runner.model_config)
        vars(batch).update(
            forward_mode=ForwardMode.EXTEND,
            spec_algorithm=runner.spec_algorithm,
            spec_info=EagleDraftExtendInput(
                hidden_states=trial.hidden, num_tokens_per_req=1, num_tokens_for_logprob_per_req=1
            ),
            input_ids=trial.tokens,
            out_cache_loc=trial.slots,
            req_pool_indices=rows.to(device),
            req_pool_indices_cpu=rows,
            seq_lens=lens.to(device),
            seq_lens_cpu=lens,
            seq_lens_sum=int(lens.sum()),
            prefix_lens=starts.tolist(),
            extend_lens=(lens - starts).tolist(),
            extend_num_tokens=len(trial.slots),
            multimodal_inputs=[None] * len(rows),
            is_extend_in_batch=True,
        )
        # The counts that the scheduler would gather. Every rank has this trial.
        if extend_graphs.require_mlp_sync():
            ranks = get_parallel().attn_dp_size if extend_graphs.require_mlp_tp_gather() else 1
            batch.global_num_tokens = [len(trial.slots)] * ranks
            batch.global_num_tokens_for_logprob = [len(rows)] * ranks
        forward_batch = ForwardBatch.init_new(
            batch,
            runner,
            capture_hidden_mode=CaptureHiddenMode["NULL" if self.standalone else "LAST"],
            return_hidden_states_before_norm=False,
        )
        runner.forward(forward_batch)

    def build_context(self) -> Any:
        return contextlib.nullcontext() if names.HAS_SCOPE else self.context()
