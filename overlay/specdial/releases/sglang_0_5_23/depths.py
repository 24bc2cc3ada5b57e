"""A SpecRuntimeState for each depth below the configured one. Depth 0 has one node."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    build_attention_backends,
)
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as runners
from sglang.srt.runtime_context import get_context, get_exec, get_spec
from sglang.srt.speculative import eagle_draft_extend_cuda_graph_runner, eagle_worker_v2
from sglang.srt.speculative.frozen_kv_mtp_cuda_graph_runner import FrozenKVMTPCudaGraphRunner

from specdial.releases.sglang_0_5_23 import cutting, lora
from specdial.releases.sglang_0_5_23.bounds import HostBounds
from specdial.releases.sglang_0_5_23.decode import Decoder, can_decode
from specdial.releases.sglang_0_5_23.draft import Draft
from specdial.runtime.graphs.capture import Capture
from specdial.runtime.graphs.plan import GraphPlan
from specdial.runtime.graphs.variant import Variant
from specdial.runtime.upkeep.choice import Extend
from specdial.runtime.upkeep.fill_graphs import Pass
from specdial.wrapping import swapped, wrap


class GraphSizes:
    """Narrows the batch sizes only while a runner is built. SGLang sizes other buffers from the
    same list, and those must hold the largest off step."""

    scratch_rows: int | None = None  # the most requests that a hybrid can verify

    def __init__(self, capture: Capture) -> None:
        self.config = get_exec().graph.cuda_graph_config.decode
        self.capture = capture
        self.enabled = bool(capture.plan.sizes)
        self.capturing: list[int] | None = None  # in place of the full depth's
        if self.enabled:
            for runner in ("Decode", "EAGLEDraft", "EAGLEDraftExtend"):
                self.narrow(getattr(eagle_worker_v2, f"{runner}CudaGraphRunner"))
            self.narrow(FrozenKVMTPCudaGraphRunner)
            wrap(ModelRunner, "max_decode_logits_rows", self._logits_rows)

    @property
    def plan(self) -> GraphPlan:
        return self.capture.plan

    def narrow(self, runner: type) -> None:
        wrap(runner, "__init__", self._narrow)

    def _narrow(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        with swapped(self.config, bs=self.capturing or self.plan.at(self.plan.full_depth)):
            return stock(*args, **kwargs)

    def share_the_draft(self) -> None:
        """A block draft has one set of graphs, for all depths. Its logits stay inside them."""

        def init(stock: Any, graphs: Any, runner: Any, *args: Any, **kwargs: Any) -> None:
            sizes = self.plan.block_sizes if runner.is_draft_worker else self.capturing
            with swapped(self, capturing=sizes):
                stock(graphs, runner, *args, **kwargs)

        def rows(stock: Any, graphs: Any, tokens: int) -> int:
            runner, wanted = graphs.model_runner, int(stock(graphs, tokens))
            held = runner.graph_shared_output.max_rows
            return min(wanted, held) if runner.is_draft_worker else wanted

        if self.enabled:
            wrap(runners.DecodeCudaGraphRunner, "__init__", init)
            wrap(runners.DecodeCudaGraphRunner, "_next_token_logits_buffer_capacity_rows", rows)

    def _logits_rows(self, stock: Any, runner: Any) -> int:
        """Every graph writes into one buffer."""
        plan = replace(self.plan, cap=runner.req_to_token_pool.size)
        rows = [plan.captured(plan.at(depth))[-1] * width for depth, width in plan.widths.items()]
        # SGLang would give the full depth's largest batch the width of the widest depth.
        own = {"max_speculative_num_draft_tokens": plan.widths[plan.full_depth]}
        with get_spec().override(**own) if plan.wide else contextlib.nullcontext():
            return int(max(self._narrow(stock, runner), *rows))


class BaseDepths(ABC):
    """A depth holds only during its step, so the scheduler always allocates for the full one."""

    decoder: Decoder | None = None  # None where an off step is a one-node verify

    def __init__(self, worker: Any, draft: Any, sizes: GraphSizes) -> None:
        self.worker = worker
        self.draft = draft
        self.widths = sizes.plan.widths
        self.sizes = sizes
        self.target = worker.target_worker.model_runner
        self.topk = getattr(worker, "topk", 1)  # a block is a chain
        self.full_depth = sizes.plan.full_depth
        self.bounds = HostBounds()
        self.variants = {depth: Variant() for depth in self.widths}
        if sizes.capture.setup.lower_depths:
            sizes.capture.build(self._build_one, self._release, self._give_up_decoding)
        wrap(self.target, "init_decode_cuda_graph", self._rebuild)

    def _rebuild(self, stock: Any) -> None:
        """A weight update can ask for the graphs to be captured again."""
        built = [depth for depth in self.sizes.capture.order if self.variants[depth].changes]
        for depth in built:
            self._release(depth)
        stock()
        for depth in built:
            self._build_one(depth)

    def _release(self, depth: int) -> None:
        """A runner and its graphs refer to each other, and the collector skips a frozen heap."""
        torch.get_device_module(self.target.device).synchronize()
        for runner in self.variants[depth].values("cuda_graph_runner"):
            for each in getattr(runner, "runners", [runner]):  # A layered draft's has several.
                each.backend.cleanup()
        self.variants[depth] = Variant()

    @torch.no_grad()
    def _build_one(self, depth: int) -> None:
        with self.variants[depth].recording(*lora.owners(self.target)):
            self._record(depth)
        self.variants[depth].changes[:0] = self.config_of(depth).changes

    def config_of(self, depth: int) -> Variant:
        """What `_config` does, at a fraction of its cost for a step."""
        spec, values, config = get_spec(), self._shape(depth), Variant()
        config.changes = [(vars(spec), values), (spec._fields, values)]
        return config

    @abstractmethod
    def _record(self, depth: int) -> None:
        """Builds what this depth needs, and puts it in its variant."""

    def stop_decoding(self) -> bool:
        """Off steps become one-node verifies, if those can take every batch."""
        if stops := self._give_up_decoding():
            self.build_off_again()
        return stops

    def _give_up_decoding(self) -> bool:
        rows = self.sizes.scratch_rows
        if self.decoder is None or (rows and rows < self.target.req_to_token_pool.size):
            return False
        self.decoder = None
        return True

    def build_off_again(self) -> None:
        if self.variants[0].changes:  # a prefill server has built nothing
            self._release(0)
            self._build_one(0)

    def _for_target(self, depth: int, make: Any) -> Any:
        """What it makes for a decode step is a plain server's."""
        return self.decoder.building()(make) if self.decoder and not depth else make

    def _capturing(self, depth: int) -> Any:
        return swapped(self.sizes, capturing=self.sizes.plan.at(depth))

    def target_backend(self, init_new_workspace: bool = False) -> Any:
        """As at start-up, which keeps the two-batch wrapper and shares the workspace."""
        backend = build_attention_backends(model_runner=self.target).attn_backend
        self.bounds.supply(backend)
        return backend

    def _build_target(self, depth: int) -> None:
        """Gives the target this depth's backend and graphs, for a recording to note."""
        target = self.target
        target.attn_backend = self._for_target(depth, self.target_backend)()
        if self.sizes.enabled:
            make = self._for_target(depth, eagle_worker_v2.DecodeCudaGraphRunner)
            target.decode_cuda_graph_runner = make(
                target,
                attn_backend=target.attn_backend,
                speculative_num_steps=depth,
                speculative_num_draft_tokens=self.widths[depth],
            )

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

    @property
    def built(self) -> list[Variant]:
        return list(self.variants.values())

    @property
    def stock_owners(self) -> tuple[Any, ...]:
        return self.target, self.draft.runner, self.draft.worker

    def at(self, depth: int) -> Variant:
        return self.variants[depth]


