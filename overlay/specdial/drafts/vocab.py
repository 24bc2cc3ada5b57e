"""Counts tokens in text, to choose a draft's vocabulary or to see how much one covers."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from specdial.drafts.rules.vocabulary import tables
from specdial.drafts.source import Source
from specdial.drafts.tensors import Array
from specdial.errors import SpecdialError

FORMAT_KEY, FORMAT = "specdial_vocab_format", "1"
BATCH = 1024


class Tokens:
    """The target's tokenizer."""

    def __init__(self, target: str) -> None:
        from tokenizers import Tokenizer

        source = Source(target)
        try:
            if "tokenizer.json" in source.files:  # without transformers, which is slow to import
                fast = Tokenizer.from_buffer(source.read("tokenizer.json"))
                fast.no_truncation()
                fast.no_padding()
                self._encode = lambda texts: [
                    one.ids for one in fast.encode_batch(texts, add_special_tokens=False)
                ]
                self._tokenizer: Any = fast
            else:
                from transformers import AutoTokenizer

                slow = AutoTokenizer.from_pretrained(target, trust_remote_code=False)
                self._encode = lambda texts: slow(texts, add_special_tokens=False)["input_ids"]
                self._tokenizer = slow
        except SpecdialError:
            raise
        except Exception as error:  # both libraries raise all kinds
            raise SpecdialError(
                f"{target} has no tokenizer that loads ({type(error).__name__}). Give a --target "
                "that has a tokenizer.json."
            ) from error
        match source.json().get("eos_token_id"):
            case int(one):
                self.ends = [one]
            case several:
                self.ends = several if isinstance(several, list) else []

    def count(self, texts: list[str], vocabulary: int) -> Array:
        counts = np.zeros(vocabulary, np.int64)
        for start in range(0, len(texts), BATCH):
            ids = np.fromiter(
                itertools.chain(*self._encode(texts[start : start + BATCH])), np.int64
            )
            counts += np.bincount(ids, minlength=vocabulary)[:vocabulary]
        if not counts.any():
            raise SpecdialError(
                "The target's tokenizer finds no tokens in the text. Check --target."
            )
        return counts

    def show(self, token: int) -> str:
        text = self._tokenizer.decode([token], skip_special_tokens=False)
        return f"{text!r} (part of a character)" if "\ufffd" in text else repr(text)


def most_frequent(counts: Array, size: int, always: list[int]) -> Array:
    """Sorted by id. Ties go to the lower id, which in a BPE vocabulary is the commoner token."""
    if not 0 < size <= len(counts):
        raise SpecdialError(f"--size must be from 1 to the target's {len(counts):,} tokens.")
    weights = counts.copy()
    weights[[token for token in always if 0 <= token < len(counts)]] = counts.max() + 1
    return np.sort(np.argsort(-weights, kind="stable")[:size])


def coverage(counts: Array, ids: Array, tokens: Tokens, most: int) -> dict[str, Any]:
    missed = counts.copy()
    missed[ids[ids < len(counts)]] = 0
    worst = np.argsort(-missed, kind="stable")[: min(most, np.count_nonzero(missed))].tolist()
    return {
        "size": len(ids),
        "coverage": float(1 - missed.sum() / counts.sum()),
        "misses": [{"id": t, "token": tokens.show(t), "count": int(missed[t])} for t in worst],
    }


def write_tables(path: Path, ids: Array, vocabulary: int) -> None:
    content = save(tables(ids, vocabulary), metadata={"format": "pt", FORMAT_KEY: FORMAT})
    try:
        with tempfile.TemporaryDirectory(prefix=".specdial-", dir=path.parent) as private:
            (Path(private) / path.name).write_bytes(content)
            (Path(private) / path.name).rename(path)
    except OSError as error:
        raise SpecdialError(f"Cannot write {path}: {error.strerror}.") from error


def read_tables(path: Path) -> Array:
    """The target ids that a file keeps."""
    try:
        with safe_open(path, framework="numpy") as file:
            version, offsets = (
                (file.metadata() or {}).get(FORMAT_KEY, FORMAT),
                file.get_tensor("d2t"),
            )
    except (OSError, SafetensorError, TypeError) as error:
        raise SpecdialError(
            f"Cannot read d2t from {path}: {error}. Write it with `specdial draft vocab --out`."
        ) from error
    if version != FORMAT:
        raise SpecdialError(f"A newer specdial wrote {path}. Upgrade specdial.")
    if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind != "i":
        raise SpecdialError(
            f"d2t in {path} is not a list of offsets. Write it with `specdial draft vocab --out`."
        )
    return offsets + np.arange(len(offsets))
