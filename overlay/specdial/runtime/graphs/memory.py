"""The memory that our flags need beyond stock speculation's, from what SGLang allocates.

It has to be known before the KV pool is sized, which is before any of it can be allocated.
Activations are left out: all graphs share one pool, and SGLang's own reserve covers the largest.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from specdial.runtime.graphs.backend_memory import (
    Model,
    Role,
    Runner,
    buffers,
    tables,
    verify_scratch,
)
from specdial.runtime.graphs.plan import GraphPlan

# Not measured: about 16 kernels in a layer, at 8 KiB each in an instantiated graph.
EXECUTABLE_FOR_A_LAYER = 128 << 10
EACH_INPUT = 80  # bytes of a token's id, positions and slot in a runner
# Whose tables they are. These and the extends take turns within a step, so they share none.
TARGET, PROPOSAL = "target", "proposal"
LORA_KERNELS = 1.5  # times as many in a layer: two for each of its four projections


class Lora(NamedTuple):
    """What LoRA adds for the target's graphs."""

    depth_bytes: int = 0  # that each depth takes
    token_bytes: int = 0  # and each token of its largest graph
    slab_bytes: int = 0  # of each token of the largest graph of all, in the experts' scratch
    graphs: int = 1  # for each size. The base model may have its own.


NO_LORA = Lora()


@dataclass(frozen=True)
class Setup:
    target: Model
    draft: Model | None
    topk: int = 1
    taps: int = 3  # the target's states that each token hands to the draft
    request_bytes: int = 0  # that each request of the cap takes, beside its row of slots
    draft_logit_bytes: int = 0  # of one token's logits inside a block draft's graph
    decodes_off: bool = True  # or else an off step is a one-node verify
    kept_warm: bool = False  # or filled by a cut extend: an off step then has its graphs
    extend_graphs: bool = True
    spare_backend: bool = False  # each depth has one more for the draft, which takes no graphs
    one_worker: bool = True  # the later generation of SGLang
    lower_depths: bool = True  # a prefill server builds none
    shares_tables: bool = True  # between depths
    pads: bool = True  # whether a batch can take the graph of a larger one
    on_gpu: bool = True
    draft_probabilities: bool = False  # as rejection sampling keeps them, for each draft token
    drafts_a_block: bool = False  # in one pass, whose graphs all depths share
    shares_kv: bool = False  # the draft reads the target's KV, so it has no extend
    lora: Lora = NO_LORA
    draft_layers: int = 0  # of a draft that has one for each guess, and so only extends
    front_tokens: int = 0  # the earlier rows that such a draft redoes in each extend


class Estimate(NamedTuple):
    """In bytes, on each rank."""

    tensors: int  # that are allocated outside any graph
    in_graphs: int  # their outputs and executables
    buffers: int  # the part of `tensors` that the backends of the depths below the full one add
    by_depth: dict[int, int]  # what building each of those depths takes, shared tables aside
    graphs: int  # how many there are, at all depths

    @property
    def total(self) -> int:
        return max(self.tensors + self.in_graphs, 0)


def estimate(plan: GraphPlan, setup: Setup) -> Estimate:
    built = plan.widths if setup.lower_depths else [plan.full_depth]
    depths = {depth: list(_runners(plan, setup, depth)) for depth in built}
    ours = [runner for runners in depths.values() for runner in runners]
    stock = list(_runners(plan.as_stock(), setup, plan.stock.depth))
    tensors = _tensors(ours, plan.cap, setup) + text_bytes(plan)
    tensors -= _tensors(stock, plan.stock.cap, replace(setup, shares_tables=False))
    in_graphs = sum(_in_graphs(runner, setup) for runner in ours)
    in_graphs -= sum(_in_graphs(runner, setup) for runner in stock)
    if setup.on_gpu:
        in_graphs += max(map(verify_scratch, ours)) - max(map(verify_scratch, stock))

    in_graphs = max(in_graphs, 0)  # nothing has checked these sizes, so no saving is counted on
    full = depths.pop(plan.full_depth)
    added = sum(_backend(runner, plan.cap, setup) for each in depths.values() for runner in each)
    held = _shared(full, setup)
    added += sum(size for key, size in _shared(ours, setup).items() if key not in held)
    by_depth = {
        depth: sum(_own(runner, plan.cap, setup) + _in_graphs(runner, setup) for runner in runners)
        for depth, runners in depths.items()
    }
    return Estimate(tensors, in_graphs, added, by_depth, sum(len(each.sizes) for each in ours))


def extending(layer: int) -> str:
    """The owner of the tables of a draft's extend."""
    return f"extend {layer}"


def text_bytes(plan: GraphPlan) -> int:
    """Of lookup's table."""
    return 4 * math.prod(plan.texts)


def shared_tables(plan: GraphPlan, setup: Setup, context: int) -> dict[tuple[str, str], int]:
    """The bytes of each table that all depths share, by its owner and its kind.

    `context` is the real width of a request's slots, which the `setup` only foresees.
    """
    runners = (each for depth in plan.widths for each in _runners(plan, setup, depth))
    exact = (each._replace(model=replace(each.model, context=context)) for each in runners)
    return _shared(exact, setup)


