"""Attention backends and graphs for each depth below the configured one.

SGLang's graph runner ignores the forward mode, so without its own an off step would be replayed as
a verify.
"""

import copy
from typing import Any

from sglang.srt.model_executor import cuda_graph_runner
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.common.trie import Trie
from specdial.releases.sglang_0_5_9.draft import Draft
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.variant import Variant
from specdial.runtime.upkeep.choice import Extend
from specdial.wrapping import swapped, wrap


class Depths:
    def __init__(self, worker: Any, draft: Draft | Trie, capture: Capture) -> None:
        self.worker = worker
        self.draft = draft
        self.capture = capture
        self.widths = capture.plan.widths
        self.target = worker.target_worker.model_runner
        self.full_depth = max(self.widths)
        self.variants = {depth: Variant() for depth in self.widths}
        if capture.setup.lower_depths:
            capture.build(self._build_one, self._discard)
            wrap(self.target, "init_device_graphs", self._rebuild)

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        stock()
        for depth in self.capture.order:
            self._build_one(depth)

    def _discard(self, depth: int) -> None:
        self.variants[depth] = Variant()
        cuda_graph_runner.is_capture_mode = False  # a capture that fails leaves it set

    def _build_one(self, depth: int) -> None:
        args, plan = self.target.server_args, self.capture.plan
        # In v1 the worker is the draft's worker too.
        workers = {id(each): each for each in (self.worker, self.draft.worker)}.values()
        runners = {self.draft.runner} - {self.target}
        self.variants[depth] = Variant()
        with (
            self.variants[depth].recording(*workers, *runners, args, self.target),
            swapped(args, cuda_graph_bs=plan.at(depth)),
        ):
            if depth:
                for owner in (*workers, args):
                    if getattr(owner, "speculative_num_steps", None):  # n-gram has none
                        owner.speculative_num_steps = depth
                    owner.speculative_num_draft_tokens = self.widths[depth]
                self.draft.build(self.widths[depth])
            view = self._view(depth)
            view.init_attention_backend()
            view.init_device_graphs()
            self.target.attn_backend = view.attn_backend
            self.target.graph_runner = view.graph_runner
        self.target.graph_mem_usage += view.graph_mem_usage
        if not depth and isinstance(self.draft, Draft):
            warm = self.draft.upkeep.extend is Extend.WHOLE
            sizes = plan.at(0) if warm else plan.resume_sizes
            with swapped(args, cuda_graph_bs=sizes):
                self.draft.build_one_token()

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
                enable_return_hidden_states=True,  # fixes the hidden mode; a change would recapture
            )
        return view

    @property
    def built(self) -> list[Variant]:
        draft = self.draft
        return [*self.variants.values(), *([draft.one_token] if isinstance(draft, Draft) else [])]

    @property
    def stock_owners(self) -> tuple[Any, ...]:
        return self.target, self.draft.runner, self.draft.worker

    def at(self, depth: int) -> Variant:
        return self.variants[depth]
