"""What a verify accepts, on text of which a share repeats earlier text. All of it is assumed.

Where text repeats, a request has a long match, and lookup is nearly always right. Elsewhere its
matches are accidents, which mislead. The draft does equally well on both. Requests are in one or
the other independently, so a batch never turns from copying to new text all at once.
"""

import functools

import numpy as np

from specdial.control.hindsight import REQUESTS, WINDOW
from specdial.control.lookup_yields import Guess, LookupTally
from specdial.control.modes import LONGEST_MATCH, depth_of, drafted_of, mode_of

COPIED, ACCIDENT = 0.92, 0.05  # the chance that lookup's next guess is right
LONGER = 0.25  # the chance that an accidental match has one more token
# The chance of each length of an accidental match. Only a true repeat has the longest.
ACCIDENTS = (1 - LONGER) * LONGER ** np.arange(LONGEST_MATCH)
GUESSES = [
    (matched, lookup_right, draft_right)
    for matched in range(LONGEST_MATCH + 1)
    for lookup_right in (False, True)
    for draft_right in (False, True)
]
DRAWN_AHEAD = 2048  # requests, since a call of numpy costs more than a small batch does

Verify = tuple[list[int], list[Guess] | None]  # for each request


def _accepted(first: int, last: int, chance: float) -> float:
    """The expected part of these guesses, if all up to each must be right."""
    return sum(chance**position for position in range(first, last + 1))


@functools.lru_cache(4096)
def _yields(mode: int, trust: int, chance: float) -> tuple[float, float]:
    """The tokens of a verify where text repeats, and where it is new."""
    depth, drafted = depth_of(mode), drafted_of(mode)

    def tokens(trusted: float, lookups: float) -> float:
        mixed = _accepted(1, drafted, chance)
        mixed += chance**drafted * _accepted(drafted + 1, depth, lookups)
        return 1 + trusted * _accepted(1, depth, lookups) + (1 - trusted) * mixed

    return tokens(trust <= LONGEST_MATCH, COPIED), tokens(float(ACCIDENTS[trust:].sum()), ACCIDENT)


class Text:
    def __init__(self, repeats: float, looked_up: bool, seed: int) -> None:
        self.repeats = repeats
        self.looked_up = looked_up
        self.draws = np.random.default_rng(seed)
        self.ahead: dict[tuple[int, int, float], tuple[int, Verify]] = {}

    def tokens(self, mode: int, trust: int, chance: float) -> float:
        """Expected of one request's step. `chance` is that of the draft's next guess."""
        copied, new = _yields(mode, trust if self.looked_up else LONGEST_MATCH + 1, chance)
        return 1 / (self.repeats / copied + (1 - self.repeats) / new)

    def _runs(self, log_chances: np.ndarray) -> np.ndarray:
        """How many guesses in a row are right."""
        return (self.draws.standard_exponential(len(log_chances)) / -log_chances).astype(int)

    def verify(self, mode: int, trust: int, chance: float, log_chances: np.ndarray) -> Verify:
        """Each request has a chance of its own, and `chance` is their mean."""
        depth, drafted, count = depth_of(mode), drafted_of(mode), len(log_chances)
        drafts = np.minimum(self._runs(log_chances), drafted)
        if not self.looked_up:
            return drafts.tolist(), None
        copying = self.repeats * self.tokens(mode, trust, chance) / _yields(mode, trust, chance)[0]
        copies = self.draws.random(count) < copying
        accidents = np.minimum(self.draws.geometric(1 - LONGER, count), LONGEST_MATCH) - 1
        matched = np.where(copies, LONGEST_MATCH, accidents)
        lookups = np.minimum(self._runs(np.log(np.where(copies, COPIED, ACCIDENT))), depth)
        mixed = np.where(drafts < drafted, drafts, np.maximum(lookups, drafted))
        accepted = np.where(matched >= trust, lookups, mixed)
        kinds = 4 * matched + 2 * (lookups > 0) + (drafts > 0)
        return accepted.tolist(), [GUESSES[kind] for kind in kinds.tolist()]

    def verify_alike(self, mode: int, trust: int, chance: float, requests: int) -> Verify:
        """Of requests that share one chance."""
        key = mode, trust, chance
        start, (accepted, guesses) = self.ahead.get(key, (0, ([], None)))
        if start + requests > len(accepted):
            logs = np.full(max(DRAWN_AHEAD, requests), np.log(np.clip(chance, 1e-9, 1 - 1e-9)))
            start, (accepted, guesses) = 0, self.verify(mode, trust, chance, logs)
        end = start + requests
        self.ahead[key] = end, (accepted, guesses)
        return accepted[start:end], guesses and guesses[start:end]

    def replay(self, requests: int, tally: LookupTally, trust: int) -> None:
        """Stands for `control.hindsight`, and reads about as many tokens."""
        depth = WINDOW - 1
        for _ in range(min(requests, REQUESTS)):
            left = WINDOW
            while left > 0:
                accepted, guesses = self.verify_alike(mode_of(depth, 0), trust, 0.5, 1)
                tally.add(depth, 0, trust, guesses or [], accepted)
                left -= 1 + accepted[0]
