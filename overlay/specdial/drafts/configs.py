"""Turns a draft's config.json into one flat config whose values have the right types."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdial.drafts.review import STAMP, STAMP_FORMAT
from specdial.drafts.source import UnreadableError
from specdial.drafts.tensors import MOST_TOKENS

TAP_IDS, TRAINER_TAP_IDS = "eagle_aux_hidden_state_layer_ids", "aux_hidden_states_layer_ids"
LAYER = "transformer_layer_config"  # where speculators keeps the decoder's settings
REQUIRED = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
LATENT_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")

Kind = tuple[str, Sequence[str], Callable[[Any], bool]]  # in words, its keys, and its test

_COUNTS = (
    *REQUIRED,
    *LATENT_SIZES,
    "num_hidden_layers",
    "num_key_value_heads",
    "head_dim",
    "draft_vocab_size",
    "target_vocab_size",
    "target_hidden_size",
    "max_position_embeddings",
    "num_aux_hidden_states",
    "intermediate_size_mlp",
)
_SWITCHES = (
    "tie_word_embeddings",
    "norm_before_residual",
    "norm_before_fc",
    "norm_output",
    "fc_norm",
    "use_aux_norm",
    "use_aux_hidden_state",
    "attention_bias",
    "bias",
    "use_sliding_window",
)
KINDS = (
    ("a whole number from 1 to 10^8", _COUNTS, lambda v: type(v) is int and 0 < v <= 10**8),
    # The check builds lists and arrays of these lengths.
    ("at most 1,000", ("num_hidden_layers", "num_aux_hidden_states"), lambda v: v <= 1000),
    ("at most 10^7", ("vocab_size", "draft_vocab_size"), lambda v: v <= MOST_TOKENS),
    ("a whole number", ("sliding_window",), lambda v: type(v) is int),
    (
        "a number above 0",
        ("rope_theta", "rms_norm_eps", "factor"),
        lambda v: type(v) in (int, float) and 0 < v < math.inf,
    ),
    ("true or false", _SWITCHES, lambda v: type(v) is bool),
    ("text", ("model_type", "rope_type", "type"), lambda v: type(v) is str),
    ("a list", ("architectures", "layer_types", "dismissed"), lambda v: type(v) is list),
    (
        "an object",
        ("eagle_config", "rope_scaling", "rope_parameters", LAYER, STAMP),
        lambda v: type(v) is dict,
    ),
    (
        "a list of whole numbers",
        (TAP_IDS, TRAINER_TAP_IDS),
        lambda v: type(v) is list and all(type(n) is int for n in v),
    ),
)

# Of a draft that is not EAGLE.
OTHER_KINDS = (
    (
        "a whole number",
        (
            *("num_hidden_layers", "num_target_layers", "backbone_hidden_size", "num_centroids"),
            *("mask_token_id", "dspark_noise_token_id", "markov_rank", "dspark_markov_rank"),
        ),
        lambda v: type(v) is int and abs(v) <= 10**8,
    ),
    (
        "an object",
        ("dflash_config", "dspark_config", "text_config", LAYER),
        lambda v: type(v) is dict,
    ),
    (
        "a list of whole numbers",
        ("target_layer_ids", "dspark_target_layer_ids", "aux_hidden_state_layer_ids"),
        lambda v: type(v) is list and all(type(n) is int for n in v),
    ),
)

# What transformers assumes for a key that is left out.
_LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "num_hidden_layers": 32}
_QWEN = {**_LLAMA, "max_position_embeddings": 32768, "num_key_value_heads": 32}
_DEEPSEEK = {**_LLAMA, "max_position_embeddings": 4096}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "phi3": {**_LLAMA, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    "mistral": {**_LLAMA, "max_position_embeddings": 131072, "num_key_value_heads": 8},
    "llama4_text": {
        **_LLAMA,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "kimi_k2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
}


def flatten(stored: Mapping[str, Any], place: str) -> dict[str, Any]:
    try:
        config = copy.deepcopy(dict(stored))
    except RecursionError:
        raise UnreadableError(f"{place} is nested too deep. Fetch it again.") from None
    require_types(config, place, KINDS)
    if layer := config.pop(LAYER, None):
        config |= {
            key: value
            for key, value in layer.items()
            if key not in ("architectures", "tie_word_embeddings")
        }
    if missing := [key for key in REQUIRED if config.get(key) is None]:
        raise UnreadableError(
            f"{place} is not a whole model config: it lacks {', '.join(missing)}. Use the "
            "config.json that the trainer exported with the weights."
        )
    if (config.get(STAMP) or {}).get("format", STAMP_FORMAT) != STAMP_FORMAT:
        raise UnreadableError(f"A newer specdial wrote {place}. Upgrade specdial.")
    assumed = DEFAULTS.get(config.get("model_type") or "", _LLAMA)
    return config | {key: value for key, value in assumed.items() if key not in config}


def require_types(config: Mapping[str, Any], place: str, kinds: Sequence[Kind]) -> None:
    for kind, keys, fits in kinds:
        for key in keys:
            value = config.get(key)
            if value is not None and not fits(value):
                raise UnreadableError(f"{place}: {key} is {value!r:.60}. Make it {kind}.")
            if isinstance(value, dict):
                require_types(value, place, kinds)
