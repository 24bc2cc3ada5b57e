"""The parameters that SGLang builds for a draft's config, under their canonical names."""

from specdial.catalog.loaders import QK_NORM, QWEN1
from specdial.drafts.review import Review
from specdial.drafts.rules import taps

Shapes = dict[str, tuple[int, ...]]


def parameters(review: Review) -> tuple[Shapes, Shapes]:
    """Those that the draft must have, and those that it may."""
    config, width = review.config, review.width
    required: Shapes = {}
    # Whether the draft needs these two is for the rules on sharing.
    optional: Shapes = {"embed_tokens.weight": (config["vocab_size"], width)}
    if review.is_eagle3:
        optional["lm_head.weight"] = (config.get("draft_vocab_size") or config["vocab_size"], width)
        required["norm.weight"], optional["fc.bias"] = (width,), (width,)
        count, tap = taps.count(review), review.target.width
        (required if taps.uses_taps(review) else optional)["fc.weight"] = (width, count * tap)
        if config.get("bias") and taps.uses_taps(review):
            required["fc.bias"] = (width,)
        if config.get("norm_before_fc"):
            required["input_norm.weight"] = (count * tap,)
        if config.get("fc_norm"):
            required |= {f"fc_norm.{index}.weight": (tap,) for index in range(count)}
    else:
        required |= {"fc.weight": (width, 2 * width), "fc.bias": (width,)}
    for index in range(config["num_hidden_layers"]):
        for shapes, part in zip((required, optional), _layer(review, index), strict=True):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in part.items()}
    return required, optional


def _layer(review: Review, index: int) -> tuple[Shapes, Shapes]:
    config, width = review.config, review.width
    inner = config["intermediate_size"]
    if config["model_type"] == "llama4_text":
        inner = config.get("intermediate_size_mlp") or 16384
    inputs = 2 * width if review.is_eagle3 and index == 0 else width
    modules = _latent(review, inputs) if review.is_latent else _attention(review, index, inputs)
    if review.has(f"layers.{index}.mlp.gate_up_proj"):
        modules["mlp.gate_up_proj"] = (2 * inner, width)
    else:
        modules |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    modules |= {"mlp.down_proj": (width, inner), "post_attention_layernorm": (width,)}

    optional: Shapes = {}
    if review.is_eagle3:
        modules["hidden_norm"] = (width,)
    if review.is_eagle3 == (index == 0):
        modules["input_layernorm"] = (width,)
    elif review.is_eagle3:
        optional["input_layernorm.weight"] = (width,)  # built, but not used
    # SGLang starts these at zero, so they may be left out.
    everywhere = config.get("attention_bias") or (config.get("bias") and not review.is_eagle3)
    for name, shape in modules.items():
        if name == "self_attn.o_proj":
            biased = (everywhere or config.get("bias")) and review.architecture != QWEN1
        else:
            projects = name.startswith("self_attn.") and name.endswith("_proj")
            biased = projects and (everywhere or review.architecture == QWEN1)
        if biased:
            optional[f"{name}.bias"] = shape[:1]
    return {f"{name}.weight": shape for name, shape in modules.items()}, optional


def _attention(review: Review, index: int, inputs: int) -> Shapes:
    config = review.config
    size = config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    modules: Shapes = {"o_proj": (review.width, queries)}
    if review.has(f"layers.{index}.self_attn.qkv_proj"):
        modules["qkv_proj"] = (queries + 2 * keys, inputs)
    else:
        modules |= {"q_proj": (queries, inputs), "k_proj": (keys, inputs), "v_proj": (keys, inputs)}
    if config.get(QK_NORM) and review.is_eagle3:
        modules |= {"q_norm": (size,), "k_norm": (size,)}
    return {f"self_attn.{name}": shape for name, shape in modules.items()}


def _latent(review: Review, inputs: int) -> Shapes:
    config = review.config
    heads, query, latent = (
        config[key] for key in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, rotated, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    modules: Shapes = {
        "q_a_proj": (query, inputs),
        "q_a_layernorm": (query,),
        "q_b_proj": (heads * (plain + rotated), query),
        "kv_a_proj_with_mqa": (latent + rotated, inputs),
        "kv_a_layernorm": (latent,),
        "kv_b_proj": (heads * (plain + value), latent),
        "o_proj": (review.width, heads * value),
    }
    return {f"self_attn.{name}": shape for name, shape in modules.items()}
