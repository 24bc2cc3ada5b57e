"""Takes the place of sgl_kernel on a GPU machine that lacks it.

On this launch SGLang builds most of its kernels itself, with Triton and nvcc. The few that remain
are written here in torch. They run inside CUDA graphs, so none reads a value on the host.
"""

import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from specdial.cpu import platform
from specdial.errors import SpecdialError
from specdial.wrapping import on_import, replace

PACKAGE = "sgl_kernel"


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    x.copy_(rmsnorm(residual.add_(x), weight, eps))


def is_arch_support_pdl() -> bool:
    """Programmatic dependent launch came with Hopper."""
    return torch.cuda.get_device_capability() >= (9, 0)


KERNELS: dict[str, Callable[..., Any]] = {
    "fused_add_rmsnorm": fused_add_rmsnorm,
    "is_arch_support_pdl": is_arch_support_pdl,
    "rmsnorm": rmsnorm,
}


class _Kernels(ModuleType):
    """SGLang imports hundreds of kernels that it never calls here, so only a call is an error."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return KERNELS.get(name) or _Kernels(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SpecdialError(
            f"This launch calls {self.__name__}, for which the bundle has no stand-in. "
            "Remove the flag that needs it, or run gpu-check where SGLang is installed."
        )


class _Importer:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] != PACKAGE:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Kernels(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no source to run."""


def install() -> None:
    """First in line, since an installed sgl_kernel would be built for another SGLang or torch."""
    os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
    os.environ["SGLANG_IS_FLASHINFER_AVAILABLE"] = "false"
    os.environ["SGLANG_ENABLE_JIT_DEEPGEMM"] = "false"
    # The few helpers that SGLang gives to torch.compile run as they are, as in the dry run.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.meta_path.insert(0, _Importer())
    platform.stand_in_for_gpu_packages()  # SGLang imports torchvision for its image models
    platform.complete_torchvision()

    @on_import("sglang.srt.layers.dual_gemm")
    def _(module: Any) -> None:
        # This fused MLP is written in CUTLASS's DSL. Without a mode, SGLang runs the unfused one.
        replace(module.DualGemm, _select_mode=lambda *args: None)

    # On CUDA a verify that samples needs FlashInfer. SGLang has Triton versions, for AMD's GPUs.
    @on_import("sglang.kernels.ops.sampling.renorm")
    def _(module: Any) -> None:
        ports = importlib.import_module("sglang.kernels.ops.sampling.renorm_triton")
        replace(module, top_k_renorm_prob=ports.top_k_renorm_probs_triton)

    @on_import("sglang.kernels.ops.speculative.verify_sampling")
    def _(module: Any) -> None:
        ports = importlib.import_module("sglang.kernels.ops.speculative.target_only_sampling")
        verify = ports.tree_speculative_sampling_target_only_triton
        replace(module, tree_speculative_sampling_target_only=verify)
