"""Reads users' files, for every command. docs/files.md has the formats and the limits."""

from specdial.files.conversations import Conversation, read_conversations, read_prompts
from specdial.files.documents import json_rows
from specdial.files.text import read_text

__all__ = ["Conversation", "json_rows", "read_conversations", "read_prompts", "read_text"]
