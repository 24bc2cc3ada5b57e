"""A profile behind the graphs, ceilings and switch that a real launch gets by default.

Whatever the profile, memory is that of Llama-3.1-8B with an EAGLE-3 draft on a GPU of 80 GiB, with
FlashAttention and the whole context of 128K. Its tables are the largest of any backend's.
"""

import bisect
import functools
from dataclasses import replace

from specdial.control.modes import LONGEST_TEXT, Lookups, depth_of
from specdial.control.settings import LOOKUP_DEPTHS, OWN_DEPTH, Settings
from specdial.control.switch import Switch
from specdial.runtime.graphs import fit
from specdial.runtime.graphs.backend_memory import Model
from specdial.runtime.graphs.fit import Pool
from specdial.runtime.graphs.memory import Setup, estimate
from specdial.runtime.graphs.plan import GraphPlan, Stock
from specdial.tools.simulation.profiles import Profile
from specdial.tools.simulation.text import Text

# SGLang's sizes under speculation, on a large GPU.
GRAPH_SIZES = [
    *range(1, 9),
    *range(10, 33, 2),
    *range(40, 65, 4),
    *range(72, 257, 8),
    *range(272, 513, 16),
]
DEVICE_BYTES = 80 << 30
TARGET = Model(131072, 128256, 8192, layers=32, decode_backend="fa3", verify_backend="fa3")
KV_TOKENS, KV_TOKEN_BYTES = 420_000, 33 * 4096  # without our graphs
KV_BYTES = KV_TOKENS * KV_TOKEN_BYTES
LAUNCH_SECONDS = 0.016  # of a step without a graph. Assumed: half a millisecond for each layer.
RESUME_SHARE = 0.3  # of the full depth's fixed drafting time
# Assumed of lookup: its launches, and its scan of a token, which makes 0.3 ms at 256 times 128K.
LOOKUP_SECONDS, SCAN_SECONDS = 3e-5, 1e-11
AUTO = Settings(auto=True)


def auto_depth(profile: Profile) -> int:
    """A chain is launched without a depth, so `auto` picks its own range."""
    if profile.drafts_a_block:  # its size is the checkpoint's
        return profile.depth
    return OWN_DEPTH if profile.drafts_a_chain and not profile.measured_depths else profile.depth


def _setup(profile: Profile) -> Setup:
    draft = replace(TARGET, layers=1)
    return Setup(TARGET, draft, topk=profile.topk, drafts_a_block=profile.drafts_a_block)


@functools.cache
def _plan(
    settings: Settings,
    widths: tuple[tuple[int, int], ...],
    stock_depth: int,
    setup: Setup,
    lookup: bool,
) -> GraphPlan:
    full, cap = widths[-1][0], settings.request_cap(GRAPH_SIZES[-1])
    ceilings = settings.graph_ceilings(full)
    plan = GraphPlan(GRAPH_SIZES, dict(widths), ceilings, cap, Stock(stock_depth))
    if lookup:
        wide = [depth for depth in LOOKUP_DEPTHS if depth > full and not setup.drafts_a_block]
        plan = replace(
            plan,
            widths={**plan.widths, **{depth: depth + 1 for depth in wide}},
            ceilings={**ceilings, **dict.fromkeys(wide, settings.graph_ceiling)},
            wide=frozenset(wide),
            texts=(fit.TEXT_ROWS, LONGEST_TEXT),
        )
    if settings.auto:
        plan = fit.limited(plan)
    elif estimate(plan, setup).total > KV_BYTES / 2:
        # Nobody would launch that. A live change gives the threshold without its graphs.
        plan = replace(plan, ceilings=Settings(0).graph_ceilings(full))
    most_bytes = fit.DEVICE_SHARE * DEVICE_BYTES
    pool = Pool(lambda taken, _: KV_TOKENS - taken / KV_TOKEN_BYTES, KV_TOKENS, most_bytes)
    return fit.fitted(plan, setup, pool, settings.least_cap)


class Server:
    def __init__(self, profile: Profile, settings: Settings = AUTO, lookup: bool = True) -> None:
        """`lookup` is false for a launch that turns it off."""
        self.looks_up = lookup and settings.auto and profile.drafts_a_chain
        self.profile = profile
        self.settings = settings
        full = auto_depth(profile) if settings.auto else profile.depth
        widths = {depth: profile.width(depth) for depth in sorted(settings.depths(full))}
        self.plan = _plan(
            settings, tuple(widths.items()), profile.depth, _setup(profile), self.looks_up
        )
        self.widths, self.cap = self.plan.widths, self.plan.cap
        reserve = estimate(self.plan, _setup(profile)).total
        self.kv_tokens = KV_TOKENS - reserve // KV_TOKEN_BYTES
        self.sizes = {depth: self.plan.at(depth) for depth in self.widths}
        # A block starts from the last token alone, so it has nothing to resume.
        resume_share = 0 if profile.drafts_a_block else RESUME_SHARE
        self.resume_seconds = resume_share * profile.drafting / 1000
        self.padded = functools.cache(self._padded)

    def switch(self) -> Switch:
        block, full = self.profile.drafts_a_block, self.plan.full_depth
        depths = self.widths.keys() - {0}
        lookups = Lookups(alone=depths - {full}) if block else Lookups(alone=depths, wider=depths)
        return Switch(
            self.settings,
            self.widths,
            graphs=True,
            reach=fit.reach(self.plan, TARGET.layers),
            drafts_a_block=block,
            lookups=lookups if self.looks_up else None,
            full_depth=full,
        )

    def text(self, seed: int) -> Text:
        return Text(self.profile.repeats, self.looks_up, seed)

    def _padded(self, depth: int, requests: int) -> int:
        """0 where no graph holds the batch."""
        sizes = self.sizes[depth]
        return sizes[bisect.bisect_left(sizes, requests)] if requests <= sizes[-1] else 0

    def seconds(self, mode: int, requests: int, context: float) -> float:
        padded = self.padded(depth_of(mode), requests)
        seconds = self.profile.seconds(mode, requests, context, padded)
        if mode and self.looks_up:
            seconds += LOOKUP_SECONDS + SCAN_SECONDS * requests * context
        return seconds if padded else max(seconds, LAUNCH_SECONDS)


def fixed_seconds(profile: Profile, mode: int, requests: int, context: float) -> float:
    """On a server that has every graph at this depth, whatever memory that takes."""
    index = min(bisect.bisect_left(GRAPH_SIZES, requests), len(GRAPH_SIZES) - 1)
    return profile.seconds(mode, requests, context, GRAPH_SIZES[index])
