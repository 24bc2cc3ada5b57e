"""Whether the models that a launch names are there. SGLang is slow to say so, and unclear."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdial.catalog import methods
from specdial.drafts.source import Source, UnreadableError, uses_modelscope
from specdial.vllm_config import source

NO_MODEL = ("none", "dummy", "ngram", "[ngram]")


def problems(given: Mapping[str, Any]) -> dict[str, UnreadableError]:
    """By the model's name. `given` are the flags' values, by field."""
    names = {given.get(field): given.get("revision") for field in ("model_path", "tokenizer_path")}
    config = {}
    if given.get("speculative_config") is not None:
        config = source.read(given["speculative_config"])
    algorithm = given.get("speculative_algorithm")
    method = methods.find(algorithm)
    if config or (algorithm and not (method and method.upkeep == methods.TRIE)):
        draft = config.get("model") or given.get("speculative_draft_model_path")
        revision = config.get("revision") or given.get("speculative_draft_model_revision")
        names.setdefault(draft if isinstance(draft, str) else None, revision)
    found = {}
    for name, revision in names.items():
        if isinstance(name, str) and _is_folder_or_hub_name(name):
            try:
                Source(name, None if revision is None else str(revision))
            except UnreadableError as error:
                found[name] = error
    return found


def _is_folder_or_hub_name(name: str) -> bool:
    """SGLang also takes a file, a URL, a GGUF file on the Hub and a name on ModelScope."""
    if name.lower() in NO_MODEL or Path(name).is_file():
        return False
    is_path = name.startswith(("/", ".", "~"))
    return is_path or not (":" in name or name.endswith(".gguf") or uses_modelscope())
