"""Which method a config means, and how many tokens it drafts."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from specdial.catalog import methods
from specdial.drafts import identify
from specdial.vllm_config import keys
from specdial.vllm_config.source import ConfigError

ALGORITHMS = {each.vllm_name: each.algorithm for each in methods.every() if each.vllm_name}
ALGORITHMS.setdefault("dfly", "DFLY")  # SGLang serves it, but it cannot be switched
SUFFIX, SUFFIX_TOKENS = "suffix", 8  # It becomes lookup alone, in n-gram's worker.
ALGORITHMS[SUFFIX] = "NGRAM"
ALIASES = {"ngram_gpu": "ngram", "[ngram]": "ngram"}
OWN_FLAGS = (identify.DSPARK, identify.DFLASH)  # the methods whose name is their algorithm's
# These draft a block in one pass. A release that has one has a flag for its size.
BLOCKS = {name: f"speculative_{name}_block_size" for name in (*OWN_FLAGS, "dfly")}
ABSENT = (
    "single_forward",
    "double_forward",
    "medusa",
    "mlp_speculator",
    "custom_class",
    "extract_hidden_states",
)
MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def known(given: str) -> str:
    name = ALIASES.get(given.lower(), given.lower())
    name = "mtp" if name.endswith("_mtp") else name
    if name in ALGORITHMS:
        return name
    choices = f"Use one of {', '.join(ALGORITHMS)}"
    if name in ABSENT:
        raise ConfigError(f"SGLang has no equivalent of method {name}. {choices}.")
    raise ConfigError(f"unknown method {given!r}. {keys.suggestion(name, ALGORITHMS)}{choices}.")


def detect(model: str, revision: str | None, target: str) -> tuple[str, str]:
    """The method of a draft, and what showed it."""
    config = identify.config_of(model, revision) or {}
    if kind := config.get("speculators_model_type"):
        return known(str(kind)), "its speculators config"
    # A target may hold both MTP layers and a DSpark draft.
    if model == target and mtp_layers(config):
        return "mtp", "the target's config"
    if kind := identify.kind_by_config(config):
        return known(kind), "its config"
    if found := identify.method_of(model, revision):
        return found, "its tensors"
    if config.get("model_type") in ABSENT or str(config.get("model_type")).endswith("_mtp"):
        return known(config["model_type"]), "its config"
    # The last part only, so that eagle-runs/my-eagle3 is EAGLE-3, and eagle-runs/small is neither.
    name = re.split(r"[/\\]", model.rstrip("/\\"))[-1].lower()
    for pattern, method in ((r"eagle[-_]?3(?![0-9.]*b)", "eagle3"), ("eagle", "eagle")):
        if re.search(pattern, name):
            return method, "its name"
    for method in OWN_FLAGS:
        if method in name:
            return method, "its name"
    if re.search(r"nextn|\bmtp\b|gemma-?4.*assistant", name.replace("_", "-")):
        return "mtp", "its name"
    return "draft_model", "the lack of any other sign"


def mtp_layers(config: Mapping[str, Any]) -> int | None:
    parts = (config, config.get("text_config") or {})
    return next((part[key] for part in parts for key in MTP_LAYERS if part.get(key)), None)


def tokens(config: Mapping[str, Any], method: str, model: str | None, revision: str | None) -> int:
    chain = _chain_length(config[keys.TREE]) if keys.TREE in config else None
    given = config.get(keys.TOKENS, chain)
    if given is None and method == SUFFIX:
        given = SUFFIX_TOKENS
    if given is None and model is not None:
        given = _own_tokens(identify.config_of(model, revision) or {}, method)
    if given is None:
        raise ConfigError(f'{keys.TOKENS} is missing. Add it, for example "{keys.TOKENS}": 3.')
    count = keys.whole_number(keys.TOKENS, given, 1)
    if chain not in (None, count):
        raise ConfigError(
            f"{keys.TREE} has {chain} tokens, and {keys.TOKENS} is {count}. Drop one."
        )
    return count


def _own_tokens(config: Mapping[str, Any], method: str) -> object:
    if (declared := identify.declared_tokens(config)) is not None:
        return declared
    if method in BLOCKS:
        return _own_block(config, method)
    return config.get("n_predict") or (mtp_layers(config) if method == "mtp" else None)


def _own_block(config: Mapping[str, Any], method: str) -> int | None:
    """DSpark's block size counts the drafts. The others' counts the token before them too."""
    nested = config.get("dflash_config")
    sizes = (
        config.get(f"{method}_block_size"),
        nested.get("block_size") if isinstance(nested, dict) else None,
        config.get("block_size"),
    )
    size = next((size for size in sizes if type(size) is int), None)
    return size if size is None or method == identify.DSPARK else size - 1


def _chain_length(tree: object) -> int:
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        paths: Any = ast.literal_eval(tree.strip()) if isinstance(tree, str) else tree
        paths = sorted(map(list, paths))
        if paths and paths == [[0] * (depth + 1) for depth in range(len(paths))]:
            return len(paths)
    raise ConfigError(
        f"{keys.TREE} must be a chain, like [(0,), (0, 0)], since SGLang picks a tree's shape "
        "anew at each step. For a tree, use SGLang's own flags, with --speculative-eagle-topk."
    )
