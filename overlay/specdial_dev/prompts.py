"""Encodes prompts as chats."""

from typing import Any


def encode_chats(tokenizer: Any, prompts: list[str]) -> list[list[int]]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompts)["input_ids"])
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)
    return list(encoded["input_ids"])
