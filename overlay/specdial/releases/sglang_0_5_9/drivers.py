"""A driver for each worker. All borrow the scheduler's own handling of a plain result."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.control.load import OPT_OUT
from specdial.control.status import Counters
from specdial.releases.common.trie import Trie
from specdial.releases.sglang_0_5_9 import names
from specdial.releases.sglang_0_5_9.depths import Depths
from specdial.releases.sglang_0_5_9.draft import Draft
from specdial.runtime.base import NO_STEP, Batch, Driver, Forward, Result, Site, Step, Upkeep
from specdial.runtime.upkeep.choice import DECODE
from specdial.wrapping import swapped, wrap

PLAIN = SpeculativeAlgorithm.NONE


def v1(site: Site) -> Driver:
    draft = draft_of_v1(site.scheduler, site.counters)
    return V1Driver(site.scheduler, draft, _depths(site, draft), site.counters)


def v2(site: Site) -> Driver:
    draft = draft_of_v2(site.scheduler, site.counters)
    return V2Driver(site.scheduler, draft, _depths(site, draft), site.counters)


def ngram(site: Site) -> Driver:
    trie = trie_of(site.scheduler, site.counters)
    return NgramDriver(site.scheduler, trie, _depths(site, trie), site.counters)


def draft_of_v1(scheduler: Any, counters: Counters) -> Draft:
    worker = scheduler.draft_worker
    return Draft(worker, worker.draft_model_runner, scheduler.tp_worker.model_runner, counters)


def draft_of_v2(scheduler: Any, counters: Counters) -> Draft:
    worker = scheduler.draft_worker.draft_worker
    return Draft(worker, worker.draft_runner, scheduler.tp_worker.model_runner, counters)


def trie_of(scheduler: Any, counters: Counters) -> Trie:
    return Trie(scheduler.draft_worker, scheduler.tp_worker.model_runner.tp_group, counters)


def _depths(site: Site, draft: Draft | Trie) -> Depths:
    return Depths(site.scheduler.draft_worker, draft, site.capture)


class BaseDriver(ABC):
    off_step = DECODE
    edited_apart = False
    lookups = None
    unverifiable: tuple[str, ...] = ()
    declined: tuple[str, ...] = (
        OPT_OUT,
        "min_p",
        "custom_logit_processor",  # it may read the answer so far, which verify doesn't give it
        "a grammar with ignore_eos",
    )

    def __init__(
        self, scheduler: Any, draft: Draft | Trie, depths: Depths, counters: Counters
    ) -> None:
        self.scheduler = scheduler
        self.target = scheduler.tp_worker
        self.draft = draft
        self.depths = depths
        self.counters = counters
        if scheduler.server_args.enable_deterministic_inference:
            self.declined += ("sampling_seed",)
        self.batch: Batch = None  # the scheduler's own, which v2 is not given
        self.step = NO_STEP  # the one that is running, for the hooks inside SGLang's forward pass

    @property
    @abstractmethod
    def upkeep(self) -> Upkeep: ...

    @abstractmethod
    def plain_step(self, batch: Batch) -> Result: ...

    @property
    def any_parked(self) -> bool:
        return self.draft.any_parked

    def start(self) -> None:
        wrap(self.scheduler, "process_batch_result_decode", self._process)

    def prepare(self, batch: Batch) -> None:
        self.batch = batch

    def resume(self, batch: Batch) -> None:
        self.draft.resume(batch)

    def forward(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        self.step = step
        if step.prefill or step.depth == self.depths.full_depth:
            return stock(batch, **kwargs)
        with self.depths.at(step.depth):
            if step.depth:
                return stock(batch, **kwargs)
            if not step.eager:
                return self.plain_step(batch)
            with swapped(self.depths.target, graph_runner=None):
                return self.plain_step(batch)

    def accepted(self, result: Result) -> list[int]:
        counts: list[int] = getattr(result, names.ACCEPTED)
        return counts

    def replace_off_step(self) -> bool:
        """These workers have no other form of it."""
        return False

    def check_lookup(self) -> str | None:
        return None

    def check_upkeep(self, run: Callable[[], object]) -> str | None:
        """Each of its fills was compared with an extend as it was chosen."""
        return None

    def forget(self) -> None:
        self.draft.forget()

    def _decode(self, step: Batch, positions: Any = None) -> tuple[Result, Any]:
        """Runs and samples the caller's own ModelWorkerBatch, whose lengths include its token."""
        step.spec_info = None
        step.spec_algorithm = PLAIN
        step.capture_hidden_mode = CaptureHiddenMode.FULL
        result = self.target.forward_batch_generation(step)
        self.counters.plain_graph_steps += result.can_run_cuda_graph
        output = result.logits_output
        state = self.draft.after_decode(
            self.own_batch(step), output.hidden_states, result.next_token_ids, positions
        )
        if not self.batch.return_hidden_states:
            output.hidden_states = None  # or overlap scheduling copies them to the host
        return result, state

    def _process(self, stock: Any, batch: Batch, result: Result) -> None:
        depth = result.specdial_step.depth
        if depth == self.depths.full_depth:
            stock(batch, result)
        elif depth:
            with self.depths.at(depth):  # v2 reads the stride from the worker
                stock(batch, result)
        else:
            self.before_plain_result(batch, result)
            _call_as_plain(batch, stock, batch, result)
            self.after_plain_result(batch)

    def worker_batch(self, batch: Batch) -> Batch:
        return batch

    def own_batch(self, step: Batch) -> Batch:
        """The step in the form that this worker takes."""
        return step

    def before_plain_result(self, batch: Batch, result: Result) -> None:  # noqa: B027
        pass

    def after_plain_result(self, batch: Batch) -> None:  # noqa: B027
        pass


