"""Splits a streamed run of accepted tokens into the events that plain decoding would have sent.

SGLang's tool and reasoning parsers take one step for each event, and expect a marker to begin one.
Given several tokens at once, they leak markers into the text or drop calls.
"""

import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

Event = dict[str, Any]  # what TokenizerManager.generate_request yields
Decode = Callable[[list[int]], str]

CONTEXT_TOKENS = 32  # more than the word that the detokenizer may be holding back
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # ends a text whose last character lacks some bytes
PER_TOKEN = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
COUNTS = ("completion_tokens", "reasoning_tokens", "output_token_logprobs_length")


def text_ends(decode: Decode, context: list[int], run: list[int], text: str) -> list[int]:
    """Where each token of the run ends in `text`, which is what the detokenizer sent with it."""

    def length(count: int) -> int:
        return len(decode(context + run[:count]).rstrip(UNFINISHED))

    whole, start = decode(context + run), length(0)
    if not whole.startswith(text, start) and text in whole:
        start = whole.rindex(text)  # it begins with text that was held back
    ends = [0]
    for count in range(1, len(run)):
        ends.append(min(max(length(count) - start, ends[-1]), len(text)))
    return [*ends[1:], len(text)]


def _joined(first: Event, second: Event) -> Event:
    """Of two incremental events."""
    meta, earlier = dict(second["meta_info"]), first["meta_info"]
    meta.update({key: earlier[key] + meta[key] for key in PER_TOKEN if earlier.get(key)})
    both = {key: first[key] + second[key] for key in ("text", "output_ids")}
    return {**second, **both, "meta_info": meta}


class Choice:
    """One answer of a stream. An event holds all of it so far, or if `incremental` what is new."""

    def __init__(self, decode: Decode, incremental: bool) -> None:
        self.decode, self.incremental = decode, incremental
        self.context: list[int] = []
        self.tokens = self.characters = 0
        self.waiting: list[int] = []  # the tokens of a run that ended inside a character
        self.held: Event | None = None  # its event, if the next will not repeat it

    def split(self, event: Event) -> list[Event]:
        meta, ids = event["meta_info"], event.get("output_ids") or []
        held, self.held = self.held, None
        if (meta.get("finish_reason") or {}).get("type") == "abort":
            return [held, event] if held else [event]
        total = meta["completion_tokens"]
        # Not by `incremental`: 0.5.9 can send only the new tokens with all of the text.
        run = self.waiting + list(ids[self.tokens : total] if len(ids) >= total else ids)
        self.tokens, self.waiting = total, []
        event = _joined(held, event) if held else event
        # The detokenizer then keeps back all text since the last space, markers included.
        unfinished = len(run) > 1 and self.decode(self.context + run).endswith(UNFINISHED)
        if unfinished and not meta.get("finish_reason"):
            self.waiting, self.held = run, event if self.incremental else None
            return []
        events = list(self._pieces(event, run)) if len(run) > 1 else [event]
        self.context = (self.context + run)[-CONTEXT_TOKENS:]
        self.characters = 0 if self.incremental else len(event["text"])
        return events

    def _pieces(self, event: Event, run: list[int]) -> Iterator[Event]:
        text, ids, whole = event["text"], event["output_ids"], event["meta_info"]
        ends = text_ends(self.decode, self.context, run, text[self.characters :])
        for place, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            count = whole["completion_tokens"] - len(run) + place + 1
            if self.incremental:
                rows, characters = slice(place, place + 1), slice(start, end)
            else:
                rows, characters = slice(count), slice(self.characters + end)
            meta = dict(whole)
            meta.update({key: meta[key][rows] for key in PER_TOKEN if meta.get(key)})
            meta.update({key: min(meta[key], count) for key in COUNTS if meta.get(key)})
            if place < len(run) - 1:
                meta["finish_reason"] = None
            yield {**event, "text": text[characters], "output_ids": ids[rows], "meta_info": meta}


async def token_by_token(
    events: AsyncGenerator[Event, None], tokenizer: Any, sampling: dict[str, Any], incremental: bool
) -> AsyncGenerator[Event, None]:
    keys = ("skip_special_tokens", "spaces_between_special_tokens")
    options = {key: sampling.get(key, True) for key in keys}

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, **options))

    choices: dict[int, Choice] = defaultdict(lambda: Choice(decode, incremental))
    async with contextlib.aclosing(events):
        async for event in events:
            for piece in choices[event.get("index", 0)].split(event):
                yield piece


def own_top_logprobs(stock: Any, serving: Any, logprobs: Any, **_: Any) -> Any:
    """Before 0.5.21, a chat stream gives every token of a run the first one's top logprobs."""
    return stock(serving, logprobs, use_token_index=True)
