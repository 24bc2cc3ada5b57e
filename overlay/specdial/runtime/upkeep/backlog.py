"""What a draft model missed while off. Its layers depend on each other, so it has no fill.

The draft shares the target's slots, and the radix cache hands slots from one request to another.
So it is the slots that are marked as stale, and a request is behind from its first stale slot.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specdial.control.arrears import Arrears
from specdial.runtime.upkeep.coverage import Trial

CHUNK = 2048  # tokens in a pass, unless the server prefills fewer at a time
LEAST_AHEAD = 64  # tokens that a young request is expected to go on for


class Backlog:
    def __init__(self, runner: Any, extend: Callable[[Trial], None], prefill_chunk: int) -> None:
        self.extend, self.table = extend, runner.req_to_token_pool.req_to_token
        self.chunk = min(CHUNK, prefill_chunk) if prefill_chunk > 0 else CHUNK
        pool = runner.token_to_kv_pool
        self.stale = self.table.new_zeros(pool.size + pool.page_size, dtype=torch.bool)
        self.ever_stale = False

    def skip(self, slots: Tensor) -> None:
        self.ever_stale = True
        self.stale.index_fill_(0, slots.long(), True)

    def written(self, slots: Tensor) -> None:
        if self.ever_stale:
            self.stale.index_fill_(0, slots.long(), False)

    def forget(self) -> None:
        self.stale.zero_()
        self.ever_stale = False

    def note(self, reqs: list[Any], prefill: bool) -> None:
        """Keeps a lower bound of each request's whole positions, which the host can decide from."""
        for req in reqs:
            if prefill:
                req.specdial_whole, req.specdial_parked = 0, True
            elif not getattr(req, "specdial_parked", False):
                req.specdial_whole = req.seqlen - 1

    def arrears(self, reqs: list[Any]) -> Arrears:
        behind = ahead = 0
        budget = self._budget(reqs)
        for req in reqs:
            done = len(req.output_ids)
            if getattr(req, "specdial_parked", False):
                behind += max(req.seqlen - 2 - req.specdial_whole, 0)
                # Until its prefill's result is in, the radix cache may swap stale slots in.
                if not done:
                    budget = 0
            ahead += min(max(done, LEAST_AHEAD), req.sampling_params.max_new_tokens - done)
        return Arrears(behind, ahead, budget)

    def _budget(self, reqs: list[Any]) -> int:
        return max(self.chunk, 4 * len(reqs))  # every off step adds a token for each request

    def has_stale_prefix(self, batch: Any) -> bool:
        """Of a prefill. A pass of the draft over such a prefix would write nonsense."""
        if not self.ever_stale or batch.seq_lens_sum == len(batch.out_cache_loc):  # no prefix
            return False
        return any(start < end for _, start, end in self._gaps(batch))

    def _gaps(self, batch: Any) -> list[list[int]]:
        """Each request's table row, first stale position and length. Waits for the device."""
        rows, lens = batch.req_pool_indices.long(), batch.seq_lens.long()
        slots = self.table[rows, : max(req.seqlen for req in batch.reqs)]
        # Past a request's end the table may hold anything, once its memory has been released.
        slots = slots.clamp(0, len(self.stale) - 1)
        whole = self.stale[slots.long()].logical_not().cumprod(1, dtype=torch.uint8).sum(1)
        return torch.stack([rows, whole.minimum(lens), lens], dim=1).tolist()

    def catch_up(self, batch: Any, wholly: bool) -> int:
        """One pass before a decode step, or as many as it takes. Returns the tokens passed.

        A request's last position is left to the resume, since the host may not know its token yet.
        """
        passed, budget = 0, self._budget(batch.reqs)
        while True:
            count, more = self._pass(batch, budget)
            passed += count
            if not (wholly and more):
                return passed

    def _pass(self, batch: Any, budget: int) -> tuple[int, bool]:
        tokens: list[int] = []
        spans, more = [], False
        for req, (row, start, length) in zip(batch.reqs, self._gaps(batch), strict=True):
            if not getattr(req, "specdial_parked", False):
                continue
            end = req.specdial_whole = min(length - 1, start + budget - len(tokens))
            more |= end < length - 1
            if start < end:
                # A position is paired with the token after it.
                tokens += [*req.origin_input_ids, *req.output_ids][start + 1 : end + 1]
                spans.append((row, start, end))
        if spans:
            slots = torch.cat([self.table[row, start:end] for row, start, end in spans]).long()
            self.extend(Trial(None, slots.new_tensor(tokens), slots, spans))
            self.written(slots)
        return len(tokens), more
