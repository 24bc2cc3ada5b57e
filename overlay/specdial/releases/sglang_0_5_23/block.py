"""What the drivers of block drafts share.

One pass drafts the whole block at every depth, since a shorter block guesses worse. A lower depth
verifies a prefix of it. Off, SGLang's own writer gives the draft its context, so nothing is parked.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import msgspec
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.runtime_context import get_parallel, get_spec
from sglang.srt.sampling.verify_accept import BlockAccept
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from torch import Tensor

from specdial.catalog import methods
from specdial.control.modes import Lookups
from specdial.releases.common.workers import count_passes
from specdial.releases.sglang_0_5_23.decode import Decoder, is_ordinary
from specdial.releases.sglang_0_5_23.depths import BaseDepths
from specdial.releases.sglang_0_5_23.draft import shards_slots, verifier
from specdial.releases.sglang_0_5_23.driver import BaseDriver, CaptureSite
from specdial.runtime.base import Batch, Forward, Result, Step, Upkeep
from specdial.runtime.lookup.proposer import Proposal
from specdial.runtime.requests.declining import on_device
from specdial.runtime.upkeep.choice import Facts, why_verify
from specdial.runtime.upkeep.coverage import agreed
from specdial.runtime.upkeep.fill import TOLERANCE
from specdial.runtime.upkeep.ways import NeverBehind
from specdial.wrapping import replace, swapped, wrap

STATIC = "static"  # SGLang's name for a verify that is not ragged
TRUSTED_CONFIDENCE = 0.9  # that a guess from a trusted match is accepted


class Context(NeverBehind):
    """The upkeep of a block draft's KV, which is made from the target's states alone."""

    name = methods.FILL
    reason = None
    any_parked = False

    def __init__(self, worker: Any) -> None:
        self.worker = worker.draft_worker
        self.runner = worker.draft_model_runner


class BlockDecoder(Decoder):
    def __init__(self, worker: Any, draft: Context) -> None:
        super().__init__(worker, draft)
        self.hidden_mode = CaptureHiddenMode.FULL

    def step(self, batch: Batch, lens: Tensor) -> Result:
        """The result still has the target's states, and the plan of their slots."""
        step = self._prepare(batch, batch.spec_info.bonus_tokens, lens)
        result = self.worker.forward_batch_generation(
            step, capture_hidden_mode=self.hidden_mode, return_iteration_ids=True
        )
        self._finish(step, result)
        return result

    def _next_input(self, tokens: Tensor, lens: Tensor) -> Any:
        return make_draft_input_v2(bonus_tokens=tokens, new_seq_lens=lens)

    @contextlib.contextmanager
    def under_block_verify(self, batch: Batch) -> Iterator[None]:
        """The worker's verify of one node gets the logits of a decode step."""

        def prepare(verify: Any, *_: Any, **__: Any) -> tuple[Any, bool]:
            batch.spec_info = verify
            return SimpleNamespace(mark_forward_metadata_ready=lambda: None), False

        def decode(**_: Any) -> Result:
            return self.verify_logits(batch, is_verify=True)

        with (
            swapped(DFlashVerifyInput, prepare_for_verify=prepare),
            swapped(self.worker, forward_batch_generation=decode),
        ):
            yield


class BlockDepths(BaseDepths):
    """Only the target has graphs for each depth."""

    decoder: BlockDecoder | None

    def __init__(self, site: CaptureSite) -> None:
        worker, method = (
            site.scheduler.draft_worker,
            methods.named(get_spec().speculative_algorithm),
        )
        draft, sharded = Context(worker), shards_slots(worker.model_runner)
        if why_verify(Facts(method, None, shards_slots=sharded, verifier=verifier(worker))) is None:
            self.decoder = BlockDecoder(worker, draft)
        super().__init__(worker, draft, site.sizes)

    @abstractmethod
    def _narrow(self, depth: int) -> None:
        """Adds to this depth's variant what makes the worker verify that many drafts."""

    def _record(self, depth: int) -> None:
        with (
            self.variants[depth].recording(self.target),
            self._config(depth),
            self._capturing(depth),
            envs.SGLANG_RAGGED_VERIFY_MODE.override(STATIC),
            # DSpark's hook accepts a whole block inside the graph.
            swapped(self.target, capture_tail_hooks=self._hooks_for_any_width()),
        ):
            self._build_target(depth)
        self._narrow(depth)
        if self.decoder and not depth:  # a decode step updates recurrent states in place
            self.assign(depth, self.worker, _need_mamba_verify_commit=False)

    def _hooks_for_any_width(self) -> list[Any]:
        return list(self.target.capture_tail_hooks)

    def assign(self, depth: int, owner: Any, **values: Any) -> None:
        replace(owner, **{name: getattr(owner, name) for name in values})  # they must exist
        self.variants[depth].changes.append((vars(owner), values))

    def _shape(self, depth: int) -> dict[str, int]:
        return {"speculative_num_draft_tokens": self.widths[depth]}


