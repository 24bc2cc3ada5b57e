"""Runs the scheduler's start-up. Only what needs a kernel, a socket or real weights is left out."""

import gc
import logging
import pickle
import traceback
from unittest import mock

from sglang.srt.eplb import expert_location
from sglang.srt.layers.logits_processor import prebuild_logits_gatherers
from sglang.srt.managers import scheduler
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.mem_cache.memory_pool import KVCache, MambaPool
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import flashinfer_autotune
from sglang.srt.model_executor.runner.base_runner import BaseRunner
from sglang.srt.model_executor.runner_backend.breakable_cuda_graph_backend import (
    BreakableCudaGraphBackend,
)
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.model_loader import loader
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import prepare_server_args
from sglang.srt.speculative.dflash_aux_graph_runner import DFlashAuxGraphRunner
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2

from specdial import hooks
from specdial.cpu.platform import do_nothing
from specdial.releases import startup
from specdial.releases.common import forecast
from specdial.releases.sglang_0_5_23 import launch
from specdial.runtime.upkeep import coverage
from specdial.wrapping import replace, swapped, wrap
from support.counting import answers, ranks
from support.counting.kernels import Idle
from support.counting.memory import TALLY, Hollow, uncounted
from support.counting.result import HELD, POOL, TARGET, WEIGHTS, Count, Forecast

DRY = ["--device", "cuda", "--load-format", "dummy", "--skip-tokenizer-init"]
NOTHING = pickle.dumps(do_nothing)


def foresee(flags):
    """As `doctor --gpu` does. This process pretends that GPU already."""
    preview = launch.preview([*flags, *DRY])
    cost = forecast.graph_cost(preview)
    graphs = sum(map(len, cost.sizes.values()))
    return Forecast(cost.plan.cap, cost.memory.total, cost.kv_tokens, graphs, cost.kv_share)


def start(flags, before=NOTHING, after=NOTHING):
    """`before` and `after` come pickled, so that only this fork imports their modules."""
    result = Count()
    logging.basicConfig(level=logging.INFO, format="%(message)s", force=True)
    ranks.install()
    answers.install()
    _leave_out()
    _tell_parts_apart()
    _count_graphs(result.graphs)
    _note_reserve(result)
    try:
        pickle.loads(before)()
        args = prepare_server_args([*flags, *DRY])
        args.resolve_once()
        dp_rank = 0 if launch.launch.attention_ranks(launch.resolving_view(args)) > 1 else None
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=dp_rank, gpu_id=0))
        args.check_server_args()
        with Hollow():
            started = scheduler.Scheduler(args, mock.MagicMock(nccl_port=0))
        result.cap, result.kv_tokens = started.max_running_requests, started.max_total_num_tokens
        gc.collect()
        result.sites = +TALLY.sites
        with Hollow():
            result.seen = pickle.loads(after)(started)
    except Exception as error:
        traceback.print_exc()
        result.error = f"{type(error).__name__}: {error}"
        result.sites = +TALLY.sites
    return result


def _leave_out():
    replace(
        scheduler,
        SchedulerIpcChannels=mock.MagicMock(),
        create_load_snapshot_writer=do_nothing,
        create_scheduler_watchdog=Idle,
    )
    replace(
        gc, unfreeze=do_nothing, freeze=do_nothing
    )  # or each capture walks all that is imported
    wrap(expert_location, "_compute_logical_to_all_physical_map", uncounted)
    replace(loader, initialize_dummy_weights=do_nothing)
    replace(BaseRunner, _warmup=_first_use)
    replace(
        flashinfer_autotune,
        run_flashinfer_autotune_forward=do_nothing,
        uses_flashinfer_managed_autotune_cache=lambda: False,
    )
    for owner in (ModelRunner, DFlashWorkerV2):
        replace(owner, prewarm_sampling=do_nothing)
    # These compare the results of forward passes. They are taken to pass.
    replace(coverage, check=do_nothing)
    replace(startup.Attachment, self_check=do_nothing)


def _first_use(graphs):
    """What the first forward pass would make."""
    runner = graphs.model_runner
    prebuild_logits_gatherers(runner.model, dtype=runner.dtype)


def _tell_parts_apart():
    def during(part_of):
        def run(stock, *args, **kwargs):
            with swapped(TALLY, part_of=part_of):
                return stock(*args, **kwargs)

        return run

    wrap(ModelRunner, "load_model", during(lambda frame: WEIGHTS))
    wrap(scheduler.Scheduler, "init_memory_pools", during(_pool_or_held))


def _pool_or_held(frame):
    """The table of requests is made with the pools, but SGLang does not charge it to them."""
    for each, _ in traceback.walk_stack(frame):
        builds = each.f_code.co_name == "__init__" and each.f_locals.get("self")
        if isinstance(builds, KVCache | MambaPool):
            return POOL
    return HELD


def _count_graphs(graphs):
    """Each size's batch and attention metadata are made as ever. Only the pass is skipped."""

    def remember(stock, backend, runner, *args, **kwargs):
        backend.kind = type(runner).__name__.removesuffix("CudaGraphRunner")
        if backend.kind == "Decode":
            backend.kind = "BlockDraft" if runner.model_runner.is_draft_worker else TARGET
        stock(backend, runner, *args, **kwargs)

    def capture_one(backend, key, run, capture_inputs=None, post_warmup_hook=None):
        graphs["Fill" if run.__module__.startswith("specdial") else backend.kind] += 1
        backend._graphs[key], backend._outputs[key] = Idle(), None
        backend._capture_inputs[key] = capture_inputs

    for backend in (FullCudaGraphBackend, BreakableCudaGraphBackend):
        wrap(backend, "__init__", remember)
        replace(backend, capture_one=capture_one)

    def capture_appends(stock, runner):
        stock(runner)
        graphs["BlockAppend"] += len(runner.graphs)

    replace(DFlashAuxGraphRunner, _run=do_nothing)
    wrap(DFlashAuxGraphRunner, "capture", capture_appends)


def _note_reserve(result):
    """It is what SGLang would give the pool, less what the pool is given."""

    offered = []

    def stocks(stock, *args):
        offered.append(stock(*args))
        return offered[-1]

    def ours(stock, *args):
        given = stock(*args)
        result.reserve = offered[-1] - given
        return given

    def prepare(stock, *args):
        wrap(KVCacheConfigurator, "_profile_available_bytes", stocks)
        attachment = stock(*args)
        wrap(KVCacheConfigurator, "_profile_available_bytes", ours)
        return attachment

    wrap(hooks, "prepare", prepare)
