"""A SpecRuntimeState for each depth below the configured one. Depth 0 has one node."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.runtime_context import get_context, get_disagg, get_exec, get_schedule, get_spec
from sglang.srt.speculative import eagle_worker_v2

from specdial.releases.one_worker.decode import Decoder, can_decode
from specdial.runtime.graphs import reserve_for_graphs, speculative_sizes
from specdial.runtime.variant import Variant
from specdial.wrapping import swapped, wrap


class GraphSizes:
    """Narrows the batch sizes only while a runner is built. SGLang sizes other buffers from the
    same list, and those must hold the largest off step."""

    def __init__(self, ceiling: float, widths: Mapping[int, int], enabled: bool) -> None:
        self.config = get_exec().graph.cuda_graph_config.decode
        self.ceiling, self.widths, self.enabled = ceiling, widths, enabled
        self.off = self.capturing = list(self.config.bs or [])
        if enabled:
            self.capturing = speculative_sizes(self.off, ceiling)
            for runner in ("Decode", "EAGLEDraft", "EAGLEDraftExtend"):
                wrap(getattr(eagle_worker_v2, f"{runner}CudaGraphRunner"), "__init__", self._narrow)
            wrap(ModelRunner, "max_decode_logits_rows", self._logits_rows)
            wrap(KVCacheConfigurator, "_profile_available_bytes", self._reserve)

    def _narrow(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        with swapped(self.config, bs=self.capturing):
            return stock(*args, **kwargs)

    def _logits_rows(self, stock: Any, runner: Any) -> int:
        """Every graph writes into one buffer."""
        return int(max(self._narrow(stock, runner), *self.off))

    def _reserve(self, stock: Any, configurator: Any, *args: Any) -> int:
        cap, config = get_schedule().max_running_requests, configurator.model_config
        needed = reserve_for_graphs(self.off, self.ceiling, self.widths, cap, config)
        return int(stock(configurator, *args)) - needed


class BaseDepths(ABC):
    """A depth holds only during its step, so the scheduler always allocates for the full one."""

    def __init__(
        self, worker: Any, draft: Any, widths: Mapping[int, int], sizes: GraphSizes
    ) -> None:
        self.worker, self.draft, self.widths, self.sizes = worker, draft, widths, sizes
        self.target, self.topk = worker.target_worker.model_runner, worker.topk
        self.full_depth = max(widths)
        self._build()
        wrap(self.target, "init_decode_cuda_graph", self._rebuild)

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        stock()
        self._build()

    @torch.no_grad()
    def _build(self) -> None:
        self.variants = {depth: Variant() for depth in self.widths}
        if get_disagg().disaggregation_mode == "prefill":  # it never decodes
            return
        for depth in sorted(self.widths, reverse=True)[1:]:
            self._record(depth)
            # What `_config` does, at a fraction of its cost for a step.
            spec, values = get_spec(), self._shape(depth)
            self.variants[depth].changes[:0] = [(vars(spec), values), (spec._fields, values)]

    @abstractmethod
    def _record(self, depth: int) -> None:
        """Builds what this depth needs, and puts it in its variant."""

    def _capturing(self, depth: int) -> Any:
        return swapped(self.sizes, capturing=self.sizes.capturing if depth else self.sizes.off)

    def _target_backend(self, init_new_workspace: bool = False) -> Any:
        """As at start-up, which keeps the two-batch wrapper and shares the workspace."""
        return build_attention_backends(model_runner=self.target).attn_backend

    def _topk(self, depth: int) -> int:
        return int(self.topk) if depth else 1  # one node is a chain

    def _shape(self, depth: int) -> dict[str, int]:
        return {
            "speculative_num_steps": depth,
            "speculative_num_draft_tokens": self.widths[depth],
            "speculative_eagle_topk": self._topk(depth),
        }

    def _config(self, depth: int) -> Any:
        return get_spec().override(**self._shape(depth))

    def at(self, depth: int) -> Any:
        return self.variants[depth]


class Depths(BaseDepths):
    def __init__(
        self, worker: Any, draft: Any, widths: Mapping[int, int], sizes: GraphSizes
    ) -> None:
        self.decoder = Decoder(worker, draft) if can_decode(worker, draft) else None
        super().__init__(worker, draft, widths, sizes)

    def _build(self) -> None:
        super()._build()
        self.decoding = self.variants[0].part(self.target)

    def _record(self, depth: int) -> None:
        worker, drafter = self.worker, self.draft.worker
        with swapped(self.draft.counters, draft_forwards=0):
            state = self._state(depth)
        # SGLang's switch logs, allocates and adds to a history. It is run once, to learn what it
        # changes, and each step then swaps just that.
        with (
            self.variants[depth].recording(worker, drafter, drafter.draft_runner, self.target),
            self._config(depth),
            swapped(eagle_worker_v2, log_info_on_rank0=lambda *_: None),
            swapped(type(get_context()), override=lambda *_, **__: None),
        ):
            worker.apply_runtime_state(state)
            worker.topk = self._topk(depth)
            self.draft.count_replays()

    def _state(self, depth: int) -> Any:
        drafter = self.draft.worker
        capture_draft = drafter._capture_cuda_graphs

        def capture_draft_if_it_runs() -> None:
            drafter.cuda_graph_runner = drafter.cuda_graph_runner_for_draft_extend = None
            if depth or self.draft.why_no_fill:
                with get_spec().override(speculative_eagle_topk=drafter.topk):
                    capture_draft()

        def for_target(make: Any) -> Any:
            return self.decoder.building()(make) if self.decoder and not depth else make

        graph_runner = for_target(eagle_worker_v2.DecodeCudaGraphRunner)
        with (
            self.draft.build_context(),
            get_spec().override(speculative_eagle_topk=self._topk(depth)),
            self._capturing(depth),
            swapped(drafter, _capture_cuda_graphs=capture_draft_if_it_runs),
            swapped(self.target, _get_attention_backend=for_target(self._target_backend)),
            swapped(eagle_worker_v2, DecodeCudaGraphRunner=graph_runner),
        ):
            return self.worker.build_adaptive_runtime_state(depth, self.widths[depth])
