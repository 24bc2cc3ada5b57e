"""Lookup's table, its torch version, and the chances that it gives its guesses."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from specdial.control.load import Load
from specdial.runtime.base import Step
from specdial.runtime.lookup import chances, scan
from specdial.runtime.lookup.proposer import Lookup
from specdial.runtime.requests.declining import on_device
from support.lookups import VOCABULARY, looked_up, random_query, random_text

STEP, CPU = Step(7, False, Load(1, 1)), torch.device("cpu")


@pytest.mark.parametrize("seed", range(24))
def test_a_trusted_match_replaces_the_drafts_and_any_match_follows_them(seed):
    texts, table, query = random_query(seed)
    bookmarks = query.bookmarks[query.rows].tolist()
    guesses, notes = scan.splice(table, query)
    for row, (text, drafts) in enumerate(zip(texts, query.drafts.tolist(), strict=True)):
        start = int(query.lengths[row]) + 1 - len(text)
        matched, found, bookmark = looked_up(text, query.depth, bookmarks[row], start)
        assert query.bookmarks[query.rows[row]] == bookmark
        expected = found if matched >= query.trust else drafts + found[len(drafts) :]
        assert guesses[row].tolist() == expected
        assert notes[row].tolist() == [matched, found[0], [*drafts, -1][0]]


class Request:
    """The host hears of each step's tokens one step late, as under overlap scheduling."""

    def __init__(self, whole, prompt):
        self.whole, self.origin_input_ids, self.output_ids = whole, whole[:prompt], []
        self.length = prompt + 1  # on the device
        self.bookmarks = {}  # by lease

    @property
    def seqlen(self):
        return len(self.origin_input_ids) + len(self.output_ids)

    def hear(self):
        self.output_ids = self.whole[len(self.origin_input_ids) : self.length]


def propose(lookup, reqs):
    lengths = torch.tensor([req.length - 1 for req in reqs])
    roots = torch.tensor([req.whole[req.length - 1] for req in reqs])
    batch = SimpleNamespace(reqs=reqs, seq_lens=lengths)
    return lookup.propose(batch, STEP, roots, None, STEP.depth).guesses.tolist()


@pytest.mark.parametrize("seed", range(6))
def test_the_table_follows_requests_through_off_steps_pauses_and_lost_rows(seed):
    rng, lookup = random.Random(seed), Lookup((3, 76), 8, VOCABULARY, CPU)
    everyone = [Request(random_text(rng, 900), rng.randint(1, 120)) for _ in range(5)]
    reqs, accepted = [], 0
    for _ in range(80):
        if not reqs or rng.random() < 0.2:
            reqs = rng.sample(everyone, rng.randint(1, 3))
        lookup.begin_step()
        guesses = propose(lookup, reqs) if rng.random() < 0.7 else [[]] * len(reqs)
        for req in everyone:
            req.hear()
        for req, found in zip(reqs, guesses, strict=True):
            text = req.whole[: req.length][-lookup.texts.span - 1 :]
            if found:
                lease, start = req.specdial_text, req.length - len(text)
                bookmark = req.bookmarks.get(lease, 0)
                _, expected, req.bookmarks[lease] = looked_up(text, STEP.depth, bookmark, start)
                assert found == expected
            while found and found.pop(0) == req.whole[req.length]:
                req.length, accepted = req.length + 1, accepted + 1
            req.length += 1
    assert accepted > 50


def test_an_edit_goes_on_copying_where_it_left_off():
    """After the new token 40, the 9 has three matches. The middle one follows what was copied."""
    prompt = [9, 20, 1, 2, 3, 4, 5, 6, 9, 21, 22, 9, 23]
    req = Request([*prompt, 1, 2, 3, 4, 5, 40, 9], len(prompt) + 3)
    lookup = Lookup((1, 64), 8, VOCABULARY, CPU)
    assert propose(lookup, [req])[0][:2] == [5, 6]
    req.length = len(req.whole)
    req.hear()
    assert propose(lookup, [req])[0][:2] == [21, 22]


def test_a_request_finds_nothing_of_the_last_owner_of_its_row():
    lookup = Lookup((1, 64), 8, VOCABULARY, CPU)
    propose(lookup, [Request([5, 6, 7, 8, 9, 10, 5, 6], 7)])
    # The host has not heard of its last tokens, so their cells are not written.
    later = Request([1, 2, 3, 4, 3, 2, 8], 2)
    later.length = 7
    assert propose(lookup, [later]) == [[8] * STEP.depth]


def test_a_batch_beyond_the_table_keeps_its_drafts():
    lookup, roots, drafts = (
        Lookup((1, 64), 8, 99, CPU),
        torch.tensor([1, 2]),
        torch.tensor([[3], [4]]),
    )
    proposal = lookup.propose(None, STEP, roots, drafts, 3)
    assert proposal.guesses.tolist() == [[3, 1, 1], [4, 2, 2]]
    assert proposal.spliced.tolist() == [[False, True, True]] * 2
    assert lookup.notes is None


GUESSES, SPLICED = torch.tensor([[5, 0], [2, 3]]), torch.tensor([[True, True], [False, True]])
OWN = torch.arange(24.0).view(2, 2, 6).sin().softmax(2)
EXPECTED = torch.where(SPLICED[..., None], torch.eye(6)[GUESSES], OWN)


def test_spliced_guesses_get_a_probability_of_one():
    assert torch.equal(chances.probabilities(OWN[:, :1], GUESSES, SPLICED, 6), EXPECTED)


def test_spliced_candidates_are_distinct_and_the_guess_is_certain():
    listed = torch.arange(6).expand(2, 2, 6)
    tokens, odds = chances.candidates(listed, OWN, GUESSES, SPLICED, 6)
    assert torch.equal(tokens.sort().values, listed)
    assert torch.equal(torch.zeros_like(OWN).scatter(2, tokens, odds), EXPECTED)


def test_logits_in_slices_make_the_guess_certain():
    slices = [each.clone() for each in OWN.log().split(2, dim=2)]
    for rank, logits in enumerate(slices):
        chances.edit_logits(logits, GUESSES, SPLICED, start=2 * rank)
    assert torch.allclose(torch.cat(slices, 2).softmax(2), EXPECTED)


def test_an_array_reaches_a_gpu_through_pinned_memory(monkeypatch):
    """torch refuses to make a pinned tensor from an array, and only a GPU asks for one."""
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda host: calls.append("pin") or host)
    monkeypatch.setattr(torch.Tensor, "to", lambda host, *_, **how: calls.append(how) or host)
    assert on_device(np.arange(3), "cuda").tolist() == [0, 1, 2]
    assert calls == ["pin", {"non_blocking": True}]
