"""Gives the CPU back end the layers of hybrid and sparse models."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
import wrapt
from torch import Tensor

from specdial.cpu import platform
from specdial.wrapping import on_import, replace, swapped, wrap

LAYERS = "sglang.srt.layers.attention"
# Modules look these up as they are imported. What is needed of them is replaced below.
ABSENT_OPERATORS = (
    "fused_gdn_gating_cpu",
    "fused_sigmoid_gating_delta_rule_update_cpu",
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "gemma_qkv_rmsnorm_cpu",
    "gemma_rmsnorm_residual_scalar_cpu",
    "gemma_dual_rmsnorm_residual_scalar_cpu",
    "gemma4_fused_routing_cpu",
    "gemma_routing_post_topk_cpu",
)
FOR_SPARSE_KERNELS = ("_dsa_kv_cache_dtype_default", "_dsa_split_backend_resolution")


def install() -> None:
    for name in ABSENT_OPERATORS:
        vars(torch.ops.sgl_kernel).setdefault(name, platform.absent(name))
    _install_recurrent()
    _install_sparse()
    _install_gemma()
    _install_layered()

    @on_import("sglang.srt.mem_cache.kv_cache_configurator")
    def _(module: Any) -> None:
        def configure(stock: Any, *args: Any, **kwargs: Any) -> Any:
            """On a CPU it would take fp8 only with Intel's kernels."""
            with swapped(module, current_platform=_NoCpu(module.current_platform)):
                return stock(*args, **kwargs)

        wrap(module.KVCacheConfigurator, "configure", configure)

    @on_import("sglang.srt.layers.moe.fused_moe_native")
    def _(module: Any) -> None:
        wrap(module, "moe_forward_native", _any_experts)


class _NoCpu(wrapt.ObjectProxy):
    def is_cpu(self) -> bool:
        return False


def _any_experts(stock: Any, layer: Any, x: Tensor, routing: Any, config: Any) -> Tensor:
    """SGLang's have a gate. Nemotron's square a ReLU instead."""
    if config.activation != "relu2":
        return torch.as_tensor(stock(layer, x, routing, config))
    weights, chosen, _ = routing
    inner = torch.einsum("td,tkid->tki", x, layer.w13_weight[chosen.long()]).relu().square()
    outputs = torch.einsum("tki,tkdi->tkd", inner, layer.w2_weight[chosen.long()])
    return (outputs * weights[..., None]).sum(1).to(x.dtype)


def _install_gemma() -> None:
    @on_import("sglang.srt.models.gemma4_causal")
    def _(module: Any) -> None:
        if hasattr(module, "_is_cpu"):  # without its CPU kernels it has paths in plain torch
            module._is_cpu = False

    @on_import("sglang.srt.speculative.frozen_kv_mtp_worker_v2")
    def _(module: Any) -> None:
        wrap(module.FrozenKVMTPDraftWorker, "_capture_cuda_graphs", _capture_assistant)


def _capture_assistant(stock: Any, drafter: Any) -> None:
    """SGLang gives it graphs only on CUDA."""
    target = drafter.target_worker
    with swapped(target, device="cuda" if platform.imitating_graphs() else target.device):
        stock(drafter)


def _install_layered() -> None:
    @on_import("sglang.srt.speculative.multi_layer_eagle_worker_v2")
    def _(module: Any) -> None:
        wrap(module.MultiLayerEagleDraftWorker, "__init__", _interpreting)
        replace(module, _is_cpu=not platform.imitating_graphs())  # which decides on graphs


def _interpreting(stock: Any, *args: Any, **kwargs: Any) -> None:
    """The kernels that fill its buffers are SGLang's own."""
    from specdial.cpu import interpreter

    interpreter.install()
    stock(*args, **kwargs)


def _as_if_on_cuda(module: Any, stock: Any, *args: Any, **kwargs: Any) -> None:
    with swapped(module, get_platform=lambda: SimpleNamespace(is_cuda=True)):
        stock(*args, **kwargs)


