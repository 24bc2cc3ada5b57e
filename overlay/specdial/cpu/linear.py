"""Matrix products with weights that are packed once, at the price of a second copy.

MKL packs a weight again on every call, which doubles the time of a step of 2 to 16 tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LEAST_WEIGHTS = 1 << 18  # a smaller matrix stays in the cache
WITNESSES = 61


class Packed:
    def __init__(self, weight: Tensor) -> None:
        # An update writes through `.data`, which leaves no mark, so some values are watched.
        self.watched = weight.detach().numpy().ravel()[:: weight.numel() // WITNESSES]
        self.seen = self.watched.tobytes()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)

    @property
    def stale(self) -> bool:
        return self.watched.tobytes() != self.seen


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if weight.numel() < LEAST_WEIGHTS or not (x.dim() == 2 == weight.dim() and len(x)):
        return None
    owner = weight if weight._base is None else weight._base
    lasting = isinstance(owner, torch.nn.Parameter) and weight.is_contiguous()
    if not lasting or not x.dtype == weight.dtype == torch.float32:
        return None
    copies, key = vars(owner).setdefault("specdial_packed", {}), (weight.data_ptr(), weight.shape)
    if key not in copies or copies[key].stale:
        copies[key] = Packed(weight)
    return torch.ops.mkldnn._linear_pointwise(x, copies[key].weight, bias, "none", [], "")


def linear(
    stock: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Wraps `F.linear`."""
    product = _product(input, weight, bias)
    return stock(input, weight, bias) if product is None else product


def matmul(stock: Callable[..., Tensor], *operands: Tensor, **options: Any) -> Tensor:
    """Wraps `torch.matmul`, which SGLang calls with the head's weight transposed."""
    plain = not options and operands[1].dim() == 2
    product = _product(operands[0], operands[1].T, None) if plain else None
    return stock(*operands, **options) if product is None else product
