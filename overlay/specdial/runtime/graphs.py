"""Which batch sizes get speculative graphs, and the memory that off steps' graphs need."""

import logging
from typing import Any

logger = logging.getLogger("specdial")
MIB = 1 << 20


def speculative_sizes(sizes: list[int], ceiling: int) -> list[int]:
    """Up to the first size that holds `ceiling` requests. Off steps keep all of `sizes`."""
    top = min((size for size in sizes if size >= ceiling), default=max(sizes))
    return [size for size in sizes if size <= top]


def reserve_for_off_graphs(sizes: list[int], cap: int, config: Any) -> int:
    """Bytes, estimated from what SGLang and FlashInfer allocate for a model of this config.

    Activations are left out: SGLang's own reserve covers plain decoding's largest graph.
    """
    sizes = sorted({min(size, cap) for size in sizes})
    kv_indices = sizes[-1] * config.context_len * (8 + 4)  # the backend's, and the request table
    logits = sizes[-1] * config.vocab_size * 4
    taps = sum(sizes) * 3 * config.hidden_size * 2  # each graph keeps its output
    planners = len(sizes) * 8 * MIB  # FlashInfer gives each size a wrapper with a workspace
    needed = int(kv_indices + logits + taps + planners)
    logger.info("specdial: %d MiB are reserved for the graphs of off steps.", needed // MIB)
    return needed
