"""vLLM's keys, and what becomes of those that SGLang has no flag for."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from specdial import numbers
from specdial.vllm_config.source import ConfigError

TOKENS = "num_speculative_tokens"
DISABLE = "disable_by_batch_size"
RANGES = "num_speculative_tokens_per_batch_size"
TREE = "speculative_token_tree"
LOOKUP = ("prompt_lookup_min", "prompt_lookup_max")
DRAFT = (
    "subfolder",
    "revision",
    "quantization",
    "attention_backend",
    "moe_backend",
    "kv_cache_dtype",
    "draft_load_config",
    "draft_tensor_parallel_size",
)
SAMPLING = ("draft_sample_method", "rejection_sample_method")
MAPPED = ("method", "model", TOKENS, DISABLE, RANGES, TREE, *LOOKUP, *DRAFT, *SAMPLING)

# The output is the same without these.
IGNORED = (
    "max_model_len",
    "enforce_eager",
    "code_revision",
    "disable_padded_drafter_batch",
    "use_local_argmax_reduction",
    "index_share_for_mtp_iteration",
    "disable_eagle_block_drop",
    "draft_lm_head_quantization",
    "enable_adaptive_verification",
    "dspark_draft_topk",
    "xpress_topc",
    "speculator_options",
    "draft_decode_context_parallel_size",
    "draft_enable_eplb",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
    "draft_temperature_scale",
    "parallel_drafting",  # a draft that needs it is stopped by the draft check
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
)
ON_BY_DEFAULT = ("draft_enable_eplb",)
# These change how a draft is read, or which tokens are accepted.
REFUSED = (
    "use_heterogeneous_vocab",
    "synthetic_acceptance_rates",
    "synthetic_acceptance_length",
    "fly_window_size",
    "fly_entropy_threshold",
    "fly_entropy_top_k",
)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), 1)
    return f"Did you mean {close[0]!r}? " if close else ""


def screen(config: Mapping[str, Any]) -> list[str]:
    """Refuses what is unknown or cannot be honoured, and returns warnings for the rest."""
    known = (*MAPPED, *IGNORED, *REFUSED)
    for key, value in config.items():
        if key not in known:
            raise ConfigError(
                f"unknown key {key!r}. {suggestion(key, known)}"
                f"The main keys are method, model, {TOKENS}, {DISABLE} and {RANGES}."
            )
        if key in REFUSED and value is not False:
            raise ConfigError(f"SGLang has no equivalent of {key}. Remove it.")
    changed = (key for key, value in config.items() if value is not (key in ON_BY_DEFAULT))
    return [ignored(key) for key in changed if key in IGNORED]


def ignored(key: str, why: str = "SGLang has no equivalent") -> str:
    return f"{key} is ignored: {why}"


def whole_number(name: str, value: object, least: int) -> int:
    number = numbers.whole_number(str(value).strip().removesuffix(".0"), least)  # vLLM takes 3.0
    if number is None:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return number


def text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ConfigError(f"{name} must be text, not {value!r}. Put it in quotes.")
    return value.strip()