class BlockDriver(BaseDriver):
    depths: BlockDepths
    draft: Context

    def __init__(self, site: CaptureSite, depths: BlockDepths) -> None:
        super().__init__(depths.worker, depths, depths.draft, site.counters)
        self.scheduler = site.scheduler
        self.fills_directly = True  # or else a decode step ends in the worker's own code
        self.ragged = envs.SGLANG_RAGGED_VERIFY_MODE.get() != STATIC
        if self.ragged:  # now, since the scheduler is about to keep this method
            wrap(self.worker._verify_planner, "prepare_verify_budget", self._budget)

    @abstractmethod
    def fill(self, batch: Batch, result: Result, slots: Any) -> None:
        """Writes the draft's context for a decode step. `slots` is SGLang's plan of the step."""

    @property
    def upkeep(self) -> Upkeep:
        return self.draft

    @property
    def is_narrow(self) -> bool:
        return self.step.depth < self.depths.full_depth

    def hook_worker(self) -> None:
        count_passes(self.counters, self.draft.runner, "forward", 1)
        # It refuses requests for hidden states. Here those run off.
        replace(scheduler_module, validate_dflash_request=lambda *_, **__: None)

    def _lookups(self, depths: list[int]) -> Lookups:
        """The full depth may be ragged or accept inside its graph, and either needs the draft."""
        return Lookups(alone=[depth for depth in depths if depth < self.depths.full_depth])

    def be_confident(self, confidence: Tensor | None, proposal: Proposal) -> None:
        """A ragged verify would cut lookup's guesses short where the draft doubted its own."""
        if confidence is not None and self.ragged and self.step.drafted:
            confidence.masked_fill_(proposal.spliced, TRUSTED_CONFIDENCE)

    def resume(self, batch: Batch) -> None:
        """No request is ever parked."""

    def _step(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        if not step.depth:
            self.counters.filled_tokens += _tokens(batch)
        if self.ragged and not step.prefill and step.depth < self.depths.full_depth:
            with envs.SGLANG_RAGGED_VERIFY_MODE.override(STATIC):
                return super()._step(stock, batch, step, **kwargs)
        return super()._step(stock, batch, step, **kwargs)

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder is None:
            return super()._off(stock, batch, lens, kwargs)
        if self.step.eager or not (self.fills_directly and batch.reqs and is_ordinary(batch)):
            with decoder.under_block_verify(batch):
                return super()._off(stock, batch, lens, kwargs)
        with self.depths.at(0):
            result = decoder.step(batch, lens)
            self.fill(batch, result, result.iteration_ids)
        result.iteration_ids = result.logits_output.hidden_states = None
        return result

    def check_upkeep(self, run: Callable[[], object]) -> str | None:
        """Compares the draft's pass after our fill with the same after the worker's own write."""
        if self.depths.decoder is None:
            return None
        fault = None
        try:
            ours = self._last_pass(run)  # first, or the worker's rows would plug its holes
            with swapped(self, fills_directly=False):
                workers = self._last_pass(run)
            error = float(((ours - workers).norm(dim=-1) / workers.norm(dim=-1)).median())
            if not error <= TOLERANCE[self.draft.runner.model_config.dtype]:
                fault = f"the draft's pass after it differs by {error:.1%}"
        except Exception as failure:  # whatever it is, there is a slower way
            fault = f"its check fails with {failure!r}"
        fault = agreed(fault, get_parallel().tp_group)
        self.fills_directly = fault is None
        return fault and (
            "dropped the direct fill for the worker's own: SGLang writes the draft's cache in "
            f"place of specdial's shortcut, since {fault}"
        )

    def _last_pass(self, run: Callable[[], object]) -> Tensor:
        seen, stock = [], self.draft.runner.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = stock(*args, **kwargs)
            seen.append(output.logits_output.hidden_states.float().clone())
            return output

        with swapped(self.draft.runner, forward=forward):
            run()
        return seen[-1]

    def _budget(self, stock: Any, batch: Batch, future_map: Any) -> None:
        """Only the full depth is ragged."""
        step = self.scheduler.specdial.loop.step
        if step.prefill or step.depth == self.depths.full_depth:
            stock(batch, future_map)
        else:
            self.worker._verify_planner.note_non_decode_step()
            # This step adds no confidences, so the next ragged one must not plan from older ones.
            future_map.confidence_relay.ring_pos = 0

    def _sample_roots(self, logits: Tensor, info: Any, lens: Tensor) -> Tensor:
        """The token that plain decoding would give each request. The sampler keeps ranks agreed."""
        roots = logits.unflatten(0, (len(lens), -1))[:, 0].clone()
        sampler = self.depths.target.sampling_pipeline.sampler
        output = LogitsProcessorOutput(next_token_logits=roots)
        tokens: Tensor = sampler(output, info, False, None, None, lens).long()
        return tokens

    def accept(self, stock: Any, logits: Tensor, info: Any, lens: Tensor) -> Any:
        """`stock` accepts as SGLang does. Off steps, and requests that decline, sample plainly."""
        if self.step.depth and not self.step.declining:
            return stock()
        tokens = self._sample_roots(logits, info, lens)
        if not self.step.depth:
            none = torch.zeros_like(tokens, dtype=torch.int32)
            return BlockAccept(
                tokens=tokens[:, None],
                accept_lens=none + 1,
                num_correct_drafts=none,
                bonus_tokens=tokens,
                new_seq_lens=lens + 1,
                cap_trim_lens=none,
            )
        accepted, rows = stock(), on_device(self.step.declining, tokens.device)
        accepted.tokens[rows, 0] = tokens[rows].to(accepted.tokens.dtype)
        counts = accepted.num_correct_drafts.index_fill(0, rows, 0)
        return msgspec.structs.replace(accepted.first_row_only(rows), num_correct_drafts=counts)


def _tokens(batch: Batch) -> int:
    return sum(batch.extend_lens) if batch.forward_mode.is_extend() else len(batch.reqs)
