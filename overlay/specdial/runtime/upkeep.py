"""Decides at start-up whether a draft gets the fill, or is kept warm with its own extend."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from specdial.runtime.fill import Eagle3Fill, mismatch

DRAFTS = ("LlamaForCausalLMEagle3",)
# These store K and V as the layer hands them over, through the pool's own method.
BACKENDS = ("flashinfer", "triton", "fa3", "trtllm_mha", "torch_native", "intel_amx")
POOLS = ("MHATokenToKVPool",)
TRIAL_TOKENS = 8


class Trial(NamedTuple):
    """A prompt of made-up states and tokens, in the first row of the request table."""

    hidden: torch.Tensor
    tokens: torch.Tensor
    slots: torch.Tensor


def unlisted_by_config(draft: Any, target: Any, backends: list[str], kv_dtype: Any) -> str | None:
    """Why the fill does not cover these ModelConfigs, or None if it does."""
    config = draft.hf_config
    if config.architectures[0] not in DRAFTS:
        return f"there is no fill for {config.architectures[0]}"
    if config.num_hidden_layers != 1:
        return "the draft has more than one layer"
    if draft.quantization is not None:
        return "the draft is quantised"
    if target.is_multimodal or "mrope_section" in (getattr(config, "rope_scaling", None) or {}):
        return "the model is multimodal"
    if kv_dtype != draft.dtype:
        return f"there is no fill for a KV cache of {kv_dtype}"
    if unknown := [name for name in backends if name not in BACKENDS]:
        return f"there is no fill for the {unknown[0]} attention backend"
    return None


def unlisted(draft: Any, target: Any, backends: list[str]) -> str | None:
    """The same for loaded model runners."""
    pool = draft.token_to_kv_pool
    reason = unlisted_by_config(draft.model_config, target.model_config, backends, pool.dtype)
    if not reason and type(pool).__name__ not in POOLS:
        return f"there is no fill for a {type(pool).__name__}"
    return reason


@torch.no_grad()
def check(fill: Eagle3Fill, draft: Any, extend: Callable[[Trial], None]) -> str | None:
    """Compares the fill with a real draft extend, on an idle server."""
    device, config = draft.device, draft.model_config
    table, pool = draft.req_to_token_pool.req_to_token, draft.token_to_kv_pool
    seeded = torch.Generator().manual_seed(0)
    hidden = torch.randn(TRIAL_TOKENS, fill.model.fc.in_features, generator=seeded)
    tokens = torch.randint(config.vocab_size, (TRIAL_TOKENS,), generator=seeded)
    positions = torch.arange(TRIAL_TOKENS, device=device)
    # The first page is the pool's padding.
    trial = Trial(hidden.to(device, config.dtype), tokens.to(device), positions + pool.page_size)

    def take_written() -> list[torch.Tensor]:
        caches = pool.get_kv_buffer(fill.layer.self_attn.attn.layer_id)
        written = [cache[trial.slots] for cache in caches]
        for cache in caches:
            cache[trial.slots] = 0
        return written

    table[0, :TRIAL_TOKENS] = trial.slots.to(table.dtype)
    extend(trial)
    expected = take_written()
    table[0, :TRIAL_TOKENS] = 0
    fill.write(fill.features(trial.hidden), trial.tokens, positions, trial.slots)
    return next(filter(None, map(mismatch, expected, take_written())), None)


def agreed(fault: str | None, group: Any) -> str | None:
    """The first fault of any rank."""
    faults: list[str | None] = [fault] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
    return next(filter(None, faults), None)
