"""Answers a request for no new tokens as a plain server does.

Under speculation SGLang samples a token for such a request all the same, since the draft needs one.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

# A plain server scores these positions in a pass of another kind, which gives a draft nothing.
POSITIONS = ("token_indices_to_pool", "multi_item_delimiter_indices")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def generate(stock: Any, obj: Any, request: Any = None) -> Any:
    """Around the tokenizer manager's `generate_request`."""
    scores = any(each and each.get("max_new_tokens") == 0 for each in _listed(obj.sampling_params))
    return _score(stock, obj, request) if scores else stock(obj, request)


async def _score(stock: Any, obj: Any, request: Any) -> AsyncIterator[Any]:
    """SGLang answers a ValueError with HTTP 400."""
    for field in POSITIONS:
        if getattr(obj, field, None):
            raise ValueError(
                f"Scoring at chosen positions ({field}) does not work with speculative decoding. "
                "Score each item in a request of its own, or use a server that does not speculate."
            )
    async with contextlib.aclosing(stock(obj, request)) as events:
        async for event in events:
            for meta in (reply["meta_info"] for reply in _listed(event)):
                if meta.get("output_token_logprobs") and not meta["completion_tokens"]:
                    meta["output_token_logprobs"] = []
                    if "output_token_logprobs_length" in meta:
                        meta["output_token_logprobs_length"] = 0
            yield event
