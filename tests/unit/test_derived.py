"""Copies of weights that only a GPU builds keep their addresses, since graphs read them."""

from types import SimpleNamespace

import msgspec
import torch

from specdial.runtime.weights import derived


class Bundle(msgspec.Struct, frozen=True):
    project: object
    norms: torch.Tensor
    eps: float


def copies_of(weight):
    """In the forms that DSpark keeps them: in a closure, a struct, a dictionary and a namespace."""
    stacked = weight.clone()
    bundle = Bundle(lambda x: x @ stacked, weight[0].clone(), 1e-6)
    return (7, bundle), {"projection": SimpleNamespace(weight=weight.T.clone()), "bias": None}


def test_each_form_of_a_copy_is_written_over():
    old, weight = copies_of(torch.zeros(2, 2)), torch.tensor([[1.0, 2], [3, 4]])
    (_, bundle), stacked = old
    norms, projection = bundle.norms, stacked["projection"].weight
    derived.overwrite(old, copies_of(weight))
    assert torch.equal(bundle.project(torch.eye(2)), weight)
    assert torch.equal(norms, weight[0])
    assert torch.equal(projection, weight.T)


def test_a_loader_that_drops_its_copies_leaves_them_in_place():
    fused, stacked = copies_of(torch.zeros(2, 2))
    model = SimpleNamespace(_fused_kv_write_cache=fused, _mxfp8_ctx_kv_cache=stacked)

    def load_weights(weights):
        model._fused_kv_write_cache, model._mxfp8_ctx_kv_cache = None, False
        model.loaded = weights

    model.load_weights = load_weights
    derived.leave_in_place(model)
    model.load_weights(["a tensor"])
    assert model.loaded == ["a tensor"]
    assert model._fused_kv_write_cache is fused
    assert model._mxfp8_ctx_kv_cache is stacked
