"""The text of each request that speculates, in a table on the device.

A verify writes its own tokens there, so the next one finds them before the host knows them. Other
steps write nothing and so cost nothing: what they generated comes from the host when it is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdial.runtime.base import Request
from specdial.runtime.requests.declining import on_device

NO_TOKEN = -1


@dataclass(eq=False, slots=True)
class Lease:
    """A request's hold on a row. It lasts until another request is given the row."""

    row: int
    known: int = 0  # tokens that have come from the host


class Texts:
    def __init__(self, rows: int, columns: int, width: int, device: torch.device) -> None:
        """`width` is the most tokens that a step verifies for a request."""
        # A row is a ring, so a longer text keeps its end.
        self.table = torch.full((rows, columns), NO_TOKEN, dtype=torch.int32, device=device)
        self.bookmarks = self.table.new_zeros(rows)  # See scan.py.
        # The latest tokens that a row is sure to hold, with two steps written beyond them.
        self.span = columns - 2 * width
        self.leases: list[Lease | None] = [None] * rows
        self.next_row = 0

    def sync(self, reqs: Sequence[Request]) -> Tensor:
        """Brings their rows up to what the host knows, without waiting, and returns those rows."""
        leases, columns = self._lease(reqs), self.table.shape[1]
        cells, tokens = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for req, lease in zip(reqs, leases, strict=True):
            prompt, answer = req.origin_input_ids, req.output_ids
            end = len(prompt) + len(answer)
            start, lease.known = max(lease.known, end - 1 - self.span), end  # 1 for the root
            if start < end:
                cells.append(lease.row * columns + np.arange(start, end) % columns)
                tokens += (
                    np.asarray(prompt[start:]),
                    np.asarray(answer[max(start - len(prompt), 0) :]),
                )
        numbers = np.concatenate([[lease.row for lease in leases], *cells, *tokens])
        moved = on_device(numbers, self.table.device)
        where, what = moved[len(reqs) :].view(2, (len(moved) - len(reqs)) // 2)
        self.table.view(-1)[where] = what.int()
        return moved[: len(reqs)]

    def _lease(self, reqs: Sequence[Request]) -> list[Lease]:
        held = [self._held(req) for req in reqs]
        taken = {lease.row for lease in held if lease}
        leases = [lease or self._assign(req, taken) for req, lease in zip(reqs, held, strict=True)]
        if fresh := [lease.row for lease, old in zip(leases, held, strict=True) if old is None]:
            # No request may find a token of the row's last owner.
            rows = on_device(fresh, self.table.device)
            self.table.index_fill_(0, rows, NO_TOKEN)
            self.bookmarks.index_fill_(0, rows, 0)
        return leases

    def _held(self, req: Request) -> Lease | None:
        lease: Lease | None = getattr(req, "specdial_text", None)
        return lease if lease and self.leases[lease.row] is lease else None

    def _assign(self, req: Request, taken: set[int]) -> Lease:
        """Rows are given out in turn, so that a request which skips a step keeps its own."""
        while self.next_row in taken:
            self.next_row = (self.next_row + 1) % len(self.leases)
        lease = req.specdial_text = self.leases[self.next_row] = Lease(self.next_row)
        taken.add(lease.row)
        return lease
