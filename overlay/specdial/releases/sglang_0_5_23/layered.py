"""The driver of multi-layer EAGLE, whose draft has a layer and a KV cache for each guess.

All layers run in the extend that ends a step, whatever its depth. So every request always has its
guesses and is never parked, and a lower depth only verifies fewer of them.
"""

import functools
from typing import Any

from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import multi_layer_eagle_worker_v2 as workers
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from sglang.srt.speculative.multi_layer_eagle_draft_extend_cuda_graph_runner import (
    MultiLayerEagleDraftExtendCudaGraphRunner,
)
from torch import Tensor

from specdial.catalog import methods
from specdial.control.status import Counters
from specdial.releases.common.workers import count_passes
from specdial.releases.sglang_0_5_23 import names
from specdial.releases.sglang_0_5_23.decode import Decoder, is_ordinary
from specdial.releases.sglang_0_5_23.depths import BaseDepths, GraphSizes
from specdial.releases.sglang_0_5_23.draft import verifier
from specdial.releases.sglang_0_5_23.driver import CaptureSite
from specdial.releases.sglang_0_5_23.eagle import SplicingDriver
from specdial.releases.sglang_0_5_23.tables import SharedTables
from specdial.runtime.base import Batch, Driver, Forward, Result, Upkeep
from specdial.runtime.graphs.memory import extending
from specdial.runtime.upkeep.choice import LAYERED, Facts, why_verify
from specdial.runtime.upkeep.ways import KeepingWarm
from specdial.wrapping import swapped, wrap


def plan_graphs(sizes: GraphSizes, tables: SharedTables) -> None:
    """Before SGLang captures the full depth's."""

    def share(stock: Any, runner: Any, drafter: Any, layer: int) -> None:
        """At once, or the first tables of all layers would be held together. A combined graph has
        all of them written before it runs, so the layers share none with each other."""
        stock(runner, drafter, layer)
        tables.share(extending(layer), runner.attn_backend, runner.model_runner)

    if sizes.enabled:
        sizes.narrow(MultiLayerEagleDraftExtendCudaGraphRunner)
        wrap(MultiLayerEagleDraftExtendCudaGraphRunner, "__init__", share)


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    layers = Layers(worker, site.counters)
    return LayeredDriver(worker, LayeredDepths(worker, layers, site.sizes), layers, site.counters)


class Layers:
    any_parked = False

    def __init__(self, worker: Any, counters: Counters) -> None:
        self.worker = worker.draft_worker
        self.runner, self.runners = self.worker.draft_runner, self.worker.draft_runners
        self.counters = counters
        self.upkeep = KeepingWarm(LAYERED)

    def after_decode(self, batch: Batch, result: Result) -> None:
        # The extend shifts its tokens in place, and the next step's roots may be the same tensor.
        result.next_token_ids = result.next_token_ids.long().clone()
        with workers.draft_model_scope():
            self.worker._draft_extend_for_decode(batch, result)

    def build_graphs(self) -> None:
        """With new backends, since a capture replaces the buffers that older graphs read."""
        drafter = self.worker
        with (
            names.draft_scope(drafter),
            swapped(drafter, _specialized_graph_memory_usage={}, _specialized_graph_time_usage={}),
        ):
            drafter.init_attention_backend()
            drafter._capture_cuda_graphs()
        self.count_replays()

    def count_replays(self) -> None:
        count_passes(self.counters, self.worker.cuda_graph_runner_for_draft_extend, "replay", 1)

    def forget(self) -> None:
        pass


class LayeredDepths(BaseDepths):
    draft: Layers

    def __init__(self, worker: Any, draft: Layers, sizes: GraphSizes) -> None:
        method = methods.named(get_spec().speculative_algorithm)
        sharded = names.shards_slots(draft.runner)
        if why_verify(Facts(method, None, shards_slots=sharded, verifier=verifier(worker))) is None:
            self.decoder = Decoder(worker, draft)
            self.decoder.hidden_mode = CaptureHiddenMode.FULL
        super().__init__(worker, draft, sizes)

    @property
    def stock_owners(self) -> tuple[Any, ...]:
        return *super().stock_owners, *self.draft.runners

    def _record(self, depth: int) -> None:
        """The drafter's number of steps stays, since it is the number of its layers."""
        worker, drafter = self.worker, self.draft.worker
        with (
            self.variants[depth].recording(worker, drafter, *self.draft.runners, self.target),
            self._config(depth),
            self._capturing(depth),
            swapped(self.draft.counters, draft_forwards=0),
        ):
            for each in (worker, drafter):
                each.speculative_num_draft_tokens = self.widths[depth]
            with swapped(drafter, speculative_num_steps=depth):
                drafter._rebuild_topk1_chain_buffers()
            self.draft.build_graphs()
            self._build_target(depth)


class LayeredDriver(SplicingDriver):
    draft: Layers

    @property
    def upkeep(self) -> Upkeep:
        return self.draft.upkeep

    def hook_worker(self) -> None:
        for layer, runner in enumerate(self.draft.runners):
            count_passes(self.counters, runner, "forward", 1)
            wrap(runner.model, "load_weights", functools.partial(_of_one_layer, layer))
        self.draft.count_replays()
        wrap(self.draft.worker, "draft", self._propose)
        wrap(workers, "prepare_for_draft_extend", _as_wide_as_the_verify)
        if self.lookup:
            wrap(workers, "build_eagle_verify_input", self._splice)

    def resume(self, batch: Batch) -> None:
        """No request is ever parked."""

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder is None:
            return super()._off(stock, batch, lens, kwargs)
        if batch.reqs and is_ordinary(batch) and not self.step.eager:
            with self.depths.at(0):
                return decoder.step(batch, lens)
        with decoder.under_verify():
            return super()._off(stock, batch, lens, kwargs)

    def _propose(self, stock: Any, batch: Batch) -> Any:
        """This worker has no step without guesses, so that one is built as EAGLE's is."""
        depth, state = self.step.depth, batch.spec_info
        if depth == self.depths.full_depth:
            return stock(batch)
        if not depth:
            return self._one_node(self._root_alone, batch)
        guesses = {"topk_index": state.topk_index, "draft_probs": state.draft_probs}
        first = {key: by[:, :depth].contiguous() for key, by in guesses.items() if by is not None}
        with swapped(state, **first), swapped(self.draft.worker, speculative_num_steps=depth):
            return stock(batch)

    def _root_alone(self, batch: Batch) -> Any:
        return EAGLEWorkerV2._build_trivial_verify_input(self.worker, batch)


def _of_one_layer(layer: int, stock: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang picks them only at start-up, so an update would give MiMo's last to every layer."""
    return stock(DefaultModelLoader._filter_mtp_weights(weights, "", layer), *args, **kwargs)


def _as_wide_as_the_verify(
    stock: Any, state: Any, batch: Batch, tokens: Tensor, width: int, *args: Any, **kwargs: Any
) -> Any:
    """The worker takes an extend to have a row for each layer, and one more.

    It also counts one row of logits, where DP attention without graphs gathers them all.
    """
    state.num_tokens_per_req = state.num_tokens_for_logprob_per_req = width + state.num_front_tokens
    return stock(state, batch, tokens, width, *args, **kwargs)
