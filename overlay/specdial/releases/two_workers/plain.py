"""The target as a plain server would run it: its own attention backend and decode graphs.

SGLang's graph runner ignores the forward mode, so without these an off step would be replayed
as a verify.
"""

import copy
from typing import Any

from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.two_workers import names
from specdial.runtime.graphs import reserve_for_off_graphs
from specdial.wrapping import swapped, wrap


def reserve_memory(sizes: list[int]) -> None:
    """Takes the off graphs' memory out of the KV pool, which is sized before they are captured."""

    def size_pool(stock: Any, runner: Any, total_gib: float) -> Any:
        if runner.is_draft_worker:
            return stock(runner, total_gib)
        cap = runner.server_args.max_running_requests
        needed_gib = reserve_for_off_graphs(sizes, cap, runner.model_config) / 2**30
        fraction = runner.mem_fraction_static - needed_gib / total_gib
        with swapped(runner, mem_fraction_static=fraction):
            return stock(runner, total_gib)

    wrap(ModelRunner, names.SIZE_POOL, size_pool)


class PlainTarget:
    def __init__(self, worker: Any, graph_sizes: list[int]) -> None:
        self.worker, self.runner, self.graph_sizes = worker, worker.model_runner, graph_sizes
        self._build()
        wrap(self.runner, "init_device_graphs", self._rebuild)

    def _build(self) -> None:
        # Backends and graph runners configure themselves from a runner, so they get a view of
        # the target's with speculation left out. Weights and pools are the same objects.
        view = self.view = copy.copy(self.runner)
        vars(view).pop("init_device_graphs", None)
        view.spec_algorithm = SpeculativeAlgorithm.NONE
        view.server_args = copy.copy(view.server_args)
        vars(view.server_args).update(
            speculative_algorithm=None,
            speculative_num_steps=None,
            speculative_eagle_topk=None,
            speculative_num_draft_tokens=None,
            cuda_graph_bs=list(self.graph_sizes),
            enable_return_hidden_states=True,  # fixes the hidden mode; a change would recapture
        )
        view.init_attention_backend()
        view.init_device_graphs()
        self.runner.graph_mem_usage += view.graph_mem_usage

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        stock()
        self._build()

    def decode(self, step: Any) -> Any:
        """Runs and samples the caller's own ModelWorkerBatch, whose lengths include its token."""
        step.spec_info, step.spec_algorithm = None, SpeculativeAlgorithm.NONE
        step.capture_hidden_mode = CaptureHiddenMode.FULL
        view = self.view
        with swapped(self.runner, attn_backend=view.attn_backend, graph_runner=view.graph_runner):
            return self.worker.forward_batch_generation(step)
