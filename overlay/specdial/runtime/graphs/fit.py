"""Fits the cap on requests and the graphs into a small share of the KV cache."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from specdial.control.reach import Reach, round_sizes
from specdial.control.settings import OWN_DEPTH, STOCK_DEPTH, STOCK_MAX_BATCH
from specdial.runtime.graphs.memory import Setup, estimate, text_bytes
from specdial.runtime.graphs.plan import GraphPlan
from specdial.runtime.graphs.thinning import thinned

KV_KEPT = 0.971  # of stock speculation's KV cache
DEVICE_SHARE = 0.08  # the most that we take, where --max-total-tokens leaves more unused
MOST_GRAPHS = 130  # of the target. Each costs three passes at start-up.
CAP_SHARE = 0.7  # of the memory, so that a high cap leaves some for more graphs
MOST_TOKENS = 2048  # of one step, over all DP ranks
# A verify that samples holds about this many copies of its logits, in this share of spare memory.
LOGIT_COPIES, SPARE_SHARE = 4, 0.5
FAR = (4096, 2048, 1024)  # tokens of each depth's largest graph, if no size need be left out
# Tried next: the tokens of each depth's largest graph, and the graphs of the target.
LADDER = (
    *((416, MOST_GRAPHS), (416, 105), (320, 105), (320, 85), (256, 85), (256, 70)),
    *((0, graphs) for graphs in (70, 62, 55, 48, 42, 36, 31, 26, 22, 0)),
)
TEXT_ROWS = 256  # requests in lookup's table, which take 128 MiB with the longest texts
TEXT_SHARE = 0.003  # of the KV cache, beyond which lookup keeps only the end of a long text
LEAST_TEXT = 2048  # tokens
# Launching a layer's kernels one by one. It is on the high side, so that a step goes without a
# graph only where its own length hides that.
LAYER_LAUNCH_SECONDS = 0.001


class Pool(NamedTuple):
    """What our flags may take their memory from."""

    # The tokens of the KV cache, when this many bytes are taken and a rank has this cap.
    tokens: Callable[[float, int], float]
    stock_tokens: float  # without our flags
    most_bytes: float
    requests: Callable[[int], int] = int  # that a rank can run under this cap, which may be fewer


def most_tokens(spare_bytes: float, vocabulary: int) -> int:
    """Of one step. `spare_bytes` are what SGLang leaves of the device for activations."""
    return int(min(MOST_TOKENS, SPARE_SHARE * spare_bytes / (LOGIT_COPIES * 4 * vocabulary)))


def limited(plan: GraphPlan, ranks: int = 1, tokens: int = MOST_TOKENS) -> GraphPlan:
    """With the largest batch that `auto` may run at each depth. DP `ranks` share the `tokens`."""
    limits: dict[int, float] = {}
    for depth in plan.widths.keys() - {0}:
        least = max(STOCK_MAX_BATCH, plan.stock.cap if depth <= plan.stock.depth else 0)
        if plan.widths[depth] == 2:  # twice an off step, which SGLang's reserve covers
            least = max(least, *plan.sizes)
        if depth in plan.wide:  # No step has more tokens than the draft's deepest would.
            least = min(least, least * (OWN_DEPTH + 1) // plan.widths[depth])
        limits[depth] = max(least, tokens // ranks // plan.widths[depth])
    return replace(plan, auto=True, limits=limits)


def fitted(plan: GraphPlan, setup: Setup, pool: Pool, least_cap: int = 0) -> GraphPlan:
    """Memory goes to the cap first, and then to graphs that reach further and pad less.

    If nothing fits, the result is the smallest plan. Its cap is never below SGLang's own, or
    `least_cap`.
    """

    def rung(cap: int, tokens: int, graphs: int) -> GraphPlan:
        whole = _reaching(replace(plan, cap=cap), tokens)
        return thinned(whole, graphs, setup.drafts_a_block) if setup.pads else whole

    # A hybrid's states may serve most requests under a cap that is no higher than it needs to be.
    caps = sorted({max(cap, plan.stock.cap) for cap in (*round_sizes(2, plan.cap), plan.cap)})
    most_cap = min(max(map(pool.requests, caps)) or plan.cap, plan.cap)
    plan = replace(plan, stock=plan.stock._replace(cap=min(plan.stock.cap, most_cap)))
    least_cap = min(max(least_cap, plan.stock.cap), most_cap)
    plan = _with_shorter_texts(plan, pool, least_cap)
    granted = _asked_for(rung(least_cap, *LADDER[0]), setup)
    given_up = pool.tokens(0, least_cap) - pool.tokens(granted, least_cap)
    least_tokens = KV_KEPT * (pool.stock_tokens - given_up)

    def fits(candidate: GraphPlan, share: float = 1) -> bool:
        taken = max(estimate(candidate, setup).total - granted, 0) / share
        kept = pool.tokens(granted + taken, candidate.cap)
        return taken <= pool.most_bytes and kept >= least_tokens

    lower = [cap for cap in reversed(round_sizes(2, most_cap - 1)) if cap > least_cap]
    smallest = (rung(cap, *LADDER[-1]) for cap in (most_cap, *lower, least_cap))
    cap = _first(smallest, lambda each: fits(each, CAP_SHARE)).cap
    optional = sorted(plan.widths.keys() - {0, plan.stock.depth, plan.full_depth}) * plan.auto
    while optional and not fits(rung(cap, *LADDER[-1])):
        plan = plan.without(optional.pop())
    far = (_reaching(replace(plan, cap=cap), tokens) for tokens in FAR)
    few = (each for each in far if sum(map(len, each.of_target.values())) <= MOST_GRAPHS)
    best = _first(itertools.chain(few, (rung(cap, *each) for each in LADDER)), fits)
    if fits(best) or not setup.pads:
        return best
    # As a last resort, some of the graphs that stock speculation has go too.
    fewest = replace(thinned(replace(best, auto=True), 0, setup.drafts_a_block), auto=best.auto)
    return fewest if fits(fewest) else best


def _with_shorter_texts(plan: GraphPlan, pool: Pool, cap: int) -> GraphPlan:
    while plan.texts[1] >= 2 * LEAST_TEXT:
        taken = text_bytes(plan)
        affordable = pool.tokens(taken, cap) >= (1 - TEXT_SHARE) * pool.tokens(0, cap)
        if affordable and taken <= pool.most_bytes / 4:
            break
        plan = replace(plan, texts=(plan.texts[0], plan.texts[1] // 2))
    return plan


def _first(plans: Iterable[GraphPlan], fits: Callable[[GraphPlan], bool]) -> GraphPlan:
    """The first that fits, or else the last."""
    for plan in plans:
        if fits(plan):
            break
    return plan


def _asked_for(plan: GraphPlan, setup: Setup) -> int:
    """The bytes of speculating above 48 requests, where the operator's own flags demand that."""
    usual = max(STOCK_MAX_BATCH, plan.stock.cap)
    if plan.limits or max(plan.ceilings.values()) <= usual:
        return 0
    ceilings = {depth: min(ceiling, usual) for depth, ceiling in plan.ceilings.items()}
    modest = replace(plan, ceilings=ceilings, cap=min(plan.cap, usual))
    return estimate(plan, setup).total - estimate(modest, setup).total


