"""SGLang's zero-step SpecRuntimeState, in which a step verifies one node and drafts nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.runtime_context import get_disagg, get_exec, get_schedule, get_spec
from sglang.srt.speculative import eagle_worker_v2

from specdial.releases.one_worker.draft import Draft
from specdial.runtime.graphs import reserve_for_off_graphs, speculative_sizes
from specdial.wrapping import swapped, wrap


class GraphSizes:
    """Narrows the batch sizes only while a runner is built. SGLang sizes other buffers from the
    same list, and those must hold the largest off step."""

    def __init__(self, ceiling: int) -> None:
        self.config = get_exec().graph.cuda_graph_config.decode
        self.enabled = self.config.backend != Backend.DISABLED
        self.off = list(self.config.bs or [])
        self.capturing = self.off
        if self.enabled:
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
        return int(stock(configurator, *args)) - reserve_for_off_graphs(self.off, cap, config)


class OffState:
    """Is in force only during an off step, so the scheduler always allocates for speculation."""

    def __init__(self, worker: Any, sizes: GraphSizes, draft: Draft) -> None:
        self.worker, self.sizes, self.draft = worker, sizes, draft
        self.target = worker.target_worker.model_runner
        self._build()
        wrap(self.target, "init_decode_cuda_graph", self._rebuild)

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        stock()
        self._build()

    @torch.no_grad()
    def _build(self) -> None:
        self.changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if get_disagg().disaggregation_mode == "prefill":  # it never decodes
            return
        worker, drafter = self.worker, self.worker.draft_worker
        capture_draft = drafter._capture_cuda_graphs

        def capture_draft_if_it_runs() -> None:
            drafter.cuda_graph_runner = drafter.cuda_graph_runner_for_draft_extend = None
            if self.draft.why_no_fill:
                with get_spec().override(speculative_eagle_topk=drafter.topk):
                    capture_draft()

        def target_backend(init_new_workspace: bool) -> Any:
            """As at start-up, which keeps the two-batch wrapper and shares the workspace."""
            return build_attention_backends(model_runner=self.target).attn_backend

        with (
            self.draft.build_context(),
            get_spec().override(
                speculative_eagle_topk=1
            ),  # one node is a chain, whatever the top-k
            swapped(self.sizes, capturing=self.sizes.off),
            swapped(drafter, _capture_cuda_graphs=capture_draft_if_it_runs),
            swapped(self.target, _get_attention_backend=target_backend),
        ):
            self.state = worker.build_adaptive_runtime_state(0, 1)
        self.draft.count_extends(self.state.cuda_graph_runner_for_draft_extend)

        # SGLang's switch logs, allocates and adds to a history. It is run once, to learn what it
        # changes, and each step then swaps just that.
        owners = [vars(owner) for owner in (worker, drafter, drafter.draft_runner, self.target)]
        before = [dict(owner) for owner in owners]
        with self._config(), swapped(eagle_worker_v2, log_info_on_rank0=lambda *_: None):
            worker.apply_runtime_state(self.state)
        worker.topk = 1
        for owner, old in zip(owners, before, strict=True):
            changed = {key: value for key, value in owner.items() if old.get(key) is not value}
            self.changes.append((owner, changed))
            owner.update(old)

    @staticmethod
    def _config() -> Any:
        return get_spec().override(
            speculative_num_steps=0, speculative_num_draft_tokens=1, speculative_eagle_topk=1
        )

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        saved = [(owner, {key: owner[key] for key in new}) for owner, new in self.changes]
        for owner, new in self.changes:
            owner.update(new)
        try:
            with self._config():
                yield
        finally:
            for owner, old in saved:
                owner.update(old)
