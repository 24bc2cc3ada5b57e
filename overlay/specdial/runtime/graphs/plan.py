"""Which batch sizes get graphs at each depth."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from specdial.control.settings import STOCK_MAX_BATCH


def speculative_sizes(sizes: list[int], ceiling: float, alignment: int = 1) -> list[int]:
    """Up to the first size that holds `ceiling` requests.

    SGLang drops the sizes that are not a multiple of `alignment`, so the last one must be.
    """
    holding = (size for size in sizes if size >= ceiling and size % alignment == 0)
    top = min(holding, default=math.inf)
    return [size for size in sizes if size <= top]


class Stock(NamedTuple):
    """What the same launch has without our flags."""

    depth: int
    cap: int = STOCK_MAX_BATCH  # running requests on a rank


@dataclass(frozen=True)
class GraphPlan:
    sizes: list[int]  # SGLang's own list, or none for a server without graphs
    widths: Mapping[int, int]  # the tokens that each depth verifies for a request
    ceilings: Mapping[int, float]  # the largest batch of each depth that has a limit
    cap: int  # running requests on a rank
    stock: Stock
    alignment: int = 1
    auto: bool = False  # which takes the best depth that it has
    # The largest batch that the settings run at a depth, where its ceiling allows for live changes.
    asked: Mapping[int, float] = field(default_factory=dict)
    omitted: frozenset[tuple[int, int]] = frozenset()  # each a depth and a size
    limits: Mapping[int, float] = field(default_factory=dict)  # for `auto`, with or without a graph
    wide: frozenset[int] = frozenset()  # the depths beyond the draft's, which only lookup reaches
    texts: tuple[int, int] = (0, 0)  # the rows and columns of lookup's table

    @property
    def full_depth(self) -> int:
        return max(self.widths.keys() - self.wide)

    def at(self, depth: int) -> list[int]:
        """A new list each time, since some releases add to the one that they are given."""
        ceiling = min(self.ceilings.get(depth, math.inf), self.cap)
        sizes = speculative_sizes(self.sizes, ceiling, self.alignment)
        return [size for size in sizes if (depth, size) not in self.omitted]

    def reach(self, depth: int) -> float:
        return max(self.at(depth), default=math.inf)

    @property
    def resume_sizes(self) -> list[int]:
        """A resume comes before a step at any depth."""
        speculating = (self.at(depth) for depth in self.widths if depth)
        return max(speculating, key=lambda sizes: max(sizes, default=0))

    @property
    def block_sizes(self) -> list[int]:
        """A block draft's pass comes before a verify at any depth."""
        return sorted({*self.at(self.full_depth), *self.resume_sizes})

    def captured(self, sizes: list[int], width: int = 0) -> list[int]:
        """What SGLang leaves of `sizes`. With a `width`, ranks must be able to share the tokens."""
        top = math.ceil(self.cap / self.alignment) * self.alignment
        kept = {min(size, top) for size in sizes}
        return sorted(size for size in kept if size * width % self.alignment == 0)

    @property
    def of_target(self) -> dict[int, list[int]]:
        """The sizes of the target's graphs, by depth."""
        return {depth: self.captured(self.at(depth), width) for depth, width in self.widths.items()}

    def as_stock(self) -> "GraphPlan":
        widths = {self.stock.depth: self.widths[self.stock.depth]}
        return GraphPlan(self.sizes, widths, {}, self.stock.cap, self.stock, self.alignment)

    def up_to(self, depth: int, ceiling: float) -> "GraphPlan":
        return replace(self, ceilings={**self.ceilings, depth: ceiling})

    def without(self, depth: int) -> "GraphPlan":
        widths = {kept: width for kept, width in self.widths.items() if kept != depth}
        ceilings = {kept: size for kept, size in self.ceilings.items() if kept != depth}
        limits = {kept: size for kept, size in self.limits.items() if kept != depth}
        return replace(self, widths=widths, ceilings=ceilings, limits=limits)
