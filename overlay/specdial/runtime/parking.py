"""Parked requests: those whose draft state holds the target's features in place of a proposal."""

from typing import Any

import torch
from torch import Tensor


class Parked:
    def __init__(self) -> None:
        # True after any fill, even of no rows, so that all ranks resume on the same step.
        self.pending = False

    def add(self, reqs: list[Any]) -> None:
        self.pending = True
        for req in reqs:
            req.specdial_parked = True

    def remove(self, reqs: list[Any]) -> None:
        for req in reqs:
            req.specdial_parked = False

    def take(self, reqs: list[Any], device: torch.device) -> Tensor:
        """Which requests of a decode batch were parked. None is afterwards."""
        rows = [getattr(req, "specdial_parked", False) for req in reqs]
        self.remove(reqs)
        self.pending = False
        return torch.tensor(rows, dtype=torch.bool).to(device, non_blocking=True)

    @staticmethod
    def no_proposals(count: int, topk: int, device: torch.device) -> tuple[Tensor, Tensor]:
        probs = torch.zeros((count, topk), dtype=torch.float32, device=device)
        return probs, torch.zeros((count, topk), dtype=torch.int64, device=device)


def merge(state: Any, fresh: Any, parked: Tensor) -> None:
    """Not in place: the state's tensors may be a graph's outputs."""
    for name in ("topk_p", "topk_index", "hidden_states"):
        setattr(
            state, name, torch.where(parked[:, None], getattr(fresh, name), getattr(state, name))
        )
