"""What a server will get, from its arguments and the models' configs. `doctor` says the same."""

import contextlib
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from sglang.srt.utils import get_device_memory_capacity

from specdial.catalog import methods
from specdial.control.modes import LONGEST_TEXT
from specdial.control.policy import verified_tokens
from specdial.control.settings import STOCK_DEPTH, STOCK_MAX_BATCH, Settings
from specdial.releases.common import dispatch, kv_forecast, launch, lookup_flags, shapes
from specdial.releases.common.preview import Preview
from specdial.runtime.graphs import fit as graph_fit
from specdial.runtime.graphs.backend_memory import MIB
from specdial.runtime.graphs.fit import TEXT_ROWS, Pool
from specdial.runtime.graphs.memory import Estimate, Setup, estimate
from specdial.runtime.graphs.plan import GraphPlan, Stock
from specdial.runtime.upkeep.choice import Facts, choose
from specdial.runtime.upkeep.coverage import attention_ranks

ASSUMED_GIB = 80  # of a device that does not say
ASSUMED_WEIGHTS = 0.5  # of the memory for weights and KV cache, where a checkpoint does not say
KEPT_ON_RELEASE = 1 << 30  # the most bytes that we take under the memory saver, which frees few
KV_DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def facts(preview: Preview) -> Facts:
    args, draft = preview.args, preview.draft
    method = methods.named(args.speculative_algorithm)
    return Facts(
        method,
        preview.target,
        draft,
        draft_backends=preview.backends,
        kv_dtype=None if draft is None else _draft_kv_dtype(args, draft),
        attn_dp_size=attention_ranks(args),
        enable_hierarchical_cache=args.enable_hierarchical_cache,
        disaggregation_mode=args.disaggregation_mode,
        shards_slots=getattr(args, "dcp_size", 1) > 1,
        canary=getattr(args, "kv_canary", "none") != "none",
        layered=launch.is_layered(args),
        verifier=preview.verifier,
    )


def _draft_kv_dtype(args: Any, draft: Any) -> Any:
    named = getattr(args, "speculative_draft_kv_cache_dtype", None) or args.kv_cache_dtype
    if named != "auto":
        return KV_DTYPES.get(named, named)
    return torch.float8_e4m3fn if _has_fp8_cache(draft) else draft.dtype


def _has_fp8_cache(config: Any) -> bool:
    """A ModelOpt checkpoint can ask for one, in either of two forms."""
    if not str(config.quantization).startswith("modelopt"):
        return False
    found = getattr(config.hf_config, "quantization_config", None) or {}
    found = found.get("quantization", found)
    scheme = found.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme or found.get("kv_cache_quant_algo")).upper() == "FP8"


def setup(preview: Preview) -> Setup:
    return shapes.setup(preview, choose(facts(preview)))


