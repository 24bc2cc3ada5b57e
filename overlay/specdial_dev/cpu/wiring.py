"""Puts the stand-ins where SGLang's backends look for FlashAttention and FlashInfer."""

import sys
from types import ModuleType
from typing import Any

from specdial.cpu import platform
from specdial.releases.common.cpu_backends import ATTENTION
from specdial.wrapping import on_import, replace, swapped

CAPABILITY = (9, 0)


def _replace_present(module: Any, **values: Any) -> None:
    """For names that only some releases have."""
    replace(module, **{name: value for name, value in values.items() if hasattr(module, name)})


def _supply_fa3() -> None:
    import torch
    from sglang.srt.layers.attention import attention_registry

    from specdial_dev.cpu import flash_attention

    kernels = {
        "flash_attn_with_kvcache": flash_attention.flash_attn_with_kvcache,
        "flash_attn_varlen_func": flash_attention.flash_attn_varlen_func,
    }
    for name in ("sgl_fa3", "sgl_kernel.flash_attn"):
        sys.modules[name] = package = ModuleType(name)
        vars(package).update(kernels, get_scheduler_metadata=flash_attention.get_scheduler_metadata)

    def capability(*_: Any) -> tuple[int, int]:
        return CAPABILITY

    def create(runner: Any) -> Any:
        with swapped(torch.cuda, get_device_capability=capability):
            return stock(runner)

    stock = attention_registry.ATTENTION_BACKENDS["fa3"]
    attention_registry.ATTENTION_BACKENDS["fa3"] = create
    _replace_present(attention_registry, get_device_capability=capability)

    @on_import(f"{ATTENTION}.flashattention_backend")
    def _(module: Any) -> None:
        replace(module, merge_state_v2=flash_attention.merge_state_v2)
        _replace_present(module, get_device_capability=capability)
        if hasattr(module, "flash_attn_with_kvcache_fa3"):  # it took them as it was imported
            replace(module, **kernels, **{f"{name}_fa3": each for name, each in kernels.items()})

    for folder in ("kernels.ops.attention", "jit_kernel"):

        @on_import(f"sglang.{folder}.flash_attention_v3")
        def _(module: Any) -> None:
            replace(module, _is_fa3_supported=lambda *_: True, _load_fa3_kernels=lambda: kernels)


def _supply_flashinfer() -> None:
    from sglang.srt.layers.attention import flashinfer_backend as module

    from specdial_dev.cpu import flashinfer, flashinfer_kernels

    vars(module).update(  # SGLang defines these only if FlashInfer can run
        BatchDecodeWithPagedKVCacheWrapper=flashinfer.BatchDecodeWithPagedKVCacheWrapper,
        BatchPrefillWithPagedKVCacheWrapper=flashinfer.BatchPrefillWithPagedKVCacheWrapper,
        BatchPrefillWithRaggedKVCacheWrapper=flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
        fast_decode_plan=flashinfer.fast_decode_plan,
        merge_state=flashinfer_kernels.merge_state,
        _safe_merge_state=flashinfer_kernels.merge_state,
    )
    for owner, name in (  # these allocate on "cuda", whatever the device
        (module.FlashInferAttnBackend, "init_cuda_graph_state"),
        (module.FlashInferIndicesUpdaterDecode, "call_begin_forward"),
        (module.FlashInferMultiStepDraftBackend, "init_cuda_graph_state"),
        (module.FlashInferMultiStepDraftBackend, "init_forward_metadata"),
    ):
        setattr(owner, name, platform.on_cpu(getattr(owner, name)))


SUPPLIES = {"fa3": _supply_fa3, "flashinfer": _supply_flashinfer}
