"""Gives a driver the guesses for a step, and tells the step loop where they came from."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specdial.control.lookup_yields import Guess
from specdial.control.modes import LONGEST_MATCH
from specdial.runtime.base import Batch, Request, Step
from specdial.runtime.lookup import scan
from specdial.runtime.lookup.scan import MATCHED, Query
from specdial.runtime.lookup.texts import Texts

Splice = Callable[[Tensor, Query], tuple[Tensor, Tensor]]
MEASURE_EVERY = 8  # steps between two readings of the longest text
_LENGTH = operator.attrgetter("seqlen")


class Proposal(NamedTuple):
    guesses: Tensor  # by request and position
    notes: Tensor
    drafted: int
    trust: int

    @property
    def spliced(self) -> Tensor:
        """Marks the guesses that are lookup's."""
        beyond = torch.arange(self.guesses.shape[1], device=self.notes.device) >= self.drafted
        return (self.notes[:, MATCHED, None] >= self.trust) | beyond


def read_notes(notes: Tensor, tokens: Tensor) -> list[Guess]:
    """On the host. `tokens` are a verify's, as many for each request."""
    rows, verified = notes.tolist(), tokens.tolist()
    firsts = verified[:: len(verified) // len(rows)]
    return [
        (matched, ours == first, drafts == first)
        for (matched, ours, drafts), first in zip(rows, firsts, strict=True)
    ]


class Lookup:
    def __init__(
        self, shape: tuple[int, int], width: int, vocabulary: int, device: torch.device
    ) -> None:
        """`shape` is the table's, and `width` the most tokens verified for a request."""
        self.texts = Texts(*shape, width, device)
        self.width = width
        self.vocabulary = vocabulary
        self.splice: Splice = scan.splice
        if device.type == "cuda":
            from specdial.runtime.lookup import kernel  # Only a GPU is sure to have Triton.

            self.splice = kernel.splice
        self.reqs: list[Request] = []  # of the latest proposal
        self.rows = self.texts.table.new_empty(0)  # theirs
        self.since = 0  # steps since that proposal
        self.longest = self.unmeasured = 0  # a bound on their lengths, and the steps that it is old
        self.notes: Tensor | None = None  # of the step that is running, on their way to the host

    def begin_step(self) -> None:
        self.since += 1
        self.notes = None

    def propose(
        self, batch: Batch, step: Step, roots: Tensor, drafts: Tensor | None, depth: int
    ) -> Proposal:
        """Each request's guesses are a trusted match's, or else `drafts` and then lookup's."""
        if drafts is None:
            drafts = roots.new_empty((len(roots), 0), dtype=torch.int64)
        requests, drafted = drafts.shape
        if requests > len(self.texts.leases):  # With no rows for their texts, the root repeats.
            guesses = torch.cat([drafts, roots[:, None].long().expand(-1, depth - drafted)], 1)
            return Proposal(guesses, guesses.new_zeros((requests, 1)), drafted, LONGEST_MATCH)
        self._follow(batch.reqs)
        reach = min(self.longest, self.texts.span)
        texts = self.texts.bookmarks, self.rows, batch.seq_lens, roots
        query = Query(*texts, drafts, depth, step.trust, reach, self.vocabulary)
        guesses, notes = self.splice(self.texts.table, query)
        self.notes = notes.to("cpu", non_blocking=True)  # It arrives before the step's result.
        return Proposal(guesses, notes, drafted, step.trust)

    def _follow(self, reqs: list[Request]) -> None:
        if self.since != 1 or reqs != self.reqs:
            self.reqs, self.rows = list(reqs), self.texts.sync(reqs)
            self.unmeasured = MEASURE_EVERY
        if self.unmeasured >= MEASURE_EVERY:
            # The host's lengths are a step behind.
            self.longest, self.unmeasured = max(map(_LENGTH, reqs)), 0
        self.longest += self.width
        self.unmeasured += 1
        self.since = 0

    def check_kernel(self) -> str | None:
        """Compiles it before any request comes. Says why the torch version took its place."""
        if self.splice is scan.splice:
            return None
        try:
            same = all(map(torch.equal, self._sample(self.splice), self._sample(scan.splice)))
            fault = None if same else "its guesses differ from the torch version's"
        except Exception as failure:  # Whatever it is, there is a slower way.
            fault = f"it fails with {failure!r}".splitlines()[0]
        if fault:
            self.splice = scan.splice
        return fault and f"dropped lookup's kernel for a slower version: {fault}"

    def _sample(self, splice: Splice) -> tuple[Tensor, ...]:
        """Texts of few distinct tokens, so that they have matches of many lengths."""
        table = self.texts.table
        drawn = torch.Generator().manual_seed(0)
        tokens = torch.randint(3, (4, table.shape[1]), generator=drawn, device="cpu").to(table)
        rows, reach = torch.arange(4, device=table.device), min(self.texts.span, 10_000)
        lengths = 1 + rows * reach // 2
        bookmarks, roots, drafts = (lengths // 2).int(), tokens[:, 0].clone(), rows[:, None].clone()
        query = Query(bookmarks, rows, lengths, roots, drafts, self.width - 1, 7, reach, 3)
        return *splice(tokens, query), tokens, bookmarks
