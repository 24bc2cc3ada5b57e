"""Cuts some requests of a verify down to one token, without waiting for the device."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def on_device(
    values: Sequence[Any] | NDArray[Any], device: Any, dtype: torch.dtype = torch.int64
) -> Tensor:
    """From pinned memory, since a copy from any other waits for the stream."""
    host = torch.tensor(values, dtype=dtype, device="cpu")
    if torch.device(device).type == "cuda":  # torch cannot make a pinned tensor from an array.
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


def keep_roots(rows: Tensor, tokens: Tensor | None, predict: Tensor, accept_index: Tensor) -> None:
    """Each of `rows` keeps its root alone, followed by its entry in `tokens` if there are any."""
    if tokens is not None:
        predict[accept_index[rows, 0].long()] = tokens[rows].to(predict.dtype)
    accept_index[:, 1:].index_fill_(0, rows, -1)
