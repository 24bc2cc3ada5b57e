"""The KV cache that a launch will get, worked out before any weights are loaded."""

from typing import Any

from sglang.srt.environ import envs

from specdial.catalog import methods
from specdial.control.settings import STOCK_DEPTH
from specdial.drafts.source import Source, UnreadableError
from specdial.releases.common import launch, shapes
from specdial.releases.common.preview import Preview

INDEX = "model.safetensors.index.json"
KV_ITEM_BYTES = {"bf16": 2, "bfloat16": 2, "fp4_e2m1": 0.5}  # other named types take one
# SGLang's default, which later releases fill in only as the server starts.
SLIDING_TOKENS = 0.8  # for each token of the layers that see the whole context


def is_hybrid(config: Any) -> bool:
    return hasattr(type(config.hf_text_config), "mamba2_cache_params")


def weight_bytes(preview: Preview) -> float | None:
    """On one rank, or None if the target's checkpoint does not say."""
    args = preview.args
    target = _checkpoint_bytes(args.model_path, args.revision)
    if target is None:
        return None
    draft, path = None, args.speculative_draft_model_path
    if path not in (None, args.model_path):
        draft = _checkpoint_bytes(path, args.speculative_draft_model_revision)
    shared = _attention_bytes(preview.target)  # by fewer ranks, under DP attention
    rest = target + (draft or 0) - shared
    return float(rest / args.tp_size + shared / launch.attention_tp_size(args))


def _attention_bytes(target: Any) -> float:
    """Of the attention layers' weights and the embeddings, roughly."""
    hidden, heads = target.hidden_size, target.num_attention_heads
    if launch.has_latent_attention(target):
        queries = heads * (target.qk_nope_head_dim + target.qk_rope_head_dim)
        rank = getattr(target.hf_text_config, "q_lora_rank", None)
        layer = rank * (hidden + queries) if rank else hidden * queries
        latents = 2 * heads * (target.qk_nope_head_dim + target.v_head_dim)  # SGLang keeps a copy
        layer += target.kv_lora_rank * (hidden + latents) + heads * target.v_head_dim * hidden
    else:
        all_heads = heads + target.get_total_num_kv_heads()
        layer = hidden * all_heads * (target.head_dim + target.v_head_dim)
    item = target.dtype.itemsize
    weights = layer * target.num_hidden_layers * (1 if target.quantization else item)
    return float(weights + target.vocab_size * hidden * item)


def _checkpoint_bytes(name: str, revision: str | None) -> int | None:
    try:
        source = Source(name, revision)
        if INDEX in source.files:
            return source.json(INDEX).get("metadata", {}).get("total_size")
    except UnreadableError:
        return None
    files = source.folder.glob("*.safetensors") if source.folder else ()
    return sum(file.stat().st_size for file in files) or None


def token_bytes(preview: Preview) -> float:
    """Of one token on one rank."""
    shared = methods.named(preview.args.speculative_algorithm).upkeep == methods.SHARED
    in_a_ring = getattr(preview.args, "speculative_dflash_draft_kv_ring", False)
    draft = None if shared or in_a_ring else preview.draft
    drafts = [draft] * max(shapes.draft_layers(preview.args), 1) if draft else []
    return sum(_token_bytes(preview, config) for config in (preview.target, *drafts))


def _token_bytes(preview: Preview, config: Any) -> float:
    args = preview.args
    if config is preview.target and is_hybrid(config):
        attending = getattr(config.hf_text_config, "full_attention_layer_ids", None) or [0]
        return len(attending) * _layer_bytes(args, config)
    if config is not preview.target or not config.is_hybrid_swa:
        return shapes.layers(preview, config) * _layer_bytes(args, config)
    sliding = (
        0 if window_request_bytes(args, config) else args.swa_full_tokens_ratio or SLIDING_TOKENS
    )
    whole = len(config.full_attention_layer_ids or ()) * _layer_bytes(args, config)
    return float(whole + sliding * _window_bytes(args, config)) or _layer_bytes(args, config)


def _item_bytes(args: Any, config: Any) -> float:
    named = args.kv_cache_dtype
    return float(config.dtype.itemsize if named == "auto" else KV_ITEM_BYTES.get(named, 1))


def _layer_bytes(args: Any, config: Any) -> float:
    if launch.has_latent_attention(config):
        values = config.kv_lora_rank + config.qk_rope_head_dim
    else:
        heads = max(config.get_total_num_kv_heads() // launch.attention_tp_size(args), 1)
        values = heads * (config.head_dim + config.v_head_dim)
    index_keys = getattr(config.hf_text_config, "index_head_dim", None) or 0  # of a byte each
    return float(values * _item_bytes(args, config) + index_keys)


def _window_bytes(args: Any, target: Any) -> float:
    """Of one token in all the sliding layers."""
    heads = target.get_swa_num_kv_heads(launch.attention_tp_size(args))
    values = heads * (target.swa_head_dim + target.swa_v_head_dim)
    layers = len(getattr(target, "swa_attention_layer_ids", None) or ())
    return float(layers * values * _item_bytes(args, target))


def window_request_bytes(args: Any, target: Any) -> float:
    """Without the radix cache, later releases keep a window for each request of the cap."""
    uncached = args.disable_radix_cache or args.disaggregation_mode == "decode"
    if not (uncached and target.is_hybrid_swa and hasattr(args, "cuda_graph_config")):
        return 0
    width = args.speculative_num_draft_tokens or STOCK_DEPTH + 1
    slots = shapes.window(target) + (envs.SGLANG_SWA_EVICTION_INTERVAL.get() + 2) * width
    return float(slots * _window_bytes(args, target))


def request_bytes(preview: Preview) -> float:
    """Of the KV cache's memory, that each request of the cap takes on one rank."""
    args, needed = preview.args, window_request_bytes(preview.args, preview.target)
    if getattr(args, "speculative_dflash_draft_kv_ring", False):
        rows = shapes.window(preview.draft) + args.speculative_num_draft_tokens
        needed += rows * _token_bytes(preview, preview.draft)
    return needed
