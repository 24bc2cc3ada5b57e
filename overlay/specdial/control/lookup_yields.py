"""How many tokens lookup adds to a step, and which matches to trust over the draft.

Text alternates between stretches that repeat earlier text, where a trusted match gives the guesses,
and new text, where the draft or a short match does. The share of tokens in each hardly depends on
the mode. So steps in any mode tell what the others would yield.
"""

import bisect
import enum
import math
from collections.abc import Sequence

from specdial.control.modes import FIRST_TRUST, LONGEST_MATCH

# Matches are counted by length, in ranges that begin at these. One of them is the least to trust.
LENGTHS = (1, 2, 3, 4, 6, 8, 12, LONGEST_MATCH)
NEVER = LONGEST_MATCH + 1
RANGE_OF = [bisect.bisect(LENGTHS, length) - 1 for length in range(NEVER)]

# In decode steps. A single request may turn from copying to new text, so the share moves fast.
SHARE_HALF_LIFE = 8
HALF_LIFE = 55
TRUST_HALF_LIFE = 500
MOST_WEIGHT = 600.0  # large batches must not make an estimate too sure to follow the traffic
SAMPLE = 16  # about so many requests of a step are counted, so that a large batch takes no longer
MOVED = 0.1  # a change of the share that is worth planning again for
TOKENS_IN_A_STRETCH = 16  # Tokens come in stretches, so so many count as one observation.


# Of one request in one verify: the tokens at the end of its text that had occurred before, whether
# lookup's first guess was right, verified or not, and whether the draft's was. It is a plain tuple,
# since a step makes one for each request.
Guess = tuple[int, bool, bool]


class Stretch(enum.IntEnum):
    """What the last verify says of the batch's text. A stretch outlasts a few steps."""

    MIXED = 0
    COPYING = 1  # Every request accepted all of a trusted match.
    NEW = 2  # None did.


# The least and the most of the share, in each.
SHARES = {Stretch.MIXED: (0, 1), Stretch.COPYING: (0.8, 1), Stretch.NEW: (0, 0.15)}


def stretch_of(depth: int, trust: int, guesses: Sequence[Guess], accepted: list[int]) -> Stretch:
    copying = (
        count == depth and guess[0] >= trust for guess, count in zip(guesses, accepted, strict=True)
    )
    if next(copying):
        return Stretch.COPYING if all(copying) else Stretch.MIXED
    return Stretch.MIXED if depth in accepted and any(copying) else Stretch.NEW


def drafts_own(
    depth: int, drafted: int, trust: int, guesses: Sequence[Guess] | None, accepted: list[int]
) -> list[int]:
    """For each request that had the draft's guesses, how many of those were accepted."""
    if not drafted:
        return []
    if guesses is None:
        return accepted
    own = [count for guess, count in zip(guesses, accepted, strict=True) if guess[0] < trust]
    return own if drafted == depth else [min(count, drafted) for count in own]


class Counts:
    """Of first guesses and of later ones, each tried only once the one before it was right."""

    def __init__(self) -> None:
        self.first = [0, 0]  # right, and tried
        self.later = [0, 0]

    def add_later(self, accepted: int, depth: int) -> None:
        if accepted:
            self.later[0] += accepted - 1
            self.later[1] += accepted - (accepted == depth)


class LookupTally:
    def __init__(self) -> None:
        self.trusted, self.short = Counts(), Counts()
        self.tokens = [0, 0]  # of requests with a trusted match, and of all
        # By the range of the match's length, in steps that ran the draft.
        self.compared = [0] * len(LENGTHS)
        self.lookup_right = [0] * len(LENGTHS)
        self.draft_right = [0] * len(LENGTHS)

    def parts(self) -> list[list[int]]:
        chains = (self.trusted.first, self.trusted.later, self.short.first, self.short.later)
        return [*chains, self.tokens, self.compared, self.lookup_right, self.draft_right]

    def add(
        self,
        depth: int,
        drafted: int,
        trust: int,
        guesses: Sequence[Guess],
        accepted: Sequence[int],
    ) -> None:
        every = len(accepted) // SAMPLE or 1
        guesses, accepted = guesses[::every], accepted[::every]
        self.tokens[1] += len(accepted) + sum(accepted)
        for (matched, lookup_right, draft_right), count in zip(guesses, accepted, strict=True):
            counts = self.short
            if matched >= trust:
                counts = self.trusted
                self.tokens[0] += 1 + count
            counts.first[0] += lookup_right
            counts.first[1] += 1
            if matched >= trust or not drafted:
                counts.add_later(count, depth)
            if matched and drafted:
                index = RANGE_OF[matched]
                self.compared[index] += 1
                self.lookup_right[index] += lookup_right
                self.draft_right[index] += draft_right


