"""Reads training prompts: JSONL in the layout of GSM8K or of Self-Instruct."""

import json
from pathlib import Path

from specdial.errors import SpecdialError


def read_prompts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SpecdialError(f"Cannot read {path} ({error}). Pass a UTF-8 JSONL file.") from error
    prompts = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            context = (row.get("instances") or [{}])[0].get("input", "")
            prompts.append(f"{row.get('question') or row['instruction']}\n\n{context}".strip())
        except (ValueError, KeyError, AttributeError) as error:
            raise SpecdialError(
                f'{path}, line {number}: expected a JSON object with "question" or "instruction".'
            ) from error
    if not prompts:
        raise SpecdialError(f"{path} holds no prompts. Write one JSON object a line.")
    return prompts
