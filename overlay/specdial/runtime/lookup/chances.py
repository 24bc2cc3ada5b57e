"""Keeps sampling exact where a verify reads the chances that the draft gave its guesses.

A guess of lookup's was not drawn, so it must have a chance of 1. Which guesses are lookup's depends
only on the text before them. In each function, `spliced` marks them by request and position.
"""

import torch
from torch import Tensor

IMPOSSIBLE = -1e30  # A logit, at any temperature. With minus infinity a slice could be all NaN.


def probabilities(own: Tensor | None, guesses: Tensor, spliced: Tensor, vocabulary: int) -> Tensor:
    """`own` are the draft's, for its first guesses or for none."""
    whole = guesses.new_zeros((*guesses.shape, vocabulary), dtype=torch.float32)
    if own is not None:
        drafted = own.shape[1]
        torch.mul(own, ~spliced[:, :drafted, None], out=whole[:, :drafted])
    return whole.scatter_add_(2, guesses[..., None], spliced[..., None].float())


def candidates(
    tokens: Tensor, odds: Tensor, guesses: Tensor, spliced: Tensor, vocabulary: int
) -> tuple[Tensor, Tensor]:
    """For a draft that lists some tokens at each position. No token may be listed twice."""
    order = torch.arange(tokens.shape[2], device=tokens.device)
    listed = ((guesses[..., None] + order) % vocabulary).to(tokens.dtype)
    certain = (order == 0).to(odds.dtype)
    return listed.where(spliced[..., None], tokens), certain.where(spliced[..., None], odds)


def edit_logits(logits: Tensor, guesses: Tensor, spliced: Tensor, start: int = 0) -> None:
    """In place. A rank may hold only the slice of the vocabulary that begins at `start`."""
    logits.masked_fill_(spliced[..., None], max(IMPOSSIBLE, torch.finfo(logits.dtype).min))
    columns = guesses[..., None] - start
    held = spliced[..., None] & (columns >= 0) & (columns < logits.shape[2])
    columns = columns.clamp(0, logits.shape[2] - 1)
    logits.scatter_(2, columns, logits.gather(2, columns).masked_fill(held, 0))