def whole_plan(preview: Preview) -> GraphPlan:
    """What the settings ask for, before it is fitted into memory."""
    args, sizes = preview.args, list(preview.graph_sizes)
    settings, shape = launch.read_settings(args), launch.full_shape(args)
    full, ranks = shape[0], attention_ranks(args)
    if not launch.has_lower_depths(args):
        depths = {0, full}
    elif sizes:
        depths = settings.depths(full)
    else:  # without graphs a depth costs little to have, so a live change may ask for any
        depths = set(range(full + 1))
    widths = {depth: verified_tokens(depth, *shape) for depth in sorted(depths)}
    wide, cap = preview.wide_depths, max(args.max_running_requests // ranks, 1)
    stock_depth = STOCK_DEPTH if preview.own_range else full
    plan = GraphPlan(
        sizes,
        widths={**widths, **{depth: depth + 1 for depth in wide}},
        ceilings={**settings.graph_ceilings(full), **dict.fromkeys(wide, settings.graph_ceiling)},
        cap=cap,
        wide=frozenset(wide),
        texts=_texts(preview, settings, cap),
        stock=Stock(
            0 if lookup_flags.is_alone(args) else stock_depth, max(preview.stock_cap // ranks, 1)
        ),
        alignment=launch.alignment(args),
        auto=settings.auto,
        asked={} if settings.auto or settings.max_batch else {full: settings.reach},
    )
    if not (sizes and settings.auto) or settings.max_batch:
        return plan
    spare = device_bytes(args.device) * (1 - args.mem_fraction_static)
    plan = graph_fit.limited(plan, ranks, graph_fit.most_tokens(spare, preview.target.vocab_size))
    limits = {
        depth: min(limit, dispatch.most_requests(args, sizes, plan.widths[depth]))
        for depth, limit in plan.limits.items()
    }
    return replace(plan, limits=limits)


def _texts(preview: Preview, settings: Settings, cap: int) -> tuple[int, int]:
    """The rows and columns of lookup's table. A larger batch than its rows goes without."""
    if not preview.lookup or preview.args.disaggregation_mode == "prefill":
        return 0, 0
    rows = int(min(cap, max(TEXT_ROWS, settings.reach, settings.max_batch or 0)))
    return rows, min(preview.target.context_len, LONGEST_TEXT) + 2 * preview.widest


@functools.cache
def device_bytes(device: str) -> int:
    """In whole GiB, so that the nodes of one server agree."""
    mebibytes = get_device_memory_capacity(device)
    return (round(mebibytes / 1024) if mebibytes else ASSUMED_GIB) << 30


def most_bytes(args: Any) -> float:
    """That our flags may take, however large the KV cache is."""
    most = graph_fit.DEVICE_SHARE * device_bytes(args.device)
    return min(most, KEPT_ON_RELEASE) if args.enable_memory_saver else most


@dataclass(frozen=True)
class GraphCost:
    plan: GraphPlan
    max_running_requests: int  # for all ranks together
    memory: Estimate
    kv_tokens: int  # that the pool loses
    kv_share: float | None  # of stock speculation's tokens that it keeps, if that is known

    @property
    def sizes(self) -> dict[int, list[int]]:
        """Of the target's graphs, by depth."""
        return self.plan.of_target


def fit(preview: Preview, pool: Pool) -> GraphCost:
    """The cap and the graphs that this pool can afford."""
    args, plan, sizes = preview.args, whole_plan(preview), setup(preview)
    settings = launch.read_settings(args)
    least_cap = settings.least_cap if settings.reach >= plan.stock.cap else 0
    if args.max_running_requests == preview.stock_cap:  # it is not ours to lower
        least_cap = plan.cap
    plan = graph_fit.fitted(plan, sizes, pool, least_cap)
    memory = estimate(plan, sizes)
    tokens = pool.tokens(memory.total, plan.cap)
    lost = max(math.ceil(pool.stock_tokens - tokens), 0)
    return GraphCost(plan, _cap(preview, plan), memory, lost, tokens / max(pool.stock_tokens, 1))


def _cap(preview: Preview, plan: GraphPlan) -> int:
    """The one in the arguments, unless the plan gives a rank fewer requests."""
    cap, ranks = int(preview.args.max_running_requests), attention_ranks(preview.args)
    fitted = max(plan.cap * ranks, preview.stock_cap)
    return fitted if fitted // ranks < cap // ranks else cap


def even_pool(preview: Preview, kv_bytes: float) -> Pool:
    args, token_bytes = preview.args, kv_forecast.token_bytes(preview)
    request_bytes = kv_forecast.request_bytes(preview)

    def tokens(taken: float, cap: int) -> float:
        left = max(kv_bytes - taken - cap * request_bytes, 0)
        return min(left // token_bytes, args.max_total_tokens or math.inf)

    stock_cap = max(preview.stock_cap // attention_ranks(args), 1)
    return Pool(tokens, tokens(0, stock_cap), most_bytes(args))


def most_windows(args: Any, target: Any) -> float:
    """The cap for a rank beyond which sliding layers would surely take too much of the KV cache."""
    each = kv_forecast.window_request_bytes(args, target)
    if not each:
        return math.inf
    room = (1 - graph_fit.KV_KEPT) * device_bytes(args.device)
    return float(STOCK_MAX_BATCH // attention_ranks(args) + room // each)


def _hybrid_pool(preview: Preview, available: float) -> Pool:
    """Its states take their share first, and it may be they that limit the requests."""
    assert preview.after_states is not None
    after_states, args = functools.cache(preview.after_states), preview.args

    def tokens(taken: float, cap: int, as_stock: bool = False) -> float:
        left, _ = after_states(available, cap * attention_ranks(args), as_stock)
        return even_pool(preview, left).tokens(taken, cap)

    def requests(cap: int) -> int:
        return min(after_states(available, cap * attention_ranks(args), False)[1], cap)

    stock_tokens = tokens(0, max(preview.stock_cap // attention_ranks(args), 1), as_stock=True)
    return Pool(tokens, stock_tokens, most_bytes(args), requests)


def expected_cost(preview: Preview, weight_bytes: float | None = None) -> GraphCost:
    """Before the weights are loaded. A server fits its plan again once they are."""
    args = preview.args
    mebibytes = get_device_memory_capacity(args.device) if weight_bytes else None
    static = (
        mebibytes * MIB if mebibytes else device_bytes(args.device)
    ) * args.mem_fraction_static
    if weight_bytes and weight_bytes < static:
        if preview.after_states:
            with contextlib.suppress(RuntimeError):  # SGLang finds no room for the states
                return fit(preview, _hybrid_pool(preview, static - weight_bytes))
        elif not kv_forecast.is_hybrid(preview.target):
            return fit(preview, even_pool(preview, static - weight_bytes))
    assumed = even_pool(preview, static * (1 - ASSUMED_WEIGHTS))
    return replace(fit(preview, assumed), kv_share=None)


def graph_cost(preview: Preview) -> GraphCost | None:
    """For `doctor`. None for a server that captures no graphs of ours."""
    if not preview.graph_sizes or preview.args.disaggregation_mode == "prefill":
        return None
    return expected_cost(preview, kv_forecast.weight_bytes(preview))