@contextlib.contextmanager
def _without_draft_steps() -> Iterator[None]:
    """For a depth that only lookup reaches. The draft extends at it, and drafts at another."""
    with (
        swapped(eagle_worker_v2.DraftBackendFactory, create_decode_backend=lambda _: None),
        swapped(eagle_worker_v2, EAGLEDraftCudaGraphRunner=lambda _: None),
    ):
        yield


class Depths(BaseDepths):
    draft: Draft

    def __init__(self, worker: Any, draft: Draft, sizes: GraphSizes) -> None:
        self.decoder = Decoder(worker, draft) if can_decode(worker, draft) else None
        self.built_for = draft.choice.extend  # The upkeep is not chosen until graphs exist.
        super().__init__(worker, draft, sizes)
        self._note_decoding()

    def _note_decoding(self) -> None:
        """An off step swaps only the target's side, unless the draft runs an extend."""
        extends = self.built_for is not Extend.NONE
        of_target = self.variants[0].part(self.target, *lora.owners(self.target))
        self.decoding = self.variants[0] if extends else of_target

    def follow_upkeep(self) -> None:
        """A draft whose fill has failed a check needs other graphs for its off steps."""
        if self.draft.upkeep.extend is not self.built_for:
            self.built_for = self.draft.upkeep.extend
            self.build_off_again()
        self._capture_fill()

    def _rebuild(self, stock: Any) -> None:
        super()._rebuild(stock)
        self._note_decoding()
        self._capture_fill()

    def _capture_fill(self) -> None:
        if self.sizes.enabled and self.variants[0].changes:
            largest = min(self.sizes.plan.at(0)[-1], self.target.req_to_token_pool.size)
            self.draft.capture_fill(largest, self._record_passes)

    def _record_passes(self, passes: Sequence[Pass]) -> list[Pass]:
        """With a backend like the target's, so that it shares SGLang's pool and memory saver."""
        backend = runners.resolve_decode_backend(self.target.decode_cuda_graph_runner)
        with (
            runners.model_capture_mode(),
            runners.graph_capture() as context,
            backend.capture_session(context.stream),
        ):
            keys = [runners.ShapeKey(size=index) for index in range(len(passes))]
            for key, run in zip(keys, passes, strict=True):
                backend.capture_one(key, run)
        return [backend._graphs[key].replay for key in keys]

    def build_off_again(self) -> None:
        super().build_off_again()
        self._note_decoding()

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
            if not depth and getattr(worker, "_post_verify_graphs", None):
                # They are kept for few batch sizes, and off steps would use those up.
                worker._post_verify_graphs = None

    @contextlib.contextmanager
    def _for_resumes(self) -> Iterator[None]:
        """A parked request has the fill's features in place of the target's states."""
        with (
            swapped(self.sizes, capturing=self.sizes.plan.resume_sizes),
            swapped(
                eagle_draft_extend_cuda_graph_runner,
                get_draft_input_from_target_hidden_dim=lambda _: self.draft.no_features().shape[1],
            ),
        ):
            yield

    def _state(self, depth: int) -> Any:
        drafter = self.draft.worker
        capture_draft = drafter._capture_cuda_graphs

        def capture_draft_as_it_runs() -> None:
            scope: Any = contextlib.nullcontext()
            if not depth and self.built_for is Extend.CUT:
                scope = cutting.capturing(drafter.draft_runner.model)
            elif not depth and self.built_for is Extend.NONE:
                scope = self._for_resumes()
            with (
                get_spec().override(speculative_eagle_topk=drafter.topk),
                scope,
            ):
                capture_draft()

        graph_runner = self._for_target(depth, eagle_worker_v2.DecodeCudaGraphRunner)
        with (
            self.draft.build_context(),
            get_spec().override(speculative_eagle_topk=self._topk(depth)),
            self._capturing(depth),
            _without_draft_steps() if depth > self.full_depth else contextlib.nullcontext(),
            swapped(drafter, _capture_cuda_graphs=capture_draft_as_it_runs),
            swapped(
                self.target, _get_attention_backend=self._for_target(depth, self.target_backend)
            ),
            swapped(eagle_worker_v2, DecodeCudaGraphRunner=graph_runner),
        ):
            return self.worker.build_adaptive_runtime_state(depth, self.widths[depth])