class Chance:
    """A moving average. Its weight is the number of observations that it rests on."""

    def __init__(self, value: float, weight: float = 2.0) -> None:
        self.value, self.weight = value, weight

    def learn(self, right: float, tried: float, kept: float) -> None:
        self.weight = max(1.0, min(self.weight, MOST_WEIGHT) * kept) + tried
        self.value += (right - self.value * tried) / self.weight

    @property
    def capped(self) -> float:
        """No run of right guesses goes on for ever."""
        return min(self.value, 0.99)


def run_length(first: float, later: float, guesses: int) -> float:
    """The expected number of guesses accepted."""
    return first * (1 - later**guesses) / (1 - later)


class Chain:
    def __init__(self, first: float, later: float) -> None:
        self.first, self.later = Chance(first), Chance(later)

    def learn(self, counts: Counts, kept: float) -> None:
        self.first.learn(counts.first[0], counts.first[1], kept)
        self.later.learn(counts.later[0], counts.later[1], kept)

    def tokens(self, depth: int) -> float:
        return 1 + run_length(self.first.capped, self.later.capped, depth)


class LookupYields:
    def __init__(self) -> None:
        self.share = Chance(0.2)  # of tokens that come in steps with a trusted match
        self.trusted, self.short = Chain(0.7, 0.85), Chain(0.15, 0.5)
        self.trust = FIRST_TRUST
        self.lookup_right = [Chance(length / (length + 2.5), 6) for length in LENGTHS]
        self.draft_right = [Chance(0.6, 6) for _ in LENGTHS]
        self.moving = False  # whether the last tally moved the share far

    def chances(self) -> list[Chance]:
        chains = (self.trusted.first, self.trusted.later, self.short.first, self.short.later)
        return [self.share, *chains, *self.lookup_right, *self.draft_right]

    def learn(self, tally: LookupTally, steps: int) -> None:
        before = self.share.value
        copied, tokens = (count / TOKENS_IN_A_STRETCH for count in tally.tokens)
        self.share.learn(copied, tokens, 0.5 ** (steps / SHARE_HALF_LIFE))
        self.moving = abs(self.share.value - before) > MOVED
        self.trusted.learn(tally.trusted, 0.5 ** (steps / HALF_LIFE))
        self.short.learn(tally.short, 0.5 ** (steps / HALF_LIFE))
        if any(tally.compared):
            kept = 0.5 ** (steps / TRUST_HALF_LIFE)
            for index, tried in enumerate(tally.compared):
                self.lookup_right[index].learn(tally.lookup_right[index], tried, kept)
                self.draft_right[index].learn(tally.draft_right[index], tried, kept)

    def share_in(self, stretch: Stretch) -> float:
        """Of the tokens to come, while the batch is in such a stretch."""
        least, most = SHARES[stretch]
        return min(max(self.share.capped, least), most)

    def tokens(self, depth: int, of_the_draft: float | None, share: float) -> float:
        """For each request. `of_the_draft` is what a step yields on new text, if the draft runs."""
        new = self.short.tokens(depth) if of_the_draft is None else of_the_draft
        return 1 / (share / self.trusted.tokens(depth) + (1 - share) / new)

    def choose_trust(self, depth: int, drafted: int, draft_level: float) -> None:
        """For steps of this mode: the length from which lookup gains most over the draft."""
        self.trust, gain, most = NEVER, 0.0, 0.0
        for index in reversed(range(len(LENGTHS))):
            ours, drafts = self.lookup_right[index], self.draft_right[index].capped
            # A match grows with each right guess, and a draft does well where text repeats.
            later = math.sqrt(ours.capped * self.trusted.later.capped)
            lookup = run_length(ours.value, later, depth)
            draft = run_length(drafts, math.sqrt(drafts * draft_level), drafted)
            gain += ours.weight * (lookup - draft)
            if gain > most:
                self.trust, most = LENGTHS[index], gain
