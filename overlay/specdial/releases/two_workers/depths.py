"""Attention backends and graphs for each depth below the configured one.

SGLang's graph runner ignores the forward mode, so without its own an off step would be replayed as
a verify.
"""

import copy
from collections.abc import Mapping
from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.common.lookup import Lookup
from specdial.releases.two_workers import names
from specdial.releases.two_workers.draft import Draft
from specdial.runtime.graphs import reserve_for_graphs
from specdial.runtime.variant import Variant
from specdial.wrapping import swapped, wrap


def reserve_memory(sizes: list[int], ceiling: float, widths: Mapping[int, int]) -> None:
    """Takes the graphs' memory out of the KV pool, which is sized before they are captured."""

    def size_pool(stock: Any, runner: Any, total_gib: float) -> Any:
        if runner.is_draft_worker:
            return stock(runner, total_gib)
        cap = runner.server_args.max_running_requests
        needed_gib = reserve_for_graphs(sizes, ceiling, widths, cap, runner.model_config) / 2**30
        with swapped(
            runner, mem_fraction_static=runner.mem_fraction_static - needed_gib / total_gib
        ):
            return stock(runner, total_gib)

    wrap(ModelRunner, names.SIZE_POOL, size_pool)


class Depths:
    def __init__(
        self, worker: Any, draft: Draft | Lookup, widths: Mapping[int, int], off_sizes: list[int]
    ) -> None:
        self.worker, self.draft, self.widths, self.off_sizes = worker, draft, widths, off_sizes
        self.target, self.full_depth = worker.target_worker.model_runner, max(widths)
        self._build()
        wrap(self.target, "init_device_graphs", self._rebuild)

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        stock()
        self._build()

    def _build(self) -> None:
        self.variants = {depth: Variant() for depth in self.widths}
        # In v1 the worker is the draft's worker too.
        workers = {id(each): each for each in (self.worker, self.draft.worker)}.values()
        runners = {self.draft.runner} - {self.target}
        owners = (*workers, *runners, self.target.server_args)
        for depth in sorted(self.widths, reverse=True)[1:]:
            with self.variants[depth].recording(*owners, self.target):
                if depth:
                    for owner in (*workers, self.target.server_args):
                        if getattr(owner, "speculative_num_steps", None):  # n-gram has none
                            owner.speculative_num_steps = depth
                        owner.speculative_num_draft_tokens = self.widths[depth]
                    self.draft.build(self.widths[depth])
                view = self._view(depth)
                view.init_attention_backend()
                view.init_device_graphs()
                self.target.attn_backend, self.target.graph_runner = (
                    view.attn_backend,
                    view.graph_runner,
                )
            self.target.graph_mem_usage += view.graph_mem_usage

    def _view(self, depth: int) -> Any:
        """Backends and graph runners configure themselves from a runner, so they get a copy of the
        target's. Weights and pools are the same objects."""
        view = copy.copy(self.target)
        vars(view).pop("init_device_graphs", None)
        view.server_args = copy.copy(view.server_args)
        if not depth:
            view.spec_algorithm = SpeculativeAlgorithm.NONE
            vars(view.server_args).update(
                speculative_algorithm=None,
                speculative_num_steps=None,
                speculative_eagle_topk=None,
                speculative_num_draft_tokens=None,
                cuda_graph_bs=list(self.off_sizes),
                enable_return_hidden_states=True,  # fixes the hidden mode; a change would recapture
            )
        return view

    def at(self, depth: int) -> Any:
        return self.variants[depth].applied()
