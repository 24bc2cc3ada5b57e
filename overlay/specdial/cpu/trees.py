"""Builds and verifies draft trees, as sgl-kernel does. Node 0 of each tree is the chosen token.

Keyword names, with their spelling, are sgl-kernel's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FULL_MASK = 0


def build_tree(
    parent_list: Tensor,
    selected: Tensor,
    lens: Tensor,
    mask: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    topk: int,
    _depth: int,
    nodes: int,
    mask_mode: int = FULL_MASK,
) -> None:
    """Fills in everything from `mask` to `next_sibling`. `mask` arrives all true."""
    offset = 0
    for row, (length, chosen) in enumerate(zip(lens.tolist(), selected.tolist(), strict=True)):
        above = parent_list[row].tolist()
        # Candidates come in groups of top-k that share a parent; group 0 hangs from the root.
        parents = [0] + [0 if c < topk else chosen.index(above[c // topk]) + 1 for c in chosen]
        sees = [[node == 0 for node in range(nodes)]]
        for node in range(1, nodes):
            sees.append([seen or other == node for other, seen in enumerate(sees[parents[node]])])
        children, siblings = [-1] * nodes, [-1] * nodes
        for node in range(nodes - 1, 0, -1):
            siblings[node], children[parents[node]] = children[parents[node]], node

        ancestry = torch.tensor(sees)
        width = nodes + length * (mask_mode == FULL_MASK)
        mask[offset : offset + nodes * width].view(nodes, width)[:, -nodes:] = ancestry
        offset += nodes * width
        positions[row * nodes : (row + 1) * nodes] = length - 1 + ancestry.sum(1)
        index[row] = torch.arange(row * nodes, (row + 1) * nodes)
        first_child[row], next_sibling[row] = torch.tensor(children), torch.tensor(siblings)


def links_from_mask(
    mask: Tensor,
    lens: Tensor,
    positions: Tensor,
    index: Tensor,
    first_child: Tensor,
    next_sibling: Tensor,
    rows: int,
    nodes: int,
) -> None:
    """For n-gram trees. `mask` is [row, node, ancestor], flattened; the next four are filled in."""
    order = torch.arange(nodes)
    ancestors = mask.view(rows, nodes, nodes).tril(-1)
    parents = (ancestors * (order + 1)).amax(-1) - 1

    def first(found: Tensor) -> Tensor:
        return torch.where(found.any(-1), found.byte().argmax(-1), -1)

    positions.copy_((ancestors.sum(-1) + lens[:, None]).flatten())
    index.copy_(torch.arange(rows * nodes).view(rows, nodes))
    first_child.copy_(first(ancestors.mT))
    siblings = (parents[:, :, None] == parents[:, None]) & (parents[:, :, None] >= 0)
    next_sibling.copy_(first(siblings.triu(1)))


# Given a row, a node and its children's tokens, returns the token that follows the node.
Choose = Callable[[int, int, list[int]], int]


def _walk(
    choose: Choose,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Follows each tree from its root for as long as the chosen token is a child's."""
    tables = (candidates, retrive_index, retrive_next_token, retrive_next_sibling)
    trees = zip(*(table.tolist() for table in tables), strict=True)
    places, tokens, paths, depth_limit = [], [], [], accept_index.shape[1]
    for row, (drafted, index, first_child, next_sibling) in enumerate(trees):
        path: list[int] = []
        node: int | None = 0
        while node is not None:
            path.append(index[node])
            children: dict[int, int] = {}
            child = first_child[node] if len(path) < depth_limit else -1
            while child != -1:
                children.setdefault(drafted[child], child)
                child = next_sibling[child]
            tokens.append(choose(row, node, list(children)))
            node = children.get(tokens[-1])
        places += path
        paths.append(path + [-1] * (depth_limit - len(path)))
    predicts[places] = torch.tensor(tokens, dtype=predicts.dtype)
    accept_index.copy_(torch.tensor(paths))
    accept_token_num.copy_((accept_index >= 0).sum(1) - 1)
    return predicts, accept_index, accept_token_num


def verify_greedy(target_predict: Tensor, topk: int = -1, **tree: Tensor) -> Any:
    best = target_predict.tolist()
    tree = {name.replace("retrieve", "retrive"): table for name, table in tree.items()}
    return _walk(lambda row, node, _: best[row][node], **tree)


def verify_sampling(
    target_probs: Tensor,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    draft_probs: Tensor | None = None,
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    deterministic: bool = True,
    **tree: Tensor,
) -> None:
    """Rejection sampling. A child is accepted with its target probability; if none is, the
    token comes from what remains of the distribution without them."""
    coins, final_coins = uniform_samples.tolist(), uniform_samples_for_final_sampling.tolist()

    def choose(row: int, node: int, offered: list[int]) -> int:
        probs, total = target_probs[row, node], 0.0
        for token, prob in zip(offered, probs[offered].tolist(), strict=True):
            total += prob
            if coins[row][node] * threshold_acc < total or prob >= threshold_single:
                return token
        residual = probs.to(torch.float64, copy=True)
        residual[offered] = 0
        if not residual.any():  # rounding rejected children that hold all of the mass
            return int(probs.argmax())
        cumulative = residual.cumsum(0)
        return int(torch.searchsorted(cumulative, final_coins[row] * cumulative[-1], right=True))

    _walk(choose, **tree)


def _renormalised(probs: Tensor, keep: Callable[[Tensor], Tensor]) -> Tensor:
    ranked, order = probs.sort(dim=-1, descending=True)
    kept = torch.zeros_like(probs).scatter_(-1, order, ranked * keep(ranked))
    return kept / kept.sum(-1, keepdim=True)


def top_k_renorm_prob(probs: Tensor, top_ks: Tensor) -> Tensor:
    if (top_ks >= probs.shape[-1]).all():
        return probs
    return _renormalised(probs, lambda _: torch.arange(probs.shape[-1]) < top_ks[:, None])


def top_p_renorm_prob(probs: Tensor, top_ps: Tensor) -> Tensor:
    if (top_ps >= 1).all():
        return probs
    return _renormalised(probs, lambda ranked: ranked.cumsum(-1) - ranked < top_ps[:, None])


def apply_token_bitmask(logits: Tensor, vocab_mask: Tensor) -> None:
    """A grammar's mask has one bit for each token, 32 to a word."""
    bits = (vocab_mask[..., None] >> torch.arange(32, dtype=torch.int32)) & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
