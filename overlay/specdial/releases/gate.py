"""Refuses, by name, a launch or a request that uses a feature which this SGLang lacks."""

import functools
import os
from pathlib import Path
from typing import Any

from specdial.catalog import features
from specdial.errors import refuse
from specdial.patching import patcher
from specdial.patching.tree import Tree
from specdial.runtime.upkeep.coverage import attention_ranks
from specdial.wrapping import on_import, replace, wrap

# Only some releases have some of these flags.
FLAGS = {
    "replay-ssm": ("enable_linear_replayssm_spec",),
    features.LAYERED: ("enable_multi_layer_eagle",),
    features.LORA: ("enable_lora", "lora_paths"),
    "records": (
        "enable_return_routed_experts",
        "enable_return_indexer_topk",
        "enable_prefill_weight_versions",
    ),
    "priority": ("enable_priority_scheduling",),
    "parsers": ("tool_call_parser", "reasoning_parser"),
    features.WINDOWS: ("speculative_draft_window_size",),
}
WINDOW_KEYS = ("sliding_window", "sliding_window_size", "attention_chunk_size")
# The tokenizer manager's methods, which the routes and Engine call.
ROUTES = {
    features.WEIGHT_UPDATES: tuple(
        f"update_weights_from_{source}" for source in ("disk", "distributed", "ipc", "tensor")
    ),
    "sessions": ("open_session",),
}


def check_tree(release: str | None = None) -> str:
    """Stops a half-patched server, and notes what this SGLang lacks. Returns its release."""
    import sglang

    tree = Tree(Path(sglang.__file__).parent)
    release = release or patcher.release_of(tree)
    features.lacking.update(patcher.require_applied(tree, release))
    return release


def refuse_launch(args: Any, target: Any) -> None:
    """`args` are the server's, resolved."""
    algorithm = str(args.speculative_algorithm).upper()
    used = [name for name, each in features.FEATURES.items() if algorithm in each.algorithms]
    used += [name for name in FLAGS if any(getattr(args, flag, None) for flag in FLAGS[name])]
    used += ["dp-attention"] * (attention_ranks(args) > 1)
    used += [features.LORA_RUNNERS] * args.moe_runner_backend.startswith("lora")
    used += [features.PIPELINE] * (args.pp_size > 1)
    used += [features.HYBRID] * _is_hybrid(target)
    used += [features.WINDOWS] * _has_window(target)
    used += ["cpu"] * (os.environ.get("SPECDIAL_CPU") == "1")
    refuse(features.refusal(name) for name in used if name in features.lacking)


def _is_hybrid(target: Any) -> bool:
    """Every release sizes recurrent states by this property, which cannot be read yet."""
    configs = (target.hf_text_config, getattr(target.hf_config, "llm_config", target.hf_config))
    return any(hasattr(type(config), "mamba2_cache_params") for config in configs)


def _has_window(target: Any) -> bool:
    config = target.hf_text_config
    listed = any(getattr(config, key, None) for key in WINDOW_KEYS)
    listed |= "swa" in (getattr(config, "layer_types", None) or ())  # as Jet-Nemotron has it
    return bool(target.is_hybrid_swa or (listed and getattr(config, "use_sliding_window", True)))


def refuse_requests(manager: Any) -> None:
    for name in ROUTES.keys() & features.lacking.keys():
        replace(manager, **dict.fromkeys(ROUTES[name], functools.partial(_refuse, name)))
    if "ollama" in features.lacking:

        @on_import("sglang.srt.entrypoints.ollama.serving")
        def _(module: Any) -> None:
            wrap(module.OllamaServing, "handle_chat", functools.partial(_refuse, "ollama"))
            wrap(module.OllamaServing, "handle_generate", functools.partial(_refuse, "ollama"))


async def _refuse(feature: str, *_: Any, **__: Any) -> None:
    from fastapi import HTTPException

    raise HTTPException(400, str(features.refusal(feature)))
