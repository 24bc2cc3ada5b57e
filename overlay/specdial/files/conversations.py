"""Prompts, from text, sheets, data sets and logged requests."""

import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specdial.errors import SpecdialError
from specdial.files.corpora import SheetRow, fields_of, read_rows
from specdial.files.sampling import counts_of, sampling_of
from specdial.files.text import MOST_ROWS, Omissions, warn

# Of two keys in a row the earlier counts, but a conversation is preferred to a bare text.
TEXT_KEYS = ("prompt", "question", "instruction", "text", "turns", "conversations", "messages")
KEYS = (
    *(*TEXT_KEYS, "conversation", "prompts", "questions", "query", "problem", "input"),
    *("text_input", "texts", "inputs"),
)
CONVERSATIONS = ("messages", "conversations", "conversation")
# Under these, each string of a list is a prompt.
LISTS = ("prompt", "prompts", "question", "questions", "text", "texts", "text_input", "inputs")
PLURALS = ("prompts", "questions")  # of strings, or else of rows
WRAPPERS = (
    *("body", "request", "params", "row", "data", "rows", "requests", "examples", *PLURALS),
    *("payload", "payloads"),
)
SYSTEM_KEYS = ("system", "system_prompt", "instructions", "prefix")
CONTENT_KEYS = ("content", "value", "text", "tool_calls")
MEDIA_KEYS = [kind + end for kind in ("image", "audio", "video") for end in ("", "s", "_data")]
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "function_call": "assistant",
}
TOOL_KEYS = ("tool_calls", "tool_call_id", "name")

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]  # with a role and text as content, up to the last user turn
    sampling: dict[str, Any]  # as SGLang's sampling_params
    tools: list[Any] | None = None

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, (each["content"].strip() for each in self.messages)))


def read_prompts(path: Path) -> list[str]:
    """For callers that take one text for one user turn. A conversation gives its first."""
    conversations = read_conversations(path)
    if longer := sum(len(each.messages) > 1 for each in conversations):
        warn(path, f"of {longer:,} of its conversations, only the first user turn is read.")
    return [next(filter(_is_question, each.messages))["content"].strip() for each in conversations]


def read_conversations(path: Path) -> list[Conversation]:
    reader = _Reader()
    found: list[Conversation] = []
    rows = read_rows(path, KEYS)
    for conversation in (each for row, place in rows for each in reader.read(row, place)):
        if len(found) == MOST_ROWS:
            warn(path, f"only its first {MOST_ROWS:,} prompts are read.")
            break
        found.append(conversation)
    reader.omitted.report()
    if not found:
        raise SpecdialError(f"{path} holds no prompts. Write one a line, as text or as JSON.")
    return found


class _Reader:
    def __init__(self) -> None:
        self.omitted = Omissions()
        self.counts: dict[str, dict[str, float]] | None = None  # Only a sheet has them.

    def read(self, row: Any, place: str, wrappers: int = 0) -> Iterator[Conversation]:
        if isinstance(row, SheetRow):
            if self.counts is None:
                self.counts = counts_of(row.sheet)
            row = row | {key: read.get(row[key], row[key]) for key, read in self.counts.items()}
        elif isinstance(row, str):
            row = {"prompt": row}
        elif isinstance(row, list) and row and all(isinstance(turn, dict) for turn in row):
            row = {"messages": row}
        fields = fields_of(row)
        match fields.get("conversations"):
            case [[dict(), *_], *_] as sessions if wrappers < 3:
                # In SGLang's agentic traces, only a session's first request is whole.
                for number, session in enumerate(sessions, 1):
                    first = session[0] if session and isinstance(session, list) else None
                    yield from self.read(first, f"{place}, item {number}", wrappers + 1)
                return
        given = [key for key in KEYS if fields.get(key) is not None and not _wraps(key, fields)]
        if not given and wrappers < 3:
            for inner in (fields.get(key) for key in WRAPPERS):
                if isinstance(inner, dict):
                    yield from self.read(inner, place, wrappers + 1)
                    return
                if isinstance(inner, list) and inner:
                    for number, item in enumerate(inner, 1):
                        yield from self.read(item, f"{place}, item {number}", wrappers + 1)
                    return
        if not given:
            raise _no_prompt(place, fields)
        chats = [key for key in CONVERSATIONS if _has_user(fields.get(key))]
        key = (chats or [key for key in given if fields[key]] or given)[0]
        fields = _with_first_turn(key, fields)
        if any(map(fields.get, MEDIA_KEYS)):
            self.omitted.add("an image, a sound or a video", place)
        sampling = sampling_of(fields, place, self.omitted)
        tools = fields["tools"] if isinstance(fields.get("tools"), list) else None
        for turns in _split(key, fields, place):
            if messages := self._messages(turns, fields, place):
                yield Conversation(messages, dict(sampling), tools)

    def _messages(self, turns: list[Any], fields: Mapping[str, Any], place: str) -> list[Message]:
        messages = [message for turn in turns if (message := self._message(turn, place))]
        asked = [n for n, each in enumerate(messages) if _is_question(each)]
        if not asked:
            self.omitted.add("a prompt that is empty or has no user turn", place)
            return []
        # Chat templates refuse an answer ahead of the first question, as cut-up ShareGPT has.
        opening = [each for each in messages[: asked[0]] if each["role"] == "system"]
        system = next(filter(None, map(fields.get, SYSTEM_KEYS)), None)
        if isinstance(system, str | list) and not opening:
            opening = [{"role": "system", "content": self._text(system, place)}]
        return opening + messages[asked[0] : asked[-1] + 1]

    def _message(self, turn: Any, place: str) -> Message | None:
        if isinstance(turn, str):
            return {"role": "user", "content": _whole(turn.strip())}
        fields = fields_of(turn)
        role = _role(fields)
        keys = [key for key in CONTENT_KEYS if key in fields]
        if role is None or not keys:
            self.omitted.add('a turn that is not like {"role": "user", "content": "Hi"}', place)
            return None
        content = None if keys[0] == "tool_calls" else fields[keys[0]]
        message = {"role": role, "content": self._text(content, place)}
        return message | {key: fields[key] for key in TOOL_KEYS if fields.get(key)}

    def _text(self, content: Any, place: str) -> str:
        texts = []
        for part in content if isinstance(content, list) else [content]:
            match part:
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case None:
                    pass
                case _:
                    self.omitted.add("a part of a turn that is not text", place)
        return _whole("\n".join(texts))


