"""Carries a request's opt-out from any route into its sampling parameters.

Most of SGLang's routes drop `custom_params`, and so does its router, which passes on only a few
headers. Those that start with X-Request-Id- are among them.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

SPECULATE = "speculate"  # the key in a request's custom_params
HEADER = "X-Request-Id-Speculate"


def _opts_out(holder: Any) -> bool:
    """SGLang answers a ValueError with HTTP 400."""
    custom = holder.get("custom_params") if isinstance(holder, dict) else None
    value = custom.get(SPECULATE) if isinstance(custom, dict) else None
    if value is not None and not isinstance(value, bool):
        raise ValueError(
            f"custom_params.{SPECULATE} must be true or false, without quotes, not {value!r:.40}."
        )
    return value is False


def _call_opts_out(http: Any) -> bool:
    header = http.headers.get(HEADER, "true")
    if header.lower() not in ("true", "false"):
        raise ValueError(f"The header {HEADER} must be true or false, not {header!r:.40}.")
    # The route has parsed a JSON body by now, and Starlette keeps the result.
    return _opts_out(getattr(http, "_json", None)) or header.lower() == "false"


async def check_first(stock: Any, serving: Any, body: Any, http: Any) -> Any:
    """Around a route that would answer a ValueError with HTTP 500, or with a broken stream."""
    from fastapi import HTTPException

    try:
        _call_opts_out(http)
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
    return await stock(serving, body, http)


def _marked(sampling: dict[str, Any] | None, for_the_call: bool) -> dict[str, Any] | None:
    if _opts_out(sampling) or not for_the_call:
        return sampling
    sampling = sampling or {}
    custom = {**(sampling.get("custom_params") or {}), SPECULATE: False}
    return {**sampling, "custom_params": custom}


async def generate(stock: Any, obj: Any, request: Any = None) -> AsyncIterator[Any]:
    """Around the tokenizer manager's `generate_request`, which every route and Engine calls."""
    opts_out, given = request is not None and _call_opts_out(request), obj.sampling_params
    if isinstance(given, list):
        obj.sampling_params = [_marked(each, opts_out) for each in given]
    else:
        obj.sampling_params = _marked(given, opts_out)
    async with contextlib.aclosing(stock(obj, request)) as events:
        async for event in events:
            yield event
