"""Reads the text whose tokens are counted: plain, or every message and answer in JSON or CSV."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError
from specdial.files import conversations
from specdial.files.corpora import Line, read_rows
from specdial.files.documents import beyond
from specdial.files.sheets import name_of
from specdial.files.text import Omissions, warn
from specdial.quoting import shown

KEYS = (
    *conversations.KEYS,
    *("output", "answer", "response", "completion", "reference", "canonical_solution"),
    *("instances", "choices", "message", "content", "reasoning_content", "value"),
    *("generated_text", "reply", "replies", "arguments", "reasoning", "thinking", "system"),
)
# What these hold describes a row. Text under any other key is counted, since it may be a reply.
LABELS = {
    *("id", "idx", "uuid", "role", "from", "name", "type", "object", "model", "category", "source"),
    *("method", "url", "image_url", "status", "finish_reason", "stop_reason", "stop", "created"),
    *("timestamp", "language", "lang", "split", "system_fingerprint", "service_tier", "signature"),
    *("metadata", "meta_info", "usage", "logprobs", "headers", "error", "tools", "tool_choice"),
}


def read_texts(path: Path) -> list[str]:
    texts: list[str] = []
    others: dict[str, None] = {}  # unknown keys, in the order that they were met
    omitted = Omissions()
    for row, place in read_rows(path, KEYS):
        if isinstance(row, Line):
            texts.append(f"{row}\n")
            continue
        try:
            found = [(key, text) for key, text in _texts(row, KEYS[0]) if text.strip()]
        except RecursionError as error:
            raise beyond(error, place) from None
        if not found:
            omitted.add("a row with no text", place)
        # JSON can hold half a surrogate pair.
        texts += [text.encode(errors="replace").decode() for _, text in found]
        others |= {key: None for key, _ in found if key not in KEYS}
    omitted.report()
    if others:
        warn(
            path,
            f"the text under {shown(list(others))} is counted too. Remove any that is a label.",
        )
    if not texts:
        raise SpecdialError(
            f"{path} holds no text. Give a file of the replies that the server should produce."
        )
    return texts


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict) and key == "arguments":  # of a tool call, which a model writes so
        yield key, json.dumps(value, ensure_ascii=False)
    elif isinstance(value, dict):
        for header, item in value.items():
            name = name_of(header)
            if name not in LABELS and not name.endswith(("_id", "_at")):
                yield from _texts(item, name)
