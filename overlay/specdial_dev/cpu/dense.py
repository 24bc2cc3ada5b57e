"""One request's attention, written plainly. The stand-ins for GPU kernels share it."""

import torch
from torch import Tensor

from specdial_dev.cpu.contract import require


def visible(queries: int, keys: int, left: int, right: int) -> Tensor | None:
    """A window about each query, where -1 is no limit. The last query lies at the last key."""
    if left < 0 and (right < 0 or queries == 1):
        return None
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    sees = torch.ones(queries, keys, dtype=torch.bool)
    if left >= 0:
        sees &= distance >= -left
    if right >= 0:
        sees &= distance <= right
    return sees


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sees: Tensor | None,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Tensors are [token, head, width]. Returns the output, and each head's log-sum-exp.

    A query that sees no key gets zeros, and -inf.
    """
    grouped = q.float().unflatten(1, (k.shape[1], -1)).permute(1, 2, 0, 3)
    scores = (grouped @ k.float().permute(1, 2, 0)[:, None]) * scale
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if sees is not None:
        scores.masked_fill_(~sees, -torch.inf)
    total = scores.logsumexp(-1)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(k.shape[1], -1, 1))
    weights = (scores - total.clamp(min=torch.finfo().min)[..., None]).exp()
    out = weights @ v.float().transpose(0, 1)[:, None]
    return out.flatten(0, 1).transpose(0, 1), total.flatten(0, 1).T


def merge(a: Tensor, a_total: Tensor, b: Tensor, b_total: Tensor) -> tuple[Tensor, Tensor]:
    """Joins attention over two sets of keys, given the natural log-sum-exp of each."""
    same = a.shape == b.shape and a_total.shape == b_total.shape == a.shape[:2]
    shapes = [list(tensor.shape) for tensor in (a, a_total, b, b_total)]
    require(same, "merge shape", f"outputs and their log-sum-exps are {shapes}")
    contiguous = all(tensor.is_contiguous() for tensor in (a, a_total, b, b_total))
    require(contiguous, "merge stride", "all four tensors must be contiguous")
    total = torch.logaddexp(a_total, b_total)
    finite = total.clamp(min=torch.finfo().min)
    out = a * (a_total - finite).exp()[..., None] + b * (b_total - finite).exp()[..., None]
    return out.to(a.dtype), total
