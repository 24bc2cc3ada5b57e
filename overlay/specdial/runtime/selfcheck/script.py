"""The drafts that the self-check verifies in place of the draft's own.

A real draft seldom guesses made-up text, and some faults show only after an accepted draft.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

Text = tuple[int, ...]


class Script(NamedTuple):
    texts: Sequence[Text]  # for each request, its prompt and as much of its answer as is known
    accepts: Sequence[Sequence[int]]  # how many drafts are right, by decode step and request


class Cue(NamedTuple):
    """One request's part in one step."""

    upcoming: Text  # the tokens that should follow its text so far
    accepts: int


def cues(script: Script, step: int, texts: Sequence[Text]) -> list[Cue]:
    """Step 0 is the prefill. A request whose text has left the script gets no right drafts."""
    counts = script.accepts[step - 1] if step else [0] * len(texts)
    return [
        Cue(whole[len(text) :] if whole[: len(text)] == text else (), accepts)
        for text, whole, accepts in zip(texts, script.texts, counts, strict=True)
    ]


def ordinary_tokens(vocabulary: int) -> range:
    """The ends of a vocabulary hold special tokens, and rows that were never trained."""
    return range(vocabulary // 100, vocabulary // 2)


def depths_of(parents: Sequence[int]) -> list[int]:
    """`parents` has one for each node but the root, which is node 0. Each precedes its child."""
    depths = [0]
    for parent in parents:
        depths.append(depths[parent] + 1)
    return depths


def drafts(cue: Cue, parents: Sequence[int], vocabulary: int) -> list[int]:
    """A token for each node but the root. One branch has the right ones, as far as the cue asks.

    It is the last branch that is long enough, since a tree's first may need no moving in the cache.
    """
    depths, chooser = depths_of(parents), random.Random(hash(cue))
    tokens = chooser.choices(ordinary_tokens(vocabulary), k=len(depths))
    for node, depth in enumerate(depths):
        if cue.upcoming[depth - 1 : depth] == (tokens[node],):
            tokens[node] += 1
    length = min(cue.accepts, len(cue.upcoming), max(depths))
    node = max(each for each, depth in enumerate(depths) if depth == length)
    while node:
        tokens[node] = cue.upcoming[depths[node] - 1]
        node = parents[node - 1]
    return tokens[1:]
