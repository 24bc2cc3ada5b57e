"""What the fill and catching up cover, and the start-up check of the fill."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from specdial.runtime.upkeep.fill import Eagle3Fill, mismatch
from specdial.runtime.upkeep.forward_fill import ForwardFill
from specdial.runtime.upkeep.layer_fills import EagleFill, LayerFill, NextNFill

Fill = Eagle3Fill | LayerFill | ForwardFill
# These have a shorter way than their own forward pass, which leaves out the queries.
DRAFTS: dict[str, type[Eagle3Fill | LayerFill]] = {
    "LlamaForCausalLMEagle3": Eagle3Fill,
    "LlamaForCausalLMEagle": EagleFill,
    "Qwen2ForCausalLMEagle": EagleFill,
    "DeepseekV3ForCausalLMNextN": NextNFill,
    "Glm4MoeForCausalLMNextN": NextNFill,
}
# These store K and V as the layer hands them over, through the pool's own method.
BACKENDS = (
    *("flashinfer", "triton", "fa3", "trtllm_mha", "torch_native", "intel_amx"),
    *("flashmla", "cutlass_mla", "trtllm_mla"),
)
ERNIE = "ernie55"  # the backend of every launch of ERNIE 5.5
POOLS = ("MHATokenToKVPool", "MLATokenToKVPool")
HYBRID_POOL = "HybridLinearKVPool"  # a plain one for the layers that have attention
SPARSE_KEYS = ("index_topk", "indexer_n_heads", "sparse_attention_config")
TRIAL_TOKENS = 8


class Trial(NamedTuple):
    """A pass of the draft outside SGLang's own steps."""

    hidden: torch.Tensor | None  # a draft model takes no states
    tokens: torch.Tensor
    slots: torch.Tensor
    spans: Sequence[tuple[int, int, int]] = ((0, 0, TRIAL_TOKENS),)  # table row, start and end


def is_sparse(model: Any) -> bool:
    """Whether this ModelConfig's attention reads only what an indexer picks."""
    config = model.hf_text_config
    return any(getattr(config, name, None) for name in SPARSE_KEYS)


def has_one_layer(draft: Any) -> bool:
    """An MTP draft has its target's config, and SGLang's worker runs one of its layers."""
    configs = (draft.hf_config, draft.hf_text_config)
    is_mtp = any(getattr(config, "num_nextn_predict_layers", None) for config in configs)
    return is_mtp or draft.hf_text_config.num_hidden_layers == 1


def why_not_by_rows(draft: Any, backends: Sequence[str], pool: str) -> str | None:
    """Why this draft's cache cannot be written without the metadata of its attention."""
    if is_sparse(draft):
        return "the draft's sparse attention keeps keys of its own"
    if unknown := [name for name in backends if name not in BACKENDS]:
        return f"specdial cannot write its cache under the {unknown[0]} attention backend"
    if pool not in (*POOLS, HYBRID_POOL):
        return f"specdial cannot write its cache in a {pool}"
    return None


def unlisted_by_config(draft: Any, target: Any, backends: list[str], kv_dtype: Any) -> str | None:
    """Why the shorter way does not cover these ModelConfigs, or None if it does."""
    config = draft.hf_config
    if config.architectures[0] not in DRAFTS:
        return f"specdial cannot write the cache of {config.architectures[0]}"
    kind = DRAFTS[config.architectures[0]]
    if kind is not NextNFill and config.num_hidden_layers != 1:  # MTP shares the target's config
        return "the draft has more than one layer"
    if kind is Eagle3Fill and draft.quantization is not None:
        return "the draft is quantised"
    if getattr(config, "index_topk", None):
        return "the draft's sparse attention keeps keys of its own"
    if target.is_multimodal or "mrope_section" in (getattr(config, "rope_scaling", None) or {}):
        return "the model is multimodal"
    if kv_dtype != draft.dtype:
        return f"specdial cannot write a KV cache of {kv_dtype}"
    if unknown := [name for name in backends if name not in BACKENDS]:
        return f"specdial cannot write its cache under the {unknown[0]} attention backend"
    return None


def attention_ranks(args: Any) -> int:
    """The ranks between which SGLang divides the cap on requests. Replicas each get all of it."""
    if hasattr(args, "attn_dp_size"):
        return int(args.attn_dp_size)
    return int(args.dp_size) if args.enable_dp_attention else 1


def why_no_catch_up(args: Any, draft: Any, target: Any) -> str | None:
    """Why a draft model must be kept warm. `args` are the server's; the others, ModelConfigs."""
    if getattr(args, "enable_dp_attention", False) or getattr(args, "attn_dp_size", 1) > 1:
        return "DP ranks would be behind by different amounts"
    if args.enable_hierarchical_cache or args.disaggregation_mode != "null":
        return "its KV cache is copied elsewhere"
    if target.is_multimodal:
        return "the model is multimodal"
    if draft.is_hybrid_swa:
        return "its sliding window has a KV pool of its own"
    return None


@torch.no_grad()
def check(fill: Fill, draft: Any, extend: Callable[[Trial], None], width: int = 0) -> str | None:
    """Compares the fill with a real draft extend, on an idle server.

    `width` is that of the target's states, which a listed draft knows itself.
    """
    device, config = draft.device, draft.model_config
    table, pool = draft.req_to_token_pool.req_to_token, draft.token_to_kv_pool
    seeded = torch.Generator().manual_seed(0)
    if not width:
        width = fill.model.fc.in_features if isinstance(fill, Eagle3Fill) else config.hidden_size
    hidden = torch.randn(TRIAL_TOKENS, width, generator=seeded).to(device, config.dtype)
    tokens = torch.randint(config.vocab_size, (TRIAL_TOKENS,), generator=seeded)
    positions = torch.arange(TRIAL_TOKENS, device=device)
    # The first page is the pool's padding.
    trial = Trial(hidden, tokens.to(device), positions + pool.page_size)

    def take_written() -> list[torch.Tensor]:
        caches = pool.get_kv_buffer(0)
        start = pool.page_size  # of the trial's slots. torch cannot gather fp8, but can slice it.
        written = [cache[start : start + TRIAL_TOKENS].clone() for cache in caches]
        for cache in caches:
            cache[start : start + TRIAL_TOKENS].zero_()
        return written

    table[0, :TRIAL_TOKENS] = trial.slots.to(table.dtype)
    extend(trial._replace(hidden=hidden.clone()))
    expected = take_written()
    table[0, :TRIAL_TOKENS] = 0
    try:
        fill.write(fill.features(hidden), trial.tokens, positions, trial.slots)
    except Exception as error:  # whatever it is, the draft has a slower way
        return f"the shortcut that writes its cache fails with {error!r}"
    return next(filter(None, map(mismatch, expected, take_written())), None)


def agreed(fault: str | None, group: Any) -> str | None:
    """The first fault of any rank."""
    faults: list[str | None] = [fault] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
    return next(filter(None, faults), None)