def _shared(runners: Iterable[Runner], setup: Setup) -> dict[tuple[str, str], int]:
    sizes: dict[tuple[str, str], int] = {}
    for runner in runners if setup.shares_tables else ():
        owner = PROPOSAL if runner.drafts else TARGET
        for kind, size, _ in tables(runner):
            key = extending(runner.layer) if runner.role is Role.DRAFT_EXTEND else owner, kind
            sizes[key] = max(sizes.get(key, 0), size)
    return sizes


def _runners(plan: GraphPlan, setup: Setup, depth: int) -> Iterator[Runner]:
    """The target's comes first."""
    target = functools.partial(Runner, setup.target, one_worker=setup.one_worker)
    width = plan.widths[depth]
    sizes = plan.captured(plan.at(depth), width)
    topk = setup.topk if depth or not setup.one_worker else 1
    if not depth and setup.decodes_off:
        yield target(Role.DECODE, sizes, 1)
    else:
        yield target(Role.VERIFY, sizes, width, topk)
        if setup.target.decode_backend != setup.target.verify_backend:  # SGLang prepares both
            yield target(Role.DECODE, sizes, width)
    if setup.draft is None:
        return
    draft = functools.partial(Runner, drafts=True, one_worker=setup.one_worker)
    if setup.drafts_a_block:
        if depth == plan.full_depth:
            yield draft(setup.draft, Role.VERIFY, plan.captured(plan.block_sizes), width)
        return
    if setup.shares_kv:
        if depth:  # one backend and one graph serve all its passes, which are plain decode steps
            passes = replace(setup.draft, layers=setup.draft.layers * depth)
            yield draft(passes, Role.DECODE, sizes, topk)
        return
    if setup.draft_layers:
        for layer in range(setup.draft_layers):
            yield draft(
                setup.draft, Role.DRAFT_EXTEND, sizes, width + setup.front_tokens, layer=layer
            )
        return
    if depth > 1 and depth not in plan.wide:
        yield draft(setup.draft, Role.DRAFT_STEPS, sizes, topk, topk, depth)
    if not depth and not setup.kept_warm:
        sizes = plan.captured(plan.resume_sizes)
    extended = width if setup.one_worker else depth + 1
    yield draft(setup.draft, Role.DRAFT_EXTEND, sizes * setup.extend_graphs, extended, topk)
    if setup.spare_backend:
        yield draft(setup.draft, Role.DRAFT_EXTEND, [], extended, topk)


def _tensors(runners: list[Runner], cap: int, setup: Setup) -> int:
    needed = sum(_own(runner, cap, setup) for runner in runners)
    needed += sum(_shared(runners, setup).values())
    needed += cap * (setup.target.context * 4 + setup.request_bytes)
    rows = max(runner.tokens for runner in runners if not runner.drafts)
    needed += rows * setup.lora.slab_bytes
    if setup.one_worker:  # all graphs write their logits into one buffer for each vocabulary
        needed += rows * 4 * sum({runner.model.vocabulary for runner in runners})
    return needed


def _backend(runner: Runner, cap: int, setup: Setup) -> int:
    own_tables = () if setup.shares_tables else tables(runner)
    return buffers(runner, cap) + sum(table.size * table.copies for table in own_tables)


def _own(runner: Runner, cap: int, setup: Setup) -> int:
    """Its backend and its inputs."""
    token = EACH_INPUT + runner.model.state_bytes
    tapped = setup.taps * setup.target.state_bytes
    if runner.role is Role.DRAFT_EXTEND:
        token += tapped
    elif setup.drafts_a_block and not runner.drafts:
        token += 2 * tapped  # its own states, and the inputs of the graph that writes the context
    if not setup.one_worker and runner.role is not Role.DRAFT_STEPS:
        token += runner.model.vocabulary * 4
    if setup.draft_layers and runner.drafts and not runner.layer:  # All layers share these logits.
        token += runner.model.vocabulary * 4 * (1 + setup.draft_probabilities * setup.draft_layers)
    return _backend(runner, cap, setup) + runner.tokens * token + _lora(runner, setup)


def _lora(runner: Runner, setup: Setup) -> int:
    if runner.drafts or not runner.sizes:
        return 0
    return setup.lora.depth_bytes + runner.tokens * setup.lora.token_bytes


def _in_graphs(runner: Runner, setup: Setup) -> int:
    """Each graph keeps its hidden states."""
    model, rows = runner.model, sum(runner.sizes) * runner.width
    needed = rows * model.state_bytes * (1 if runner.drafts else setup.taps)
    if setup.draft_probabilities and runner.role is Role.DRAFT_STEPS:
        needed += rows * runner.steps * setup.target.vocabulary * 4
    if setup.drafts_a_block and runner.drafts:
        needed += runner.requests * (runner.width - 1) * setup.draft_logit_bytes
    adapted = setup.lora != NO_LORA and not runner.drafts
    if setup.on_gpu:
        layer = int(EXECUTABLE_FOR_A_LAYER * (LORA_KERNELS if adapted else 1))
        needed += len(runner.sizes) * runner.backends * model.layers * layer
    return needed * (setup.lora.graphs if adapted else 1)
