"""The common GPUs, and a way to make SGLang resolve its arguments for one that is not here."""

import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

from specdial.cpu import platform
from specdial.errors import SpecdialError
from specdial.wrapping import on_import, wrap


@dataclass(frozen=True)
class Gpu:
    name: str  # as the driver gives it
    mebibytes: int  # as nvidia-smi or rocminfo reports them, which is what SGLang reads
    capability: tuple[int, int]
    cores: int  # streaming multiprocessors, or compute units
    gfx: str = ""  # the architecture, if it is AMD's

    def properties(self) -> SimpleNamespace:
        """As torch gives them. The limits of one core are an H100's: no argument follows them."""
        return SimpleNamespace(
            name=self.name,
            uuid="pretended",
            major=self.capability[0],
            minor=self.capability[1],
            total_memory=self.mebibytes << 20,
            is_integrated=False,
            multi_processor_count=self.cores,
            gcnArchName=self.gfx or self.name,
            warp_size=64 if self.gfx else 32,
            L2_cache_size=50 * 2**20,
            shared_memory_per_block=49152,
            shared_memory_per_block_optin=232448,
            shared_memory_per_multiprocessor=233472,
            regs_per_multiprocessor=65536,
            max_threads_per_multi_processor=2048,
        )


GPUS = {
    "a10": Gpu("NVIDIA A10", 23028, (8, 6), 72),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 81920, (8, 0), 108),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 40960, (8, 0), 108),
    "l4": Gpu("NVIDIA L4", 23034, (8, 9), 58),
    "l40s": Gpu("NVIDIA L40S", 46068, (8, 9), 142),
    "h20": Gpu("NVIDIA H20", 97871, (9, 0), 78),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 81559, (9, 0), 132),
    "h800": Gpu("NVIDIA H800", 81559, (9, 0), 132),
    "h200": Gpu("NVIDIA H200", 143771, (9, 0), 132),
    "b200": Gpu("NVIDIA B200", 183359, (10, 0), 148),
    "b300": Gpu("NVIDIA B300 SXM6 AC", 275040, (10, 3), 148),
    "rtx-4090": Gpu("NVIDIA GeForce RTX 4090", 24564, (8, 9), 128),
    "rtx-5090": Gpu("NVIDIA GeForce RTX 5090", 32607, (12, 0), 170),
    "rtx-pro-6000": Gpu("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, (12, 0), 188),
    "mi300x": Gpu("AMD Instinct MI300X", 196592, (9, 4), 304, "gfx942"),
    "mi355x": Gpu("AMD Instinct MI355X", 294896, (9, 5), 256, "gfx950"),
}
CUDA_VERSION, ROCM_VERSION = "13.0", "7.2.0"  # for a build of torch that names none
GPUS_IN_A_NODE = 8
# Importing these loads the driver or builds kernels, so even an installed one gives way.
KERNEL_PACKAGES = ("sgl_kernel", "flashinfer", "aiter")
CALLED_ON_IMPORT = ("is_arch_support_pdl", "get_hip_quant")  # of their functions, by SGLang
# SGLang asks nvidia-smi or rocminfo in one of these, by release.
MEMORY_READERS = ("sglang.srt.utils.common", "sglang.srt.utils.device")


def named(name: str) -> Gpu:
    try:
        return GPUS[name.lower()]
    except KeyError:
        raise SpecdialError(f"There is no GPU {name!r}. Use one of {', '.join(GPUS)}.") from None


def has_accelerator() -> bool:
    """Whether this machine has a GPU, or another device that SGLang would choose."""
    import torch

    return torch.accelerator.is_available()


def queries(properties: SimpleNamespace) -> dict[str, Callable[..., Any]]:
    """The functions of `torch.cuda` that describe a device, answered from `properties`."""
    return {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_name": lambda device=None: properties.name,
        "mem_get_info": lambda device=None: (properties.total_memory, properties.total_memory),
    }


class _Kernels(ModuleType):
    """Any name can be imported from it. Only a call is an error."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in CALLED_ON_IMPORT:
            return lambda *args: False
        return platform.absent(f"{self.__name__}.{name}")


class _KernelFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] not in KERNEL_PACKAGES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Kernels(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stand-in has no source to run."""


def _register_fake(stock: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """torch refuses to describe an operator that no library has defined."""
    if str(operator).partition("::")[0] in KERNEL_PACKAGES:
        return lambda function: function
    return stock(operator, *args, **kwargs)


def pretend(name: str) -> Gpu:
    """From now on this process describes that GPU to whoever asks. It runs nothing on it."""
    gpu = named(name)
    if "sglang" in sys.modules:
        raise SpecdialError("SGLang is imported already, and has seen this machine's devices.")
    for variable in ("SPECDIAL_CPU", "SGLANG_USE_CPU_ENGINE"):
        os.environ.pop(variable, None)
    os.environ.update(SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1", TORCHDYNAMO_DISABLE="1")
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # For ROCm it would compile on import.
    sys.meta_path.insert(0, _KernelFinder())
    platform.stand_in_for_gpu_packages()
    platform.complete_torchvision()

    import torch
    import torch._dynamo  # it indexes torch.cuda's functions, which must still be the real ones

    vars(torch.cuda).update(queries(gpu.properties()), device_count=lambda: GPUS_IN_A_NODE)
    torch.version.cuda = None if gpu.gfx else torch.version.cuda or CUDA_VERSION
    torch.version.hip = (torch.version.hip or ROCM_VERSION) if gpu.gfx else None
    wrap(torch.library, "register_fake", _register_fake)

    def answer_for_the_driver(module: ModuleType) -> None:
        reader = "get_amdgpu_memory_capacity" if gpu.gfx else "get_nvgpu_memory_capacity"
        if reader in vars(module):
            vars(module)[reader] = lambda: float(gpu.mebibytes)

    for module in MEMORY_READERS:
        on_import(module)(answer_for_the_driver)
    return gpu
