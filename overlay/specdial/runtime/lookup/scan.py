"""Finds each request's longest match and splices its continuation in, in plain torch.

Of equally long matches it takes the first from the request's bookmark on, since an edit goes on
copying where it left off. This serves the CPU, and says what `kernel.py` must compute on a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specdial.control.modes import LONGEST_MATCH
from specdial.runtime.lookup.texts import NO_TOKEN

# The columns of a request's notes.
MATCHED, LOOKUPS_FIRST, DRAFTS_FIRST = range(3)
DISTANCES = 1 << 24  # A match's score has its length above this, and its place in a tie below.
COPYING = 4  # A match of so many tokens moves the bookmark.


class Query(NamedTuple):
    """Its tensors have a row for each request, but for the first."""

    bookmarks: Tensor  # for each row of the table, the position that it last copied from
    rows: Tensor  # of the table
    lengths: Tensor  # the position of each root
    roots: Tensor  # the last token of each text, which is not in the table yet
    drafts: Tensor  # the draft's guesses, of which there may be none
    depth: int  # guesses to make
    trust: int  # A match of this length replaces the draft's guesses.
    reach: int  # how many tokens before its root a match may lie
    vocabulary: int


def splice(table: Tensor, query: Query) -> tuple[Tensor, Tensor]:
    """Returns each request's guesses and notes, and writes its root, guesses and bookmark."""
    rows, lengths, roots = (each[:, None].long() for each in query[1:4])
    columns, drafted = table.shape[1], query.drafts.shape[1]

    # Column 0 is the root, and column n the token n places before it.
    back = torch.arange(query.reach + LONGEST_MATCH, device=table.device)
    text = table.view(-1).take(rows * columns + (lengths - back) % columns)
    text.masked_fill_(back > lengths.clamp(max=query.reach), NO_TOKEN)
    text[:, :1] = roots
    windows = text.unfold(1, LONGEST_MATCH, 1)
    ends = windows[:, :1]
    ends = ends.masked_fill(ends == NO_TOKEN, NO_TOKEN - 1)  # A missing token matches nothing.
    unmatched = (LONGEST_MATCH - back[:LONGEST_MATCH]).to(torch.uint8)
    matched = LONGEST_MATCH - ((windows[:, 1:] != ends) * unmatched).amax(2)
    sources, bookmarks = lengths - back[: matched.shape[1]], query.bookmarks[rows]
    scores = (matched.long() * DISTANCES).sub_((sources - bookmarks) & (DISTANCES - 1))
    best = scores.argmax(1, keepdim=True)
    matched = matched.gather(1, best)
    best *= matched > 0  # With no match, the root repeats.
    query.bookmarks[rows] = torch.where(matched >= COPYING, lengths - best, bookmarks).int()

    # A continuation that runs into the root starts again, as the text would.
    steps = torch.arange(query.depth, device=table.device)
    found = text.gather(1, best - steps % (best + 1)).long()
    # The placeholders of an image are no tokens.
    guesses = torch.where((found >= 0) & (found < query.vocabulary), found, roots)
    drafts_first = query.drafts[:, :1] if drafted else torch.full_like(roots, NO_TOKEN)
    notes = torch.cat([matched, guesses[:, :1], drafts_first], 1)
    if drafted:
        guesses[:, :drafted] = torch.where(
            matched >= query.trust, guesses[:, :drafted], query.drafts
        )

    positions = lengths + torch.arange(query.depth + 1, device=table.device)
    table[rows, positions % columns] = torch.cat([roots, guesses], 1).int()
    return guesses, notes
