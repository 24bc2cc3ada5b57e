"""Reuses as much of a repeated prompt as a plain server does.

Under EAGLE the radix cache is keyed by pairs of tokens, since the draft's K and V at a position
depend on the next token. SGLang limits a search to the tokens that may be reused, and those make
one pair fewer. The last token of a repeated prompt then needs the one before it computed again.
"""

from typing import Any

from specdial.wrapping import wrap


def reuse_whole(cache: Any, args: Any) -> None:
    """From 1.0.1. It hooks only the tree, since sessions and other stores count in tokens."""
    tree = getattr(cache, "tree_core", None)
    # A decode server computes no prompt, and with HiCache it adds the token itself.
    if tree is not None and tree.is_eagle and args.disaggregation_mode != "decode":
        wrap(tree, "match_prefix", _with_the_next_token)


def _with_the_next_token(stock: Any, params: Any) -> Any:
    key = params.key
    if key.limit is not None and not key.is_bigram:
        key.limit += 1
    return stock(params)
