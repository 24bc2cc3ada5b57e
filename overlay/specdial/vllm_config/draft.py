"""The keys that say how a draft is loaded and run."""

from collections.abc import Mapping
from typing import Any

from specdial.vllm_config import keys
from specdial.vllm_config.source import ConfigError


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


# For each key: SGLang's field, and its name for each of vLLM's values.
CHOICES = {
    "attention_backend": (
        "speculative_draft_attention_backend",
        {
            **_same("flashinfer", "flashmla", "cutlass_mla", "flex_attention"),
            **dict.fromkeys(("flash_attn", "flash_attn_mla"), "fa3"),
            **dict.fromkeys(("triton_attn", "triton_mla"), "triton"),
            **dict.fromkeys(("rocm_aiter_fa", "rocm_aiter_mla"), "aiter"),
            "flashinfer_mla": "trtllm_mla",
        },
    ),
    "moe_backend": (
        "speculative_moe_runner_backend",
        {
            **_same("triton", "deep_gemm", "cutlass"),
            **_same("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl"),
        },
    ),
    "kv_cache_dtype": (
        "speculative_draft_kv_cache_dtype",
        {**_same("auto", "bfloat16", "fp8_e4m3", "fp8_e5m2"), "fp8": "fp8_e4m3"},
    ),
    "load_format": (
        "speculative_draft_load_format",
        {
            **_same("auto", "pt", "safetensors", "npcache", "dummy", "sharded_state"),
            **_same("gguf", "bitsandbytes", "fastsafetensors"),
            "hf": "auto",
        },
    ),
}


def fields(config: Mapping[str, Any], args: Any, warnings: list[str]) -> dict[str, object]:
    ranks = config.get("draft_tensor_parallel_size", args.tp_size)
    if keys.whole_number("draft_tensor_parallel_size", ranks, 1) != args.tp_size:
        raise ConfigError(
            f"draft_tensor_parallel_size is {ranks}, but SGLang splits a draft as it splits the "
            f"target (--tp-size {args.tp_size}). Remove the key."
        )
    found: dict[str, object] = {
        f"speculative_draft_model_{key}": keys.text(key, config[key])
        for key in ("revision", "quantization")
        if key in config
    }
    chosen = {**config, **_loading(config.get("draft_load_config", {}), warnings)}
    for key, (field, names) in CHOICES.items():
        value = keys.text(key, chosen[key]).lower() if key in chosen else None
        if value is None or (value == "auto" and value not in names):
            continue
        if not hasattr(args, field):
            warnings.append(keys.ignored(key, "this SGLang release has no flag for it"))
        elif value in names:
            found[field] = names[value]
        else:
            raise ConfigError(
                f"SGLang has no equivalent of {key} {chosen[key]!r}. "
                f"{keys.suggestion(value, names)}Use one of {', '.join(names)}, or remove it."
            )
    return found


def _loading(value: object, warnings: list[str]) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f'draft_load_config must be like {{"load_format": "pt"}}, not {value!r}.')
    warnings += [keys.ignored(f"draft_load_config.{key}") for key in value if key != "load_format"]
    return {"load_format": value["load_format"]} if value.get("load_format") else {}


def sampling(
    config: Mapping[str, Any], args: Any, why_not: str | None, warnings: list[str]
) -> dict[str, object]:
    """Every way that is accepted here keeps the target's distribution, so each can be left out."""
    ways = {
        "probabilistic": "speculative_use_rejection_sampling",
        "block": "speculative_use_block_verification",
    }
    found: dict[str, object] = {}
    for key in filter(config.__contains__, keys.SAMPLING):
        value = keys.text(key, config[key]).lower()
        if value in ("greedy", "standard", "strict"):
            continue
        if value not in ways:
            raise ConfigError(f"SGLang has no equivalent of {key} {config[key]!r}. Remove it.")
        if why_not or not hasattr(args, ways[value]):
            warnings.append(keys.ignored(key, why_not or "this SGLang release has no flag for it"))
        else:
            found[ways[value]] = True
    return found
