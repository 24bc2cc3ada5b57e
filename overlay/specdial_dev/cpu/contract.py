"""What a GPU kernel demands of its arguments. There, a breach is an error or silent corruption."""

import torch
from torch import Tensor

from specdial.errors import ContractError


def require(holds: object, rule: str, detail: str) -> None:
    if not holds:
        raise ContractError(f"{rule}: {detail}")


def integers(name: str, tensor: Tensor, length: int | None = None) -> list[int]:
    """The values of a vector that a kernel reads through an int32 pointer."""
    require(tensor.dtype == torch.int32, "index type", f"{name} is {tensor.dtype}, not int32")
    dense = tensor.dim() == 1 and tensor.is_contiguous()
    require(dense, "index stride", f"{name} is not a contiguous vector")
    fits = length is None or len(tensor) == length
    require(fits, "batch size", f"{name} has {len(tensor)} entries, not {length}")
    return tensor.tolist()


def spans(name: str, offsets: Tensor, limit: int, batch: int | None = None) -> list[slice]:
    """Each request's part of an array of `limit` rows, from cumulative lengths."""
    values = integers(name, offsets, None if batch is None else batch + 1)
    rising = values[0] >= 0 and values == sorted(values)
    require(rising, "rising offsets", f"{name} is {values}")
    within = values[-1] <= limit
    require(within, "offsets in bounds", f"{name} ends at {values[-1]}, but there are {limit} rows")
    return list(map(slice, values, values[1:]))


def length(span: slice) -> int:
    return span.stop - span.start


def check_pages(pages: Tensor, count: int) -> None:
    if len(pages):
        lowest, highest = map(int, pages.aminmax())
        within = lowest >= 0 and highest < count
        require(within, "pages in bounds", f"pages {lowest} to {highest} of a cache of {count}")


def check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Each ends in [head, width]."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require(tensor.stride(-1) == 1, "head stride", f"{name} is strided within a head")
    shapes = f"q is {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    grouped = q.shape[-2] % k.shape[-2] == 0 and k.shape[:-1] == v.shape[:-1]
    require(grouped and q.shape[-1] == k.shape[-1], "head shape", shapes)
