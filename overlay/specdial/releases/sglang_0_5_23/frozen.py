"""The driver of Gemma 4's assistant, which reads the target's KV cache and has none of its own.

Between steps a request carries only its last token and the target's last state. An off step leaves
both, so no request is ever parked.
"""

from typing import Any

from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.runtime_context import get_spec
from sglang.srt.speculative import frozen_kv_mtp_worker_v2
from torch import Tensor

from specdial.catalog import methods
from specdial.control.modes import Lookups
from specdial.control.status import Counters
from specdial.releases.common.workers import count_passes
from specdial.releases.sglang_0_5_23.decode import Decoder, is_ordinary
from specdial.releases.sglang_0_5_23.depths import BaseDepths, GraphSizes
from specdial.releases.sglang_0_5_23.draft import shards_slots, verifier
from specdial.releases.sglang_0_5_23.driver import BaseDriver, CaptureSite, chain_links
from specdial.runtime.base import Batch, Driver, Forward, Result, Step, Upkeep
from specdial.runtime.upkeep.choice import Facts, why_verify
from specdial.runtime.upkeep.ways import SharingCache
from specdial.wrapping import swapped, wrap


def build(site: CaptureSite) -> Driver:
    worker = site.scheduler.draft_worker
    assistant = Assistant(worker, site.counters)
    depths = AssistantDepths(worker, assistant, site.sizes)
    return AssistantDriver(worker, depths, assistant, site.counters)


class Assistant:
    any_parked = False

    def __init__(self, worker: Any, counters: Counters) -> None:
        self.worker = worker.draft_worker
        self.runner = self.worker.draft_runner
        self.counters = counters
        self.upkeep = SharingCache()

    def after_decode(self, batch: Batch, result: Result) -> None:
        # A copy, since the target's states may be a graph's outputs.
        states = result.logits_output.hidden_states[: len(batch.reqs)].clone()
        result.next_draft_input = self.worker._build_seed_draft_input(result.next_token_ids, states)

    def build_graphs(self) -> None:
        """With a new backend, since a capture replaces the buffers that older graphs read."""
        drafter = self.worker
        drafter.init_attention_backends()
        drafter.cuda_graph_runner = None  # The earlier releases capture none for a single step.
        with (
            swapped(TpModelWorker, init_cuda_graphs=lambda *_, **__: None),  # all depths share that
            swapped(drafter, _specialized_graph_memory_usage={}, _specialized_graph_time_usage={}),
        ):
            drafter.init_cuda_graphs()
        self.count_replays()

    def count_replays(self) -> None:
        drafter = self.worker
        passes = drafter.speculative_num_steps
        count_passes(self.counters, drafter.cuda_graph_runner, "execute", passes)

    def forget(self) -> None:
        pass


class AssistantDepths(BaseDepths):
    draft: Assistant

    def __init__(self, worker: Any, draft: Assistant, sizes: GraphSizes) -> None:
        method = methods.named(get_spec().speculative_algorithm)
        target = worker.target_worker.model_runner
        facts = Facts(method, None, shards_slots=shards_slots(target), verifier=verifier(worker))
        if why_verify(facts) is None:
            self.decoder = Decoder(worker, draft)
            self.decoder.hidden_mode = CaptureHiddenMode.FULL
        super().__init__(worker, draft, sizes)

    def _record(self, depth: int) -> None:
        worker, drafter, target = self.worker, self.draft.worker, self.target
        width = self.widths[depth]
        with (
            self.variants[depth].recording(worker, drafter, self.draft.runner, target),
            self._config(depth),
            self._capturing(depth),
            swapped(self.draft.counters, draft_forwards=0),
        ):
            for each in (worker, drafter):
                each.speculative_num_steps, each.speculative_num_draft_tokens = depth, width
            worker.topk = self._topk(depth)
            if depth:
                self.draft.build_graphs()
            elif getattr(worker, "_post_verify_graphs", None):
                worker._post_verify_graphs = None  # off steps would use up its few batch sizes
            self._build_target(depth)


class AssistantDriver(BaseDriver):
    draft: Assistant

    @property
    def upkeep(self) -> Upkeep:
        return self.draft.upkeep

    def hook_worker(self) -> None:
        count_passes(self.counters, self.draft.runner, "forward", 1)
        self.draft.count_replays()
        wrap(self.draft.worker, "draft", self._propose)
        self.batch: Batch = None  # of the step that is running
        if self.lookup:
            wrap(frozen_kv_mtp_worker_v2, "build_tree_kernel_efficient", self._splice)

    def _lookups(self, depths: list[int]) -> Lookups:
        return Lookups(alone=depths)

    def resume(self, batch: Batch) -> None:
        """No request is ever parked."""

    def _step(self, stock: Forward, batch: Batch, step: Step, **kwargs: Any) -> Result:
        # Without overlap the scheduler passes this, which is None, and this worker does not take.
        kwargs.pop("pp_proxy_tensors", None)
        return super()._step(stock, batch, step, **kwargs)

    def _off(self, stock: Forward, batch: Batch, lens: Tensor, kwargs: dict[str, Any]) -> Result:
        decoder = self.depths.decoder
        if decoder is None:
            return super()._off(stock, batch, lens, kwargs)
        if is_ordinary(batch) and not self.step.eager:
            with self.depths.at(0):
                return decoder.step(batch, lens)
        with decoder.under_verify():
            return super()._off(stock, batch, lens, kwargs)

    def _propose(self, stock: Any, batch: Batch) -> Any:
        """Unlike EAGLE's, this worker asks for drafts at depth 0 too."""
        self.batch = batch
        if self.step.drafted:
            return stock(batch)
        if self.step.depth:
            with swapped(self.draft.worker, cuda_graph_runner=None, draft_forward=self._no_drafts):
                return stock(batch)
        one_node, decoder = self.worker._build_trivial_verify_input, self.depths.decoder
        return decoder.without_mask(one_node, batch) if decoder else one_node(batch)

    def _no_drafts(self, _: Any) -> tuple[Tensor, Tensor, None]:
        lens = self.batch.seq_lens
        return *chain_links(len(lens), self.step.depth, lens.device), None

    def _splice(
        self, build: Any, roots: Tensor, parents: Tensor, nodes: Tensor, drafts: Any, *rest: Any
    ) -> Any:
        assert self.lookup is not None
        proposal = self.lookup.propose(self.batch, self.step, roots, drafts, self.step.depth)
        return build(roots, parents, nodes, proposal.guesses, *rest)
