"""sgl-kernel's tree kernels are CUDA, so these are checked against worked examples and theory."""

import torch
from scipy import stats

from specdial.cpu import trees

# Node 0 has children 1 and 2; node 3 is under 1, and node 4 under 2.
TOKENS = [9, 0, 1, 2, 3]
CHILD, SIBLING = [1, 3, 4, -1, -1], [-1, 2, -1, -1, -1]


def tree(rows):
    return {
        "predicts": torch.full((rows * 5,), -1, dtype=torch.int32),
        "accept_index": torch.full((rows, 3), -1, dtype=torch.int32),
        "accept_token_num": torch.zeros(rows, dtype=torch.int32),
        "candidates": torch.tensor([TOKENS] * rows),
        "retrive_index": torch.arange(rows * 5).view(rows, 5),
        "retrive_next_token": torch.tensor([CHILD] * rows),
        "retrive_next_sibling": torch.tensor([SIBLING] * rows),
    }


def test_build_tree():
    mask, positions = torch.ones(5 * 7, dtype=torch.bool), torch.zeros(5, dtype=torch.int64)
    index, child, sibling = torch.full((3, 1, 5), -1)
    chosen = (torch.tensor([[-1, 0, 1]]), torch.tensor([[0, 1, 2, 5]]), torch.tensor([2]))
    trees.build_tree(*chosen, mask, positions, index, child, sibling, 2, 2, 5)
    assert (child.tolist(), sibling.tolist()) == ([CHILD], [SIBLING])
    assert positions.tolist() == [2, 3, 3, 4, 4]
    rows = ["".join(map(str, row)) for row in mask.view(5, 7).int().tolist()]
    assert rows == ["1110000", "1111000", "1110100", "1111010", "1110101"]


def test_greedy_verify_follows_the_targets_choices():
    batch = tree(2)
    trees.verify_greedy(torch.tensor([[1, 7, 3, 7, 8], [5, 2, 3, 7, 7]]), **batch)
    assert batch["accept_index"].tolist() == [[0, 2, 4], [5, -1, -1]]
    assert batch["accept_token_num"].tolist() == [2, 0]
    assert batch["predicts"][[0, 2, 4, 5]].tolist() == [1, 3, 8, 5]


def first_token_fit(**thresholds):
    torch.manual_seed(0)
    rows, probs = 3000, torch.tensor([0.35, 0.25, 0.2, 0.2, 0.0])
    batch = tree(rows)
    coins = (torch.rand(rows, 5), torch.rand(rows))
    trees.verify_sampling(probs.expand(rows, 5, 5), *coins, **thresholds, **batch)
    counts = batch["predicts"][::5].bincount(minlength=5)
    assert counts[4] == 0
    return stats.chisquare(counts[:4], [1050, 750, 600, 600]).pvalue


def test_rejection_sampling_draws_from_the_target_distribution():
    assert first_token_fit() > 0.01
    assert first_token_fit(threshold_acc=0.8) < 1e-6


def test_top_k_and_top_p_renormalise_each_row_by_its_own_limit():
    probs = torch.tensor([[0.1, 0.5, 0.1, 0.3]] * 2)
    expected = torch.tensor([[0, 1, 0, 0], [0, 0.625, 0, 0.375]])
    assert torch.allclose(trees.top_k_renorm_prob(probs, torch.tensor([1, 2])), expected)
    assert torch.allclose(trees.top_p_renorm_prob(probs, torch.tensor([0.4, 0.7])), expected)
