"""A small ragged batch, and torch's own attention over it, to test the stand-in kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from specdial.errors import ContractError

HEADS, KV_HEADS, WIDTH, SCALE = 4, 2, 16, 0.3
QUERIES, KEYS = [3, 1, 5], [7, 12, 5]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(lens):
    return int32([0, *itertools.accumulate(lens)])


def tensors(queries=QUERIES, keys=KEYS):
    """q, k and v, with one request after another."""
    torch.manual_seed(0)
    return torch.randn(sum(queries), HEADS, WIDTH), *torch.randn(2, sum(keys), KV_HEADS, WIDTH)


def causal(queries, keys, window=None):
    sees = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return sees if window is None else sees.triu(keys - queries - window)


def expected(q, k, v, masks, scale=SCALE):
    """Each request's mask is [query, key], and gives its lengths."""
    sees = torch.block_diag(*masks)
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, sees, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def scores(q, k):
    """[head, query, key]"""
    return torch.einsum("qhw,khw->hqk", q, k.repeat_interleave(HEADS // KV_HEADS, 1)) * SCALE


def breach(rule):
    return pytest.raises(ContractError, match=f"^{rule}: ")
