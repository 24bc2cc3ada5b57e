import pytest
import torch
import torch.nn.functional as F

from specdial.cpu import linear


@pytest.mark.parametrize("rows", [1, 2, 5, 6])
def test_a_product_is_the_same_whichever_operand_comes_first(rows):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 512), torch.randn(600, 512) / 20, torch.randn(600)
    for got, expected in (
        (linear.linear(F.linear, x, weight), F.linear(x, weight)),
        (linear.linear(F.linear, x, weight, bias), F.linear(x, weight, bias)),
        (linear.matmul(torch.matmul, x, weight.T), x @ weight.T),
    ):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
        assert got.is_contiguous()
