"""vLLM's prompt lookup, as near as SGLang's n-gram trie comes to it."""

from collections.abc import Mapping
from typing import Any

from specdial.vllm_config import keys
from specdial.vllm_config.source import ConfigError

DEFAULT_WINDOW = 5
STORED = 18  # SGLang's default length of a sequence in the trie


def fields(
    config: Mapping[str, Any], args: Any, tokens: int, warnings: list[str]
) -> tuple[dict[str, object], dict[str, object]]:
    """What the config asks for, and defaults that give way to the operator's own flags."""
    given = {key: keys.whole_number(key, config[key], 1) for key in keys.LOOKUP if key in config}
    bounds = list(given.values()) or [DEFAULT_WINDOW]  # as in vLLM, one bound copies the other
    least, most = bounds[0], bounds[-1]
    if least > most:
        raise ConfigError(f"prompt_lookup_min ({least}) is above prompt_lookup_max ({most}).")
    asked: dict[str, object] = {}
    defaults: dict[str, object] = {"speculative_ngram_max_bfs_breadth": 1}
    if hasattr(args, "speculative_ngram_branch_length"):
        (asked if given else defaults).update(
            speculative_ngram_min_match_window_size=least,
            speculative_ngram_max_match_window_size=most,
        )
        defaults["speculative_ngram_branch_length"] = max(STORED, most + tokens)
    else:
        why = "this SGLang release tries matches of every length, the longest first"
        warnings += [keys.ignored(key, why) for key in given]
        defaults["speculative_ngram_max_trie_depth"] = max(STORED, most + tokens)
    return asked, defaults
