"""Reads prompts from text, JSONL, JSON or ShareGPT files, and encodes them as chats."""

import codecs
import json
from pathlib import Path
from typing import Any

from specdial.errors import SpecdialError

TEXT_KEYS = ("prompt", "question", "instruction", "text", "turns", "conversations", "messages")
_USER = ("human", "user")


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark, as Windows tools save it."""
    try:
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise SpecdialError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise SpecdialError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_prompts(path: Path) -> list[str]:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        prompts = [_prompt(row, place) for row, place in json_rows(text, path)]
    else:
        prompts = text.split("\n")
    if prompts := [prompt.strip() for prompt in prompts if prompt.strip()]:
        return prompts
    raise SpecdialError(f"{path} holds no prompts. Write one a line, as text or as JSON.")


def json_rows(text: str, path: Path) -> list[tuple[Any, str]]:
    """Any sequence of JSON values, on one line each or not. An array stands for its items."""
    rows: list[tuple[Any, str]] = []
    decoder, position, line = json.JSONDecoder(), 0, 1
    while position < len(text):
        if text[position] in " \t\n,\ufeff":
            end = position + 1
        else:
            try:
                value, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                raise SpecdialError(
                    f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend the line, "
                    "or name the file .txt for one prompt a line."
                ) from error
            if isinstance(value, list):
                rows += [(item, f"{path}, item {n}") for n, item in enumerate(value, 1)]
            else:
                rows.append((value, f"{path}, line {line}"))
        line, position = line + text.count("\n", position, end), end
    return rows


def _prompt(row: Any, place: str) -> str:
    if isinstance(row, str):
        return row
    fields = {key.strip().lower(): value for key, value in row.items()} if type(row) is dict else {}
    value = next((fields[key] for key in TEXT_KEYS if fields.get(key) is not None), None)
    if isinstance(value, list):  # a conversation: its first question, if it has one
        value = next(filter(None, map(_question, value)), "")
    if not isinstance(value, str):
        raise SpecdialError(f"{place}: no prompt found. Give it a key of {', '.join(TEXT_KEYS)}.")
    match fields:
        case {"instances": [{"input": str(context)}, *_]} | {"input": str(context)}:
            return f"{value}\n\n{context}"
    return value


def _question(turn: Any) -> str:
    match turn:
        case str():
            return turn
        case {"from": who, "value": str(text)} | {"role": who, "content": str(text)} if (
            who in _USER
        ):
            return text
    return ""


def encode_chats(tokenizer: Any, prompts: list[str]) -> list[list[int]]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompts)["input_ids"])
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    return list(encoded["input_ids"])
