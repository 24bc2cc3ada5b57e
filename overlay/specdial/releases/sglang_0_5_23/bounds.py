"""Bounds on the lengths of a step that runs without a graph.

Under speculation a GPU keeps the lengths from the host, so a backend sizes its tables for the
whole context: 512 MiB a step for 1,024 requests at 128k. The slots that each request has been
given are known on the host, and are only a few more than its length.
"""

from typing import Any

import torch

from specdial.runtime.upkeep.forward_fill import INNER
from specdial.wrapping import swapped, wrap

# These read the host's lengths only to size their tables.
TAKE_BOUNDS = ("FlashAttentionBackend", "TritonAttnBackend")


class HostBounds:
    def __init__(self) -> None:
        self.reqs: list[Any] = []  # of the current step

    def supply(self, backend: Any) -> None:
        if type(backend).__name__ in TAKE_BOUNDS:
            wrap(backend, "init_forward_metadata", self._plan)
        for name in INNER:
            inner = getattr(backend, name, None)
            if hasattr(inner, "init_forward_metadata"):  # FlashInfer keeps a kernel's name there
                self.supply(inner)

    def _plan(self, stock: Any, forward_batch: Any) -> Any:
        batch = forward_batch  # the two-batch wrapper passes it by name
        if batch.seq_lens_cpu is not None or not self.reqs:
            return stock(batch)
        bounds = [req.kv.kv_allocated_len for req in self.reqs]
        bounds += bounds[:1] * (batch.batch_size - len(bounds))  # DP attention pads the batch
        with swapped(batch, seq_lens_cpu=torch.tensor(bounds), seq_lens_sum=sum(bounds)):
            return stock(batch)


def mrope_by_offsets(stock: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
    """A decode step reads the host's lengths only to ask whether its positions are listed. Beyond
    any list, it adds each request's offset on the device, as a verify does."""
    lens = batch.seq_lens_cpu
    if lens is None:
        lens = torch.full((len(batch.seq_lens),), torch.iinfo(torch.int64).max)
    with swapped(batch, seq_lens_cpu=lens):
        stock(batch, *args, **kwargs)
