"""Hooks one scheduler's start-up, where that differs from the other generation's."""

from typing import Any

from sglang.srt.distributed.parallel_state import get_world_group
from sglang.srt.layers.dp_attention import get_attention_tp_rank
from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler_dp_attn_mixin import MLPSyncBatchInfo
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.utils import get_available_gpu_memory

from specdial.catalog import methods
from specdial.control.status import Counters
from specdial.releases.common import forecast, reserve
from specdial.releases.common.budget import GraphBudget
from specdial.releases.common.workers import driver_builder
from specdial.releases.sglang_0_5_9 import names, sampling
from specdial.runtime.base import Driver, Group, Sampling, Scheduler, Site
from specdial.runtime.load import SharedLoad
from specdial.wrapping import swapped, wrap


class Wiring:
    def __init__(self, scheduler: Scheduler, budget: GraphBudget, counters: Counters) -> None:
        self.scheduler = scheduler
        self.budget = budget
        self.counters = counters
        self.spec = scheduler.server_args
        self.has_dp_attention: bool = self.spec.enable_dp_attention
        wrap(ModelRunner, "init_memory_pool", self._fit)
        wrap(ModelRunner, names.SIZE_POOL, self._reserve)
        wrap(ModelRunner, "_dummy_run", self._tuning_pass)

    def _fit(self, stock: Any, runner: Any, total_gib: float) -> Any:
        if not runner.is_draft_worker:
            args, world = runner.server_args, get_world_group()
            free_gib = get_available_gpu_memory(
                runner.device, runner.gpu_id, world.world_size > 1, cpu_group=world.cpu_group
            )
            kv_bytes = (free_gib - total_gib * (1 - runner.mem_fraction_static)) * 2**30
            pool = forecast.even_pool(self.budget.preview, kv_bytes)
            args.max_running_requests = self.budget.fit_into(pool)
            if self.budget.plan.sizes:
                args.cuda_graph_bs = self.budget.plan.at(self.budget.plan.full_depth)
        return stock(runner, total_gib)

    def _reserve(self, stock: Any, runner: Any, total_gib: float) -> Any:
        """Takes the graphs' memory out of the KV pool, which is sized before they are captured."""
        if runner.is_draft_worker:
            return stock(runner, total_gib)
        needed = self.budget.cost.memory.total
        share = runner.mem_fraction_static - needed / 2**30 / total_gib
        with swapped(runner, mem_fraction_static=share):
            left = stock(runner, total_gib)
        reserve.require_room(left, needed)
        return left

    def _tuning_pass(self, stock: Any, runner: Any, batch_size: int, **kwargs: Any) -> Any:
        return stock(runner, self.budget.tuning_batch(batch_size), **kwargs)

    def driver(self) -> Driver:
        method = methods.named(self.spec.speculative_algorithm)
        build = driver_builder(method, "sglang_0_5_9", self.scheduler.draft_worker)
        return build(Site(self.scheduler, self.counters, self.budget.capture))

    def sampling(self, chain: bool, width: int) -> Sampling:
        return sampling.attach(self.scheduler, chain, width)

    def share(self, load: SharedLoad) -> None:
        wrap(self.scheduler, "prepare_mlp_sync_batch", load.measure)
        wrap(MLPSyncBatchInfo, "all_gather", load.gather)

    @property
    def group(self) -> Group:
        return self.scheduler.tp_worker.model_runner.tp_group

    @property
    def speaks_for_its_requests(self) -> bool:
        return bool(get_attention_tp_rank() == 0)

    @property
    def dp_rank(self) -> int:
        return int(self.scheduler.dp_rank or 0)

    def answer_update(self, refusal: str | None) -> Any:
        return SetInternalStateReqOutput(not refusal, {"specdial_refusal": refusal})
