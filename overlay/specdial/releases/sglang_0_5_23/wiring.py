"""Hooks one scheduler's start-up, where that differs from the other generation's."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler_components import batch_result_processor, dp_attn
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.runtime_context import get_context, get_exec, get_parallel, get_schedule, get_spec
from sglang.srt.speculative import eagle_worker_v2

from specdial.catalog import features, methods
from specdial.control.status import Counters
from specdial.errors import SpecdialError
from specdial.releases.common import forecast, lookup_flags, reserve
from specdial.releases.common.budget import GraphBudget
from specdial.releases.common.launch import is_layered, read_settings
from specdial.releases.common.workers import driver_builder
from specdial.releases.sglang_0_5_23 import lora, names, pool, recurrent, sampling, stock_limits
from specdial.releases.sglang_0_5_23.bounds import mrope_by_offsets
from specdial.releases.sglang_0_5_23.depths import GraphSizes
from specdial.releases.sglang_0_5_23.driver import CaptureSite
from specdial.releases.sglang_0_5_23.facts import has_plain_cap
from specdial.releases.sglang_0_5_23.launch import scratch_follows_speculation
from specdial.releases.sglang_0_5_23.stage import StageDriver
from specdial.releases.sglang_0_5_23.tables import SharedTables
from specdial.runtime.base import Driver, Group, Sampling, Scheduler
from specdial.runtime.load import SharedLoad
from specdial.runtime.upkeep.choice import choose
from specdial.wrapping import replace, swapped, wrap


class Wiring:
    def __init__(self, scheduler: Scheduler, budget: GraphBudget, counters: Counters) -> None:
        self.scheduler = scheduler
        self.budget = budget
        self.counters = counters
        self.preview, self.capture = budget.preview, budget.capture
        self.spec = get_spec()
        self.method = methods.named(self.spec.speculative_algorithm)
        if self.preview.wide_depths:  # SGLang sizes its slots by this, as under its adaptive mode.
            self.spec._set("max_speculative_num_draft_tokens", self.preview.widest)
        self.own_build: Callable[..., Driver] | None = None  # in place of the method's
        if lookup_flags.is_alone(self.spec):
            from specdial.releases.sglang_0_5_23 import lookup_alone  # It imports n-gram's worker.

            lookup_alone.leave_out_the_trie()
            self.own_build = lookup_alone.build
        stock_limits.keep(scheduler.server_args, self.preview.target)
        self.sizes = GraphSizes(self.capture)
        if self.method.drafts_a_block:
            self.sizes.share_the_draft()
        if self.preview.args.enable_lora:
            lora.size_for_depths(self.preview.args, self.capture)
            lora.route_eager_steps_alike()
        self.tables = SharedTables(self.capture)
        if is_layered(self.preview.args):
            from specdial.releases.sglang_0_5_23 import layered  # It imports that worker.

            layered.plan_graphs(self.sizes, self.tables)
        if self.preview.args.pp_size > 1:
            self.own_build = functools.partial(StageDriver, choose(forecast.facts(self.preview)))
        else:
            wrap(KVCacheConfigurator, "_profile_available_bytes", self._reserve)
        wrap(EagerRunner, "_autotune_buffers", self._tuning_buffers)
        if self.preview.target.model_is_mrope:
            wrap(ForwardBatch, "_compute_mrope_positions_decode", mrope_by_offsets)
        self.sizes.scratch_rows = self._size_scratch()
        if features.HYBRID not in features.lacking:
            recurrent.commit_after_every_verify()
        if get_exec().mamba.enable_linear_replayssm_spec:
            recurrent.keep_room_in_rings(budget.widest)
        # As under SGLang's adaptive mode: this Qwen index cannot be shared between runtime states.
        if names.SHARES_QWEN_INDEX:
            replace(eagle_worker_v2, _qsa_index_share_requested=lambda config: False)
        # SGLang may size the KV pool from what is left after this method.
        wrap(scheduler, "init_all_cuda_graphs", self._capture)

    def _size_scratch(self) -> int | None:
        ceiling, plan = read_settings(self.spec).max_batch, self.budget.plan
        if ceiling is None or not scratch_follows_speculation(self.scheduler.server_args):
            return None
        # A batch is padded to a graph's size, or to what the ranks can share.
        padded = math.ceil(ceiling / plan.alignment) * plan.alignment
        rows = max([padded, *plan.resume_sizes])
        from specdial.releases.sglang_0_5_23 import scratch  # it imports the kernels of a hybrid

        scratch.keep_for(rows)
        return rows

    def _reserve(self, stock: Any, configurator: Any, *args: Any) -> int:
        available = functools.partial(stock, configurator, *args)
        with pool.measured_once():
            cap = self.budget.fit_into(pool.of(configurator, available, self.preview))
            if cap != get_schedule().max_running_requests:
                get_context().override("specdial", max_running_requests=cap)
            needed = self.budget.cost.memory.total
            if has_plain_cap(self.scheduler.server_args):
                cap = pool.plain_cap(configurator, available) * get_parallel().attn_dp_size
                get_context().override("specdial", max_running_requests=cap)
            left = int(available()) - needed
        reserve.require_room(left, needed)
        return left

    def _tuning_buffers(self, stock: Any, runner: Any) -> Any:
        requests = self.budget.tuning_batch(runner._eager_max_bs)
        with swapped(runner, _eager_max_bs=min(requests, self.sizes.scratch_rows or requests)):
            return stock(runner)

    def _capture(self, stock: Any) -> None:
        worker = self.scheduler.draft_worker
        build = self.own_build or driver_builder(self.method, "sglang_0_5_23", worker)
        started, full = time.perf_counter(), self.budget.plan.full_depth
        try:
            stock()
        except Exception as error:
            if not self.preview.own_range:
                raise
            raise SpecdialError(
                f"Graphs could not be captured at depth {full}, the deepest that "
                f"auto chose. Set a lower --speculative-num-steps. The cause: {error}"
            ) from error
        if self.capture.setup.lower_depths:
            self.capture.announce(full, time.perf_counter() - started)
        self.captured = build(CaptureSite(self.scheduler, self.counters, self.capture, self.sizes))

    def driver(self) -> Driver:
        every_row = CaptureHiddenMode.FULL  # a prefill's result has, whatever the server's mode is
        replace(batch_result_processor, get_server_return_hidden_states_mode=lambda: every_row)
        return self.captured

    def sampling(self, chain: bool, width: int) -> Sampling:
        return sampling.attach(self.scheduler, chain, width)

    def share(self, load: SharedLoad) -> None:
        wrap(dp_attn.SchedulerDPAttnAdapter, "prepare_mlp_sync_batch", load.measure)
        wrap(dp_attn.MLPSyncBatchInfo, "all_gather", load.gather)

    @property
    def has_dp_attention(self) -> bool:
        return bool(get_parallel().attn_dp_size > 1)

    @property
    def group(self) -> Group:
        return get_parallel().tp_group

    @property
    def speaks_for_its_requests(self) -> bool:
        return bool(get_parallel().attn_tp_rank == 0)

    @property
    def dp_rank(self) -> int:
        """Before 0.5.21 the scheduler keeps its own ranks."""
        ranks = self.scheduler.ps if hasattr(self.scheduler, "ps") else get_parallel()
        return int(ranks.dp_rank or 0)

    def answer_update(self, refusal: str | None) -> Any:
        return SetInternalStateReqOutput(updated=not refusal, specdial_refusal=refusal)
