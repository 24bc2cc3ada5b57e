"""Penalties and `min_new_tokens` at each position of a chain, for releases that count one token
for each step.

Each penalised request's answer is kept on the device, a column for each position. Every pass
writes its input tokens there, drafts included. The next pass overwrites the drafts that were
rejected, so nothing needs to know what was accepted, and nothing waits.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdial.runtime.graphs.backend_memory import power_of_two
from specdial.runtime.requests.declining import on_device


class Rules(NamedTuple):
    """How this release's plain decoding applies penalties."""

    stop_tokens: Callable[[Any], Iterable[int]]  # of a request, which `min_new_tokens` bars
    repetition: bool  # whether it has that penalty at all
    # Under overlap it counts each token a step late, and the prompt's last in place of the first.
    late: bool


class _Group(NamedTuple):
    """The penalised requests of one batch, on the device."""

    rows: Tensor  # in the batch
    lines: Tensor  # in the table of answers
    prompts: Tensor  # their lengths
    least: Tensor  # min_new_tokens
    stops: Tensor | None  # [requests, tokens]
    weights: Tensor | None  # [3, requests, 1, 1]: frequency, presence and repetition


class Penalties:
    def __init__(self, rules: Rules, device: Any, most_pending: int) -> None:
        """`most_pending` bounds the positions that a pass can be ahead of the host's answer."""
        self.rules = rules
        self.device = device
        self.most_pending = most_pending
        # Column 0 is the prompt's last token, and column n the answer's nth.
        self.answers = torch.zeros((0, 0), dtype=torch.int64, device=device)
        self.lines: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.reqs: list[Any] = []
        self.penalised: dict[int, Any] = {}  # by row
        self.group: _Group | None = None

    def prepare(self, reqs: list[Any]) -> None:
        if reqs != self.reqs:  # compares addresses, and reads no request
            self.reqs = list(reqs)
            self.penalised = {row: req for row, req in enumerate(reqs) if self._applies(req)}
            self.group = None

    def _weights(self, req: Any) -> tuple[float, float, float]:
        params = req.sampling_params
        repetition = params.repetition_penalty if self.rules.repetition else 1
        return params.frequency_penalty, params.presence_penalty, repetition

    def _applies(self, req: Any) -> bool:
        return req.sampling_params.min_new_tokens > 0 or self._weights(req) != (0, 0, 1)

    def apply(self, logits: Tensor, tokens: Tensor, first: Tensor) -> None:
        """Edits `logits` [requests, chain, vocabulary], which follow the input `tokens`
        [requests, chain]. `first` has the position of each request's first token."""
        longest = max(len(req.output_ids) for req in self.penalised.values()) + self.most_pending
        group = self._group(longest)
        steps = torch.arange(tokens.shape[1], device=self.device)
        generated = (first[group.rows] - group.prompts + 1).clamp(min=0)[:, None] + steps
        # A chunk that ends inside a prompt falls on column 0, and must leave it alone.
        cells = group.lines[:, None], generated
        self.answers[cells] = tokens[group.rows].long().where(generated > 0, self.answers[cells])
        rows, places = group.rows[:, None, None], steps[:, None]
        if group.weights is not None:
            answers = self.answers[group.lines, :longest].clamp(0, logits.shape[-1] - 1)
            seen = answers[:, None].expand(-1, len(steps), -1)
            counts = self._counts(seen, generated, logits.shape[-1])
            logits[rows, places, seen] = _penalise(
                logits[rows, places, seen], counts, group.weights
            )
        if group.stops is not None:
            stops, early = group.stops[:, None], generated < group.least[:, None]
            barred = logits[rows, places, stops].masked_fill(early[..., None], -torch.inf)
            logits[rows, places, stops] = barred

    def _counts(self, seen: Tensor, generated: Tensor, vocabulary: int) -> Tensor:
        """How often each of `seen` [requests, chain, columns] has come up before each position."""
        columns = torch.arange(seen.shape[-1], device=self.device)
        if self.rules.late:
            counted = columns < generated[..., None]
        else:
            counted = (columns > 0) & (columns <= generated[..., None])
        table = torch.zeros((*seen.shape[:2], vocabulary), dtype=torch.int32, device=self.device)
        return table.scatter_add_(2, seen, counted.int()).gather(2, seen)

    def _group(self, longest: int) -> _Group:
        reqs = list(self.penalised.values())
        new = [req for req in reqs if req not in self.lines] if self.group is None else []
        if new:
            self._give_lines(new)
        self._grow(max(self.lines.values()) + 1 if new else 0, longest)
        for req in new:  # it has tokens already if a PD peer prefilled it
            known = on_device([req.origin_input_ids[-1], *req.output_ids], self.device)
            self.answers[self.lines[req], : len(known)] = known
        if self.group is None:
            self.group = self._upload(reqs)
        return self.group

    def _give_lines(self, new: list[Any]) -> None:
        """A retracted request keeps its line, so its penalties go on where they were."""
        for req in [req for req in self.lines if req.finished() and req not in self.reqs]:
            del self.lines[req]
        taken = set(self.lines.values())
        free = (line for line in range(len(taken) + len(new)) if line not in taken)
        self.lines.update(zip(new, free, strict=False))

    def _grow(self, lines: int, columns: int) -> None:
        have_lines, have_columns = self.answers.shape
        if lines > have_lines or columns > have_columns:
            more_lines = power_of_two(max(lines, have_lines)) - have_lines
            more_columns = power_of_two(max(columns, have_columns)) - have_columns
            self.answers = torch.nn.functional.pad(self.answers, (0, more_columns, 0, more_lines))

    def _upload(self, reqs: list[Any]) -> _Group:
        stops = [sorted(self.rules.stop_tokens(req)) for req in reqs]
        least = [
            req.sampling_params.min_new_tokens if own else 0
            for req, own in zip(reqs, stops, strict=True)
        ]
        lines = [self.lines[req] for req in reqs]
        prompts = [len(req.origin_input_ids) for req in reqs]
        numbers = on_device([list(self.penalised), lines, prompts, least], self.device)
        group = _Group(numbers[0], numbers[1], numbers[2], numbers[3], None, None)
        if any(least):
            widest = max(map(len, stops))
            padded = [((own or [0]) * widest)[:widest] for own in stops]
            group = group._replace(stops=on_device(padded, self.device))
        weights = [self._weights(req) for req in reqs]
        if set(weights) != {(0, 0, 1)}:
            table = on_device(weights, self.device, torch.float32)
            group = group._replace(weights=table.T[..., None, None])
        return group


def _penalise(values: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
    frequency, presence, repetition = weights
    lowered = values - frequency * counts - presence
    scaled = torch.where(lowered < 0, lowered * repetition, lowered / repetition)
    return torch.where(counts > 0, scaled, values).to(values.dtype)
