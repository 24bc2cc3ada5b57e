"""Matrix products for the few rows of a small decode or verify step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# For these row counts MKL takes up to twice as long unless the weight is the left operand.
ROWS = range(2, 6)
LEAST_WEIGHTS = 1 << 18  # a smaller matrix stays in the cache


def _suits(x: Tensor, weight: Tensor) -> bool:
    return (
        x.dim() == 2 == weight.dim()
        and len(x) in ROWS
        and weight.numel() >= LEAST_WEIGHTS
        and x.dtype == torch.float32
    )


def linear(
    stock: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Wraps `F.linear`."""
    if bias is None and _suits(input, weight):
        return weight.mm(input.T).T.contiguous()
    return stock(input, weight, bias)


def matmul(stock: Callable[..., Tensor], *operands: Tensor, **options: Any) -> Tensor:
    """Wraps `torch.matmul`, which SGLang calls with the head's weight transposed."""
    if not options and _suits(*operands):
        return operands[1].T.mm(operands[0].T).T.contiguous()
    return stock(*operands, **options)