def _wraps(key: str, fields: Mapping[str, Any]) -> bool:
    items = fields[key]
    return key in PLURALS and isinstance(items, list) and any(type(n) is not str for n in items)


def _with_first_turn(key: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Load generators write turns with no roles, each with its settings. The first is the user's,
    and the rest are answers or need them."""
    turns = fields[key]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return fields
    opening = list(itertools.takewhile(lambda turn: _role(fields_of(turn)) == "system", turns))
    rest = [fields_of(turn) for turn in turns[len(opening) :]]
    if not rest or any("role" in turn or "from" in turn for turn in rest):
        return fields
    # The parts of one turn have no roles either, but they have types.
    if "type" in rest[0]:
        return {**fields, key: [*opening, {"role": "user", "content": rest}]}
    if key not in ("turns", *CONVERSATIONS):
        return fields
    return {**fields, **rest[0], key: [*opening, {**rest[0], "role": "user"}]}


def _role(turn: Mapping[str, Any]) -> str | None:
    who = turn.get("role") or turn.get("from")
    return ROLES.get(who.strip().lower()) if isinstance(who, str) else None


def _has_user(turns: Any) -> bool:
    return isinstance(turns, list) and any(_role(fields_of(turn)) == "user" for turn in turns)


def _is_question(message: Message) -> bool:
    return message["role"] == "user" and bool(message["content"].strip())


def _whole(text: str) -> str:
    """JSON can hold half a surrogate pair, which tokenizers refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _no_prompt(place: str, fields: Mapping[str, Any]) -> SpecdialError:
    advice = f"Give it text under a key of {', '.join(TEXT_KEYS)}."
    if "input_ids" in fields or "prompt_token_ids" in fields:
        advice = f"Token ids are not read. {advice}"
    elif "timestamp" in fields and "input_length" in fields:
        advice = "Times and lengths go to --arrivals, beside --prompts."
    return SpecdialError(f"{place}: no prompt found. {advice}")


def _split(key: str, fields: Mapping[str, Any], place: str) -> Iterator[list[Any]]:
    """The turns of each prompt in a row."""
    value = fields[key]
    if key in CONVERSATIONS and isinstance(value, str) and value.lstrip().startswith("["):
        try:  # as a sheet's cell holds it
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise SpecdialError(f"{place}: {key} is not valid JSON. Mend it.") from None
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list):
        raise _no_prompt(place, fields)
    if value and all(type(item) is int for item in value):
        raise _no_prompt(place, {"input_ids": value})
    if not value or not all(isinstance(item, str) for item in value):
        yield value
        return
    # Data sets keep the passage that a question is about apart from it.
    passage = fields["context"] if isinstance(fields.get("context"), str) else ""
    context = ""
    match fields:
        case {"instances": [{"input": str(text)}, *_]} | {"input": str(text)} if key != "input":
            context = text
    # Turns with no roles have no answers between them, so only the first can be replayed.
    for prompt in value if key in LISTS else [next(filter(None, value), "")]:
        yield [f"{passage}\n\n{prompt}\n\n{context}"]
