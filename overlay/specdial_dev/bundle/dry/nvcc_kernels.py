"""SGLang builds each of its CUDA C++ kernels with nvcc as usual. A torch version then runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdial.cpu import graphs, trees
from specdial.errors import SpecdialError
from specdial.wrapping import on_import, wrap
from specdial_dev.bundle.dry.device import note_compiled

TREE_TABLES = ("retrive_index", "retrive_next_token", "retrive_next_sibling")


def run_rope(q: Tensor, k: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
    """In GPT-NeoX's style, which pairs a head's two halves."""
    cos, sin = cos_sin[positions][:, None].chunk(2, dim=-1)
    for heads in (q, k):
        rotated = heads[..., : cos_sin.shape[-1]]
        first, second = rotated.float().chunk(2, dim=-1)
        rotated.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def store_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, _size: int, skip: int
) -> None:
    kept = slots != skip
    k_cache[slots[kept]], v_cache[slots[kept]] = k[kept], v[kept]


def run_activation(gate_and_up: Tensor, out: Tensor, name: str) -> None:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    out.copy_(getattr(torch.nn.functional, name)(gate) * up)


def argmax(logits: Tensor, out: Tensor, _workspace: Tensor | None) -> None:
    out.copy_(logits.argmax(-1))


def clamp_position(positions: Tensor, lengths: Tensor) -> None:
    positions.copy_((lengths - 1).clamp(min=0))


def verify_tree_greedy(*tensors: Tensor) -> None:
    names = ("predicts", "accept_index", "accept_token_num", "candidates", *TREE_TABLES)
    *tree, chosen = tensors
    trees.verify_greedy(chosen, -1, **dict(zip(names, tree, strict=True)))


KERNELS: dict[str, Callable[..., None]] = {
    "argmax": argmax,
    "build_tree_kernel_efficient": trees.build_tree,
    "clamp_position": clamp_position,
    "run_activation": run_activation,
    "run_rope": run_rope,
    "store_cache": store_cache,
    "verify_tree_greedy": verify_tree_greedy,
}


class _Library:
    """A compiled one loads without a driver, but cannot run."""

    def __init__(self, load: Callable[[Path], Any], path: Path) -> None:
        self.compiled = load(path)
        note_compiled("nvcc", path.stem)

    def __getattr__(self, name: str) -> Callable[..., None]:
        getattr(self.compiled, name)
        if name not in KERNELS:
            raise SpecdialError(
                f"The dry run has no torch version of the kernel {name}. Remove the flag that "
                "needs it."
            )
        return functools.partial(graphs.launch, KERNELS[name])


def install() -> None:
    @on_import("sglang.kernels.jit.utils.compile.loader")
    def _(module: Any) -> None:
        wrap(module, "_load", _Library)
