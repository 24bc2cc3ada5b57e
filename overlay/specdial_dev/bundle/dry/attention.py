"""Compiles SGLang's Triton attention, and computes it in torch, as the interpreter is too slow."""

import itertools
from typing import Any

import torch
from torch import Tensor

from specdial.cpu import graphs
from specdial.wrapping import on_import, wrap
from specdial_dev.bundle.dry.triton_kernels import compiling_only

KERNELS = "sglang.kernels.ops.attention"


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The queries are those of the last keys, and each sees no later one. So no trees."""
    sees = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    q, k, v = (tensor.float().transpose(0, 1)[None] for tensor in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)
    return out[0].transpose(0, 1)


def _spans(pointers: Tensor) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(pointers.tolist())]


def _decode(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, pointers: Tensor, slots: Tensor
) -> None:
    with torch._C.DisableTorchFunction():
        for row, span in enumerate(_spans(pointers[: len(q) + 1])):
            out[row] = _attend(q[row, None], keys[slots[span]], values[slots[span]])[0]


def _extend(*tensors: Tensor) -> None:
    q, k, v, out, keys, values, q_pointers, pointers, slots = tensors
    with torch._C.DisableTorchFunction():
        for new, old in zip(_spans(q_pointers), _spans(pointers), strict=True):
            all_k = torch.cat([keys[slots[old]], k[new]])
            all_v = torch.cat([values[slots[old]], v[new]])
            out[new] = _attend(q[new], all_k, all_v)


def _in_torch(module_name: str, function: str, version: Any, tensors: int) -> None:
    def run(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with compiling_only():
            ran = stock(*args, **kwargs)
        if ran is not False:  # the split verify may decline
            graphs.launch(version, *args[:tensors])
        return ran

    on_import(f"{KERNELS}.{module_name}")(lambda module: wrap(module, function, run))


def install() -> None:
    _in_torch("decode_attention", "decode_attention_fwd", _decode, tensors=6)
    _in_torch("extend_attention", "extend_attention_fwd", _extend, tensors=9)
    _in_torch("verify_splitkv", "verify_splitkv_fwd", _extend, tensors=9)