def _install_recurrent() -> None:
    @on_import("sglang.srt.arg_groups.mamba_hook")
    def _(module: Any) -> None:
        if hasattr(module, "_platform_supports_mamba_cache_extra_buffer"):
            replace(module, _platform_supports_mamba_cache_extra_buffer=lambda: True)
        else:  # Before 0.5.22 it asks for the platform.
            wrap(module, "validate_mamba_extra_buffer", functools.partial(_as_if_on_cuda, module))

    @on_import(f"{LAYERS}.linear.kernels.gdn_triton")
    def _(module: Any) -> None:
        from specdial.cpu import recurrent

        replace(
            module,
            chunk_gated_delta_rule=recurrent.delta_prefill,
            fused_sigmoid_gating_delta_rule_update=recurrent.delta_step,
        )

    @on_import(f"{LAYERS}.linear.gdn_backend")
    def _(module: Any) -> None:
        from specdial.cpu import recurrent

        replace(
            module,
            causal_conv1d_fn=recurrent.conv_prefill,
            causal_conv1d_update=recurrent.conv_step,
            fused_gdn_gating=recurrent.gates,
        )
        module.FLA_CHUNK_SIZE = recurrent.CHUNK

    @on_import("sglang.kernels.ops.attention.linear.gdn_replayssm_spec_decode")
    def _(module: Any) -> None:
        wrap(module, "gdn_replayssm_spec_decode", _with_dense_gates)

    @on_import(f"{LAYERS}.mamba.mamba")
    def _(module: Any) -> None:
        from specdial.cpu import recurrent, state_space

        replace(
            module,
            mamba_chunk_scan_combined=state_space.prefill,
            selective_state_update=state_space.step,
        )
        for suffix in ("", "_triton"):  # SGLang imports these only for a GPU
            vars(module)[f"causal_conv1d_fn{suffix}"] = recurrent.conv_prefill
            vars(module)[f"causal_conv1d_update{suffix}"] = recurrent.conv_step

    @on_import("sglang.kernels.ops.mamba.mamba_state_scatter_triton")
    def _(module: Any) -> None:
        from specdial.cpu import recurrent

        replace(
            module,
            fused_mamba_state_scatter_with_mask=recurrent.commit_states,
            fused_conv_window_scatter_with_mask=recurrent.commit_states,
            track_mamba_states_if_needed=recurrent.checkpoint_layer,
            track_mamba_states_all_layers=recurrent.checkpoint,
            _conv_multi_eligible=lambda pairs: False,
        )

    @on_import("sglang.srt.models.deepseek_v2")
    def _(module: Any) -> None:
        wrap(module, "get_rope_wrapper", _any_rotary)

    @on_import("sglang.srt.models.qwen2_moe")
    def _(module: Any) -> None:
        replace(module, fused_gate_sigmoid_mul_add=_add_shared_expert)

    @on_import("sglang.kernels.ops.attention.fla.fused_norm_gate")
    def _(module: Any) -> None:
        replace(module.FusedRMSNormGated, forward=_gated_norm)

    @on_import("sglang.srt.models.nemotron_h")
    def _(module: Any) -> None:
        # Its router asks for a product in another type, which torch has only on a GPU.
        torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))

    @on_import("sglang.srt.models.qwen3_5")
    def _(module: Any) -> None:
        # Without its CPU kernels it has paths in plain torch.
        replace(module, _is_cpu=False, fused_sigmoid_mul=_times_sigmoid)
        replace(module, fused_qkvzba_split_reshape_cat_contiguous=_split_projections)


def _with_dense_gates(stock: Any, *, a: Tensor, b: Tensor, **kwargs: Any) -> Any:
    """The kernel expects them as a GPU's fused split leaves them."""
    return stock(a=a.contiguous(), b=b.contiguous(), **kwargs)


def _split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, heads: int, key_width: int, width: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.split([2 * key_heads * key_width + heads * width, heads * width], dim=-1)
    return qkv.contiguous(), z.unflatten(-1, (heads, width)).contiguous(), *ba.chunk(2, dim=-1)


def _add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> None:
    routed += (x @ gate.view(-1, 1)).sigmoid() * shared


def _gated_norm(norm: Any, x: Tensor, g: Tensor) -> Tensor:
    gate = g.sigmoid() if norm.activation == "sigmoid" else torch.nn.functional.silu(g)
    return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * gate


def _times_sigmoid(x: Tensor, gate: Tensor, inplace: bool = True) -> Tensor:
    return x * gate.reshape(x.shape).sigmoid()


def _install_sparse() -> None:
    @on_import("sglang.srt.arg_groups.model_hook")
    def _(module: Any) -> None:
        wrap(module, "run_post_process_pass", _without_choosing_kernels)

    @on_import(f"{LAYERS}.dsa_backend")
    def _(module: Any) -> None:
        if hasattr(module, "uses_raw_fp8_dsa_kv_layout"):
            replace(module, uses_raw_fp8_dsa_kv_layout=lambda _: True)

    @on_import(f"{LAYERS}.dsa.dsa_indexer")
    def _(module: Any) -> None:
        replace(module.Indexer, forward_native=_index)
        wrap(module, "get_rope_wrapper", _any_rotary)
        wrap(module.Indexer, "__init__", _without_rotation)


def _without_choosing_kernels(stock: Any, server_args: Any, step: Any) -> Any:
    """Those steps ask the GPU what it is. Ours reads any type of cache, in its plain layout."""
    if server_args.device == "cpu" and step.__name__ in FOR_SPARSE_KERNELS:
        return None
    return stock(server_args, step)


def _any_rotary(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """The one for a CPU takes only DeepSeek's scaling."""
    return stock(*args, **{**kwargs, "device": None})


def _without_rotation(stock: Any, indexer: Any, *args: Any, **kwargs: Any) -> None:
    """The Hadamard transform changes no score. It only suits the keys to fp8."""
    stock(indexer, *args, **kwargs)
    indexer._maybe_rotate = lambda x: x


def _index(
    indexer: Any,
    x: Tensor,
    q_lora: Tensor,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    return_indices: bool = True,
) -> Tensor:
    from sglang.srt.model_executor.forward_context import get_attn_backend

    from specdial.cpu import sparse

    if forward_batch.forward_mode.is_idle():  # its rows are padding, and it has no plan
        return torch.full((len(x), indexer.index_topk), -1, dtype=torch.int32)
    backend = get_attn_backend()
    queries, keys, _ = indexer._get_q_k_bf16(q_lora, x, positions, False, forward_batch)
    gates = torch.nn.functional.linear(x.float(), indexer.weights_proj.weight.float())
    pages = backend.pool.get_index_k_with_scale_buffer(layer_id)
    sparse.write_keys(pages, forward_batch.out_cache_loc, keys)
    return sparse.choose(backend.plan, pages, queries, gates, indexer.index_topk)
