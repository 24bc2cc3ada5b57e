"""Which batch sizes get speculative graphs, and the memory that our extra graphs need."""

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("specdial")
MIB = 1 << 20


def speculative_sizes(sizes: list[int], ceiling: float) -> list[int]:
    """Up to the first size that holds `ceiling` requests. Off steps keep all of `sizes`."""
    top = min((size for size in sizes if size >= ceiling), default=max(sizes))
    return [size for size in sizes if size <= top]


def reserve_for_graphs(
    sizes: list[int], ceiling: float, widths: Mapping[int, int], cap: int, config: Any
) -> int:
    """Bytes for off steps and for each depth below the full one, estimated from what SGLang and
    FlashInfer allocate. Activations are left out: SGLang's own reserve covers the largest graph."""
    needed = 0
    for depth in sorted(widths)[:-1]:
        captured = speculative_sizes(sizes, ceiling) if depth else sizes
        used = sorted({min(size, cap) for size in captured})
        runners = depth + 1  # the target, the draft's steps and its extend
        # FlashInfer gives each size a wrapper with a workspace, and each runner its KV indices.
        needed += runners * (len(used) * 8 * MIB + used[-1] * config.context_len * 12)
        needed += widths[depth] * used[-1] * config.vocab_size * 4  # logits
        needed += widths[depth] * sum(used) * 3 * config.hidden_size * 2  # each graph's taps
    logger.info("specdial: %d MiB are reserved for the graphs of other depths.", needed // MIB)
    return needed
