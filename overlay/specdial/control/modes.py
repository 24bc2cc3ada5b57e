"""A mode is a way to run a decode step: the guesses that it verifies, and how many the draft makes.

Lookup makes the others. A mode is a whole number, so that it travels in a plan as a depth does, and
where the draft makes every guess it is that depth.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from specdial.control.settings import STOCK_DEPTH

SKIPPED = 1000  # A mode has this for each guess that the draft leaves to lookup.
LONGEST_MATCH = 24  # tokens
LONGEST_TEXT = 131072  # Of a longer one, lookup reads only the end.
FIRST_TRUST = 4  # A match of this many tokens replaces the draft's guesses, until more is known.


def mode_of(depth: int, drafted: int) -> int:
    return depth + SKIPPED * (depth - drafted)


def depth_of(mode: int) -> int:
    return mode % SKIPPED


def drafted_of(mode: int) -> int:
    return mode % SKIPPED - mode // SKIPPED


def describe(mode: int) -> str:
    """To follow the word "depth"."""
    depth, drafted = depth_of(mode), drafted_of(mode)
    if drafted == depth:
        return str(depth)
    return f"{depth} ({f'{drafted} from the draft' if drafted else 'lookup alone'})"


class Lookups(NamedTuple):
    """What a server's lookup can do."""

    has_draft: bool = True  # Without one, lookup makes the guesses of every depth.
    alone: Collection[int] = ()  # the depths that can do without a pass of the draft
    wider: Collection[int] = ()  # the depths at which the draft can stop early
    requests: float = math.inf  # In a larger batch, lookup guesses nothing.
    span: int = LONGEST_TEXT  # the tokens at the end of a text that it reads
    by_stretch: bool = False  # whether one verify's result may choose the next step's mode

    def modes(self, depths: Collection[int], full_depth: int) -> list[int]:
        """Those beside the draft's own depths. Each needs trials of its own, so there are few."""
        drafted = max(depth for depth in depths if depth <= min(STOCK_DEPTH, full_depth))
        deepest = max(self.alone, default=0)
        # Each of the depths 1, 3, 7 and 15 verifies twice as many tokens as the one before.
        doublings = {depth for depth in depths if (depth + 1).bit_count() == 1} | {deepest}
        alone = [mode_of(depth, 0) for depth in doublings if depth in self.alone]
        wider = [
            mode_of(depth, drafted)
            for depth in doublings | {max(depths)}
            if depth in self.wider and depth > drafted > 0
        ]
        return sorted(mode for mode in (*alone, *wider) if depth_of(mode) in depths)
