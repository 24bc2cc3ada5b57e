"""How long a prompt must be to reach what the self-check's short ones never do."""

from typing import Any, NamedTuple

from specdial.runtime.selfcheck.comparison import PROMPT_LENGTHS

LONGEST = 20_000  # tokens. Each path prefills it, so a longer one would hold up start-up.


class Edge(NamedTuple):
    """A length of text at which attention starts to work in another way."""

    name: str
    tokens: int
    wanted: int  # the length that shows a fault beyond it well


def indexed_tokens(config: Any) -> int:
    """How many tokens a sparse indexer keeps, from the text model's config. 0 if it has none."""
    blocks = getattr(config, "sparse_attention_config", None) or {}
    blocks = blocks if isinstance(blocks, dict) else vars(blocks)
    # DeepSeek-V4's indexer picks among runs of four tokens.
    run = 4 if 4 in (getattr(config, "compress_ratios", None) or ()) else 1
    return int(
        run * (getattr(config, "index_topk", None) or 0)
        or getattr(config, "indexer_budget", None)
        or blocks.get("sparse_topk_blocks", 0) * blocks.get("sparse_block_size", 0)
    )


def edges(window: int | None, config: Any, page: int, context: int) -> list[Edge]:
    """Those that a request to this server can cross, and that the short prompts do not."""
    window, kept = max(window or 0, 0), indexed_tokens(config)
    found = [
        # A few keys too many among thousands would move the logits less than noise does.
        Edge(f"text beyond the sliding window of {window} tokens", window, window * 5 // 4 + 4),
        # An indexer that keeps nearly all would keep a token whatever its key is.
        Edge(f"text beyond the indexer's top {kept} tokens", kept, 2 * kept),
        Edge(f"text beyond a page of {page} tokens", page - 2, page - 1),
    ]
    return [e for e in found if e.wanted > max(PROMPT_LENGTHS) and e.tokens < context - 2]


def length(wanted: list[Edge], page: int, room: int) -> int:
    """Of a prompt that leaves one slot of its last page, and crosses the edges that fit in `room`.

    It is 0 if none does.
    """
    most = (min(room, LONGEST) + 1) // page * page - 1
    ends = [edge.wanted // page * page + page - 1 for edge in wanted if edge.tokens < most]
    return min(max(ends), most) if ends else 0
