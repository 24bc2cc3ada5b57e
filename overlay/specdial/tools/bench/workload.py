"""The operator's prompts as requests: whole conversations, each with its own sampling settings."""

import itertools
import json
import random
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from specdial.errors import SpecdialError
from specdial.files import Conversation
from specdial.tools.bench.traffic import Request

Text = str | Conversation
T = TypeVar("T")


def sample(files: list[list[T]], count: int) -> list[T]:
    """The same draw on every run. The files take turns, so that a small batch has them all."""
    for prompts in files:
        random.Random(0).shuffle(prompts)
    mixed = itertools.chain.from_iterable(itertools.zip_longest(*files))
    return list(itertools.islice(filter(None, mixed), count))


def as_conversation(text: Text) -> Conversation:
    return Conversation([{"role": "user", "content": text}], {}) if isinstance(text, str) else text


def _for_a_template(message: dict[str, Any]) -> dict[str, Any]:
    """A log has a tool call's arguments as text, and chat templates expect an object."""
    calls = []
    for call in message.get("tool_calls", []):
        match call:
            case {"function": {"arguments": str(text)} as function}:
                call = {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
        calls.append(call)
    return {**message, "tool_calls": calls} if calls else message


def _encode(tokenizer: Any, conversation: Conversation) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(conversation.text)["input_ids"])
    encoded = tokenizer.apply_chat_template(
        [_for_a_template(message) for message in conversation.messages],
        tools=conversation.tools,
        add_generation_prompt=True,
        return_dict=True,
    )
    return list(encoded["input_ids"])


def encode(
    tokenizer: Any,
    conversations: Sequence[Conversation],
    tokens: int,
    room: float,
    notes: list[str],
) -> list[Request]:
    """No answer is longer than `tokens`. What is left out gets a line in `notes`."""
    requests, refusals, too_long = [], [], 0
    for conversation in conversations:
        try:
            prompt = _encode(tokenizer, conversation)
        except Exception as error:  # a template is a program, and may raise anything
            refusals.append(" ".join(str(error).split())[:100].rstrip("."))
            continue
        sampling = dict(conversation.sampling)
        if "max_new_tokens" in sampling:
            sampling["max_new_tokens"] = min(sampling["max_new_tokens"] or tokens, tokens)
        if len(prompt) + sampling.get("max_new_tokens", tokens) < room:
            requests.append(Request(prompt, sampling))
        else:
            too_long += 1
    if not requests and too_long:
        raise SpecdialError("No prompt fits the context with its answer. Lower --tokens.")
    if not requests:
        raise SpecdialError(f"The chat template takes no prompt: {refusals[0]}. Give others.")
    if too_long:
        notes.append(f"{too_long} prompts are left out: they overrun the context.")
    if refusals:
        notes.append(
            f"{len(refusals)} prompts are left out. The chat template says: {refusals[0]}."
        )
    if own := sum(bool(request.sampling) for request in requests):
        notes.append(f"{own} of {len(requests)} prompts have sampling settings of their own.")
    return requests


def in_turn(requests: list[Request], offset: int, cached: bool) -> Iterator[Request]:
    """For ever, from `offset`. Unless `cached`, each pass is new to the server's prefix cache,
    while its prompts still share a system prompt as real ones do."""
    start = offset % len(requests)
    for _ in itertools.count():
        salt = None if cached else uuid.uuid4().hex
        for request in requests[start:] + requests[:start]:
            yield request._replace(salt=salt)
