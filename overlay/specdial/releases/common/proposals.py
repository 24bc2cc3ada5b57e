"""Puts the self-check's drafts in place of a worker's own, just before it verifies them."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdial.runtime.selfcheck.script import Cue, depths_of, drafts
from specdial.wrapping import swapped


class Director:
    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.cues: list[Cue] = []  # for the step that is running. With none, drafts are left alone.

    def rewrite(self, tokens: Tensor, trees: Sequence[Sequence[int]] | None = None) -> None:
        """`tokens` are by [request, node], without the roots. `trees` has each one's parent."""
        if self.cues and tokens.numel():
            pairs = zip(self.cues, trees or [range(tokens.shape[1])] * len(tokens), strict=True)
            tokens.copy_(torch.tensor([drafts(cue, tree, self.vocabulary) for cue, tree in pairs]))


def replacing(worker: Any, director: Director) -> contextlib.AbstractContextManager[None]:
    """For EAGLE's workers and those like them, and n-gram's. Any other keeps its own drafts."""
    if hasattr(worker, "_prepare_draft_tokens"):
        return _in_lookup(worker, director)
    if hasattr(worker, "verify"):
        return _in_verify(worker, director)
    return contextlib.nullcontext()


def _in_verify(worker: Any, director: Director) -> contextlib.AbstractContextManager[None]:
    stock = worker.verify

    def verify(batch: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else batch.spec_info  # 0.5.9's first worker passes it
        if director.cues and given.draft_token_num > 1:
            if hasattr(given, "retrive_next_token"):  # as 0.5.9 spells them
                children, siblings = given.retrive_next_token, given.retrive_next_sibling
            else:
                children, siblings = given.retrieve_next_token, given.retrieve_next_sibling
            trees = list(map(_parents, children.tolist(), siblings.tolist()))
            director.rewrite(given.draft_token.view(len(trees), -1)[:, 1:], trees)
        return stock(batch, *args, **kwargs)

    return swapped(worker, verify=verify)


def _parents(children: list[int], siblings: list[int]) -> list[int]:
    """From each node's first child and next sibling, which are -1 where it has none."""
    parents = [0] * len(children)
    for node, child in enumerate(children):
        while child >= 0:
            parents[child], child = node, siblings[child]
    return parents[1:]


def _in_lookup(worker: Any, director: Director) -> contextlib.AbstractContextManager[None]:
    stock = worker._prepare_draft_tokens

    def look_up(batch: Any) -> Any:
        tokens, mask = stock(batch)
        if not director.cues:
            return tokens, mask
        width = len(tokens) // len(director.cues)
        tokens, masks = tokens.reshape(-1, width).copy(), mask.reshape(-1, width, width).copy()
        for row, cue in enumerate(director.cues):
            # A node sees its ancestors, of which its parent is the last.
            tree = [int(masks[row, node, :node].nonzero()[0][-1]) for node in range(1, width)]
            if max(depths_of(tree)) < cue.accepts:  # the trie knows little of made-up text
                masks[row], tree = np.tri(width), list(range(width - 1))
            tokens[row, 1:] = drafts(cue, tree, director.vocabulary)
        return tokens.flatten(), masks.flatten()

    return swapped(worker, _prepare_draft_tokens=look_up)