class WithoutOverlap(BaseDriver):
    """These workers get the scheduler's batch, with nothing prepared for a decode step."""

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        if batch.sampling_info is not None:
            # A plain step leaves its grammar mask here, and a verify would apply it to other rows.
            batch.sampling_info.vocab_mask = None

    def worker_batch(self, batch: Batch) -> Any:
        return batch.get_model_worker_batch()

    def own_batch(self, step: Any) -> Any:
        return self.batch

    def last_tokens(self, batch: Batch) -> Any:
        return names.last_tokens(batch.spec_info).long()

    def _prepare(self, batch: Batch) -> Any:
        if not batch.forward_mode.is_idle():
            batch.output_ids = self.last_tokens(batch)
            batch.seq_lens_sum = sum(batch.seq_lens_cpu.tolist())  # a verify leaves it stale
            _call_as_plain(batch, batch.prepare_for_decode)
        return self.worker_batch(batch)

    def plain_step(self, batch: Batch) -> Any:
        result, batch.spec_info = self._decode(self._prepare(batch))
        return result


class NgramDriver(WithoutOverlap):
    draft: Trie

    @property
    def upkeep(self) -> Upkeep:
        return self.draft

    def last_tokens(self, batch: Batch) -> Any:
        tokens = torch.tensor([req.output_ids[-1] for req in batch.reqs])
        return tokens.to(batch.device, non_blocking=True)

    def _process(self, stock: Any, batch: Batch, result: Result) -> None:
        if result.specdial_step.depth and getattr(result, names.ACCEPTED) is None:  # as on 0.5.9
            setattr(result, names.ACCEPTED, result.accept_lens.tolist())
        super()._process(stock, batch, result)


class V1Driver(WithoutOverlap):
    draft: Draft

    @property
    def upkeep(self) -> Upkeep:
        return self.draft.upkeep

    def start(self) -> None:
        super().start()
        wrap(self.draft.worker, "forward_draft_extend", self._draft_prefill)

    def _draft_prefill(
        self, stock: Any, batch: Batch, hidden: Any, tokens: Any, *rest: Any
    ) -> None:
        if self.draft.fills_prefill(batch, self.step.depth > 0):
            batch.spec_info = self.draft.after_prefill(self.worker_batch(batch), hidden, tokens)
        else:
            stock(batch, hidden, tokens, *rest)

    def after_plain_result(self, batch: Batch) -> None:
        # The scheduler expects a v1 step to have dropped finished rows from the draft's state.
        keep = [row for row, req in enumerate(batch.reqs) if req.finished_reason is None]
        if len(keep) < len(batch.reqs):
            rows = torch.tensor(keep, dtype=torch.int64).to(batch.device, non_blocking=True)
            batch.spec_info.filter_batch(rows, has_been_filtered=False)


class V2Driver(BaseDriver):
    """EAGLEWorkerV2 gets a ModelWorkerBatch, with slots allocated ahead of its lengths."""

    draft: Draft
    if not names.V2_HAS_LOGPROBS:
        unverifiable = ("return_logprob",)

    @property
    def upkeep(self) -> Upkeep:
        return self.draft.upkeep

    def start(self) -> None:
        super().start()
        self.device = torch.get_device_module(self.draft.worker.device)
        # A draft model's worker never sets this, and an update from tensors reads it.
        vars(self.scheduler.draft_worker).setdefault("tp_rank", self.draft.worker.tp_rank)
        wrap(self.draft.worker, "_draft_extend_for_prefill", self._draft_prefill)

    def _draft_prefill(self, stock: Any, batch: Batch, hidden: Any, tokens: Any, *rest: Any) -> Any:
        if not self.draft.fills_prefill(batch, self.step.depth > 0):
            return stock(batch, hidden, tokens, *rest)
        state = self.draft.after_prefill(batch, hidden, tokens)
        state.new_seq_lens = batch.seq_lens
        return state

    def _prepare(self, batch: Batch) -> tuple[Any, Any]:
        step = copy.copy(batch)  # the scheduler keeps the original's tensors alive
        if not batch.forward_mode.is_idle():
            batch.seq_lens.record_stream(self.device.current_stream())
            step.input_ids = names.last_tokens(batch.spec_info).long()
            step.out_cache_loc = self.draft.table[batch.req_pool_indices, batch.seq_lens].long()
            step.seq_lens, step.seq_lens_cpu = batch.seq_lens + 1, batch.seq_lens_cpu + 1
            step.seq_lens_sum += len(batch.reqs)
        # The scheduler waits on this for the new lengths. They are known before the forward
        # pass, so it can prepare the next step meanwhile, as it does on a plain server.
        lengths_known = self.device.Event()
        lengths_known.record()
        return step, lengths_known

    def plain_step(self, batch: Batch) -> Any:
        step, lengths_known = self._prepare(batch)
        result, state = self._decode(step, positions=batch.seq_lens)
        state.new_seq_lens, state.verify_done = step.seq_lens, lengths_known
        result.next_draft_input, result.specdial_lens = state, step.seq_lens_cpu
        return result

    def before_plain_result(self, batch: Batch, result: Result) -> None:
        # Some releases commit the token as they allocate, and may have done so for the next step.
        for req, length in zip(batch.reqs, result.specdial_lens.tolist(), strict=True):
            if req.kv_committed_len < length and not (req.is_retracted or req.finished_reason):
                req.kv_committed_len = length


def _call_as_plain(batch: Batch, action: Callable[..., None], *args: Any) -> None:
    """Cheaper than entering `swapped`, for what runs on every step."""
    algorithm, batch.spec_algorithm = batch.spec_algorithm, PLAIN
    try:
        action(*args)
    finally:
        batch.spec_algorithm = algorithm