def _reaching(plan: GraphPlan, tokens: int) -> GraphPlan:
    """Under `auto`, each depth's largest graph gets about this many tokens.

    With none, any depth has no more than the settings need and stock speculation has.
    """
    if not plan.limits:
        least = {depth: max(size, plan.stock.cap) for depth, size in plan.asked.items()}
        return plan if tokens else replace(plan, ceilings={**plan.ceilings, **least})
    return replace(plan, ceilings={depth: _ceiling(plan, depth, tokens) for depth in plan.limits})


def _ceiling(plan: GraphPlan, depth: int, tokens: int) -> float:
    """A batch is padded to its graph's size, so that size must be within the limit too."""
    width, limit, stock = plan.widths[depth], plan.limits[depth], plan.stock
    if depth > STOCK_DEPTH:  # it wins only in small batches, and has a backend for each step
        tokens //= 2
    least = stock.cap if depth == stock.depth else min(stock.cap, STOCK_MAX_BATCH)
    if depth > stock.depth:
        least = least * plan.widths[stock.depth] // width
    most = min(tokens / width, limit)
    fitting = [size for size in plan.sizes if size <= most and size % plan.alignment == 0]
    return max([*fitting, min(least, limit)])


def reach(plan: GraphPlan, layers: int) -> Reach:
    """Beyond SGLang's largest graph an off step has none either, so there the timings decide."""
    graphs = {
        depth: plan.reach(depth) for depth in plan.widths if plan.reach(depth) < plan.reach(0)
    }
    return Reach(plan.limits, graphs, layers * LAYER_LAUNCH_SECONDS, plan.of_target)
