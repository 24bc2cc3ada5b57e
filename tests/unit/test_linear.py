import pytest
import torch
import torch.nn.functional as F

from specdial.cpu import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_packed_weight_gives_the_same_product_and_follows_an_update(rows):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(1200, 512) / 20, requires_grad=False)
    x, bias = torch.randn(rows, 512), torch.randn(1200)
    for _ in range(2):
        for got, expected in (
            (linear.linear(F.linear, x, weight, bias), x @ weight.T + bias),
            (linear.linear(F.linear, x, weight[600:]), x @ weight[600:].T),
            (linear.matmul(torch.matmul, x, weight.T), x @ weight.T),
        ):
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
        weight.data[1100:] += 1  # as SGLang loads one shard
    assert len(getattr(weight, "specdial_packed", ())) == (2 if rows else 0)
