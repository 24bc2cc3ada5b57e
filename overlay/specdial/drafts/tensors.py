"""Where a tensor lies in a file, and reading some or all of it without torch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from specdial.drafts.source import Source, UnreadableError
from specdial.quoting import shown

Array = np.ndarray[Any, Any]

# By safetensors' name: torch's name, and a NumPy type of the same width.
DTYPES = {
    "F64": ("float64", "<f8"),
    "F32": ("float32", "<f4"),
    "F16": ("float16", "<f2"),
    "BF16": ("bfloat16", "<u2"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "I64": ("int64", "<i8"),
    "I32": ("int32", "<i4"),
    "I16": ("int16", "<i2"),
    "I8": ("int8", "i1"),
    "U8": ("uint8", "u1"),
    "BOOL": ("bool", "?"),
}
FLOATS = ("F64", "F32", "F16", "BF16")
MOST_TOKENS = 10**7  # in a vocabulary
MOST_AXES = 32  # as in NumPy
LONGEST_NAME = 1000  # characters
LARGEST_SIZE = 1 << 48  # of an axis, a stride or an offset
MOST_LISTING = 32 << 20  # bytes that list one file's tensors, or some 200,000 of them


@dataclass(frozen=True)
class Tensor:
    source: Source
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in bytes
    strides: tuple[int, ...] | None = None  # in elements; a .bin may hold views

    def stored(self, start: int = 0, stop: int | None = None) -> Array:
        """These rows, bit for bit."""
        kind = np.dtype(DTYPES[self.dtype][1])
        rows, *rest = self.shape or (1,)
        shape = (min(rows, rows if stop is None else stop) - start, *rest)
        strides = self.strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        with self.source.open(self.file) as stream:
            stream.seek(self.offset + start * strides[0] * kind.itemsize)
            content = stream.read(extent(shape, strides) * kind.itemsize)
            # The constructor checks the strides against the buffer.
            array: Array = np.ndarray(shape, kind, content, 0, [s * kind.itemsize for s in strides])
        return array if self.shape else array.reshape(())

    def values(self, start: int = 0, stop: int | None = None) -> Array:
        array = self.stored(start, stop)
        return (array.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else array


def extent(shape: Any, strides: Any) -> int:
    """The elements from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def require_sizes(place: str, name: object, *lists: Any) -> None:
    """Of a tensor's shape, strides and offsets, before any arithmetic on them."""
    if not isinstance(name, str) or len(name) > LONGEST_NAME:
        raise UnreadableError(f"{place} has a tensor named {shown(name)}. Fetch it again.")
    for sizes in lists:
        listed = isinstance(sizes, list | tuple) and len(sizes) <= MOST_AXES
        if not (listed and all(type(n) is int and 0 <= n < LARGEST_SIZE for n in sizes)):
            raise UnreadableError(
                f"{place} has a damaged header: {shown(name)} has the sizes {shown(sizes)}, where "
                f"at most {MOST_AXES} whole numbers below 2^48 fit. Fetch it again."
            )


def require_listing(place: str, size: int) -> None:
    if size > MOST_LISTING:
        raise UnreadableError(
            f"{place} takes {size:,} bytes to list its tensors, above the limit of "
            f"{MOST_LISTING >> 20} MiB. Fetch it again, or save it in shards."
        )
