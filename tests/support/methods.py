"""Tiny models for each of vLLM's five methods, served from a --speculative-config."""

import json

from specdial.tools.gpucheck import tiny
from support import HAS_V1, architectures, fleet
from support.runs import THRESHOLD


def _eagle3(folder):
    return tiny.write_target(folder / "target"), tiny.write_draft(folder / "draft")


def _mtp(folder):
    return architectures.with_a_useful_mtp(architectures.latent_attention_with_mtp(folder))


WRITERS = {
    "eagle3": _eagle3,
    "eagle": architectures.eagle,
    "ngram": lambda folder: (tiny.write_target(folder / "target"), None),
    "mtp": _mtp,
    "draft_model": architectures.standalone,
}


class Method(fleet.Models):
    def __init__(self, name, folder):
        super().__init__(*WRITERS[name](folder)[:2])
        self.name = name

    def serve(self, *flags, overlap=True, environment=None, **keys):
        config = {
            "method": self.name,
            "model": None if self.name in ("ngram", "mtp") else str(self.draft),
            "num_speculative_tokens": 3,
            "disable_by_batch_size": THRESHOLD + 1,
            **keys,
        }
        overlap &= not (HAS_V1 and self.name == "ngram")
        worker = "plain-overlap" if overlap else "plain"
        flags = ("--speculative-config", json.dumps(config), *fleet.SMALL_TRIE, *flags)
        return self.start(worker, *flags, environment=environment)
