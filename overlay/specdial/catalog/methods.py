"""One record for each speculative method. No torch, and no SGLang.

Another package adds a method by naming its record in the entry point group `specdial.methods`.
"""

import functools
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

ENTRY_POINTS = "specdial.methods"
LOOKUP_ALONE = "LOOKUP"  # The status names this method where a server has no draft.

# The ways to keep a draft whole while off, by the names that the status gives them.
FILL, CATCH_UP, KEPT_WARM, TRIE = "fill", "catch-up", "extend", "none"
SHARED = "shared"  # the draft reads the target's KV cache, and has none of its own
# The same for people. The status has the reason for the braces.
WHILE_OFF = {
    FILL: "the draft does not run, and a cheap write keeps its KV cache complete",
    KEPT_WARM: "the draft runs on one token in every step, because {}",
    CATCH_UP: "the draft does not run, and reads the text that it missed later",
    TRIE: "nothing is guessed",
    SHARED: "the draft does not run, and has no KV cache of its own",
}


class Shape(NamedTuple):
    """Of a step at the full depth. A value is None until SGLang has chosen it."""

    depth: int | None
    tokens: int | None  # verified for each request
    topk: int | None


@dataclass(frozen=True)
class Method:
    algorithm: str  # as --speculative-algorithm takes it
    label: str  # as people write it
    upkeep: str  # the cheapest that it can have
    # For each adapter and each worker class of SGLang's: "module:function", which builds a driver.
    drivers: Mapping[str, Mapping[str, str]]
    vllm_name: str | None = None
    resolves_to: str | None = None  # the algorithm that SGLang turns this one into
    drafts_in_steps: bool = True  # or else in one go, so that its depth is its draft tokens
    has_lower_depths: bool = True  # or else it is on or off
    decodes_off: bool = True  # whether a worker that only verifies can be given a decode step
    chain_flag: str = "--speculative-eagle-topk 1"  # which makes it draft a chain and no tree
    taps: int = 1  # the target's states that each token hands to the draft
    shortens_context: bool = False  # SGLang keeps room for one step's drafts
    has_adaptive: bool = False  # whether SGLang's --speculative-adaptive covers it
    # One pass drafts the whole block, whatever the depth. SGLang has its own fill for it.
    drafts_a_block: bool = False
    takes_lookup: bool = False  # whether its drivers can splice in guesses from lookup
    since: str | None = None  # the first release, where its adapter serves earlier ones too

    def drafts_a_chain(self, args: object) -> bool:
        """`args` has the server's resolved arguments as attributes."""
        name, _, value = self.chain_flag.partition(" ")
        return str(getattr(args, name.removeprefix("--").replace("-", "_"))) == value

    def shape(self, steps: int | None, tokens: int | None, topk: int | None) -> Shape:
        """From the values of SGLang's three flags."""
        if self.drafts_in_steps:
            return Shape(steps, tokens, topk)
        return Shape(None if tokens is None else tokens - 1, tokens, 1)


_V1, _V2 = "specdial.releases.sglang_0_5_9.drivers:v1", "specdial.releases.sglang_0_5_9.drivers:v2"
_EAGLE = "specdial.releases.sglang_0_5_23.eagle:build"
_LAYERED = "specdial.releases.sglang_0_5_23.layered:build"
_DSPARK = "specdial.releases.sglang_0_5_23.dspark:build"
_EAGLE_DRIVERS = {
    "sglang_0_5_9": {"EAGLEWorker": _V1, "EAGLEWorkerV2": _V2},
    "sglang_0_5_23": {"EAGLEWorkerV2": _EAGLE, "MultiLayerEagleWorkerV2": _LAYERED},
}

BUILT_IN = (
    Method(
        "EAGLE",
        "EAGLE",
        FILL,
        _EAGLE_DRIVERS,
        vllm_name="eagle",
        shortens_context=True,
        has_adaptive=True,
        takes_lookup=True,
    ),
    Method(
        "EAGLE3",
        "EAGLE-3",
        FILL,
        _EAGLE_DRIVERS,
        vllm_name="eagle3",
        taps=3,
        shortens_context=True,
        has_adaptive=True,
        takes_lookup=True,
    ),
    Method(
        "NEXTN",
        "MTP",
        FILL,
        _EAGLE_DRIVERS,
        vllm_name="mtp",
        resolves_to="EAGLE",
        shortens_context=True,
        has_adaptive=True,
        takes_lookup=True,
    ),
    Method(
        "FROZEN_KV_MTP",  # SGLang turns NEXTN and EAGLE into this for a Gemma 4 assistant
        "Gemma's MTP",
        SHARED,
        {"sglang_0_5_23": {"FrozenKVMTPWorkerV2": "specdial.releases.sglang_0_5_23.frozen:build"}},
        shortens_context=True,
        takes_lookup=True,
    ),
    Method(
        "STANDALONE",
        "draft model",
        CATCH_UP,
        {
            "sglang_0_5_9": {"StandaloneWorker": _V1, "StandaloneWorkerV2": _V2},
            "sglang_0_5_23": {"StandaloneWorkerV2": _EAGLE},
        },
        vllm_name="draft_model",
        takes_lookup=True,
    ),
    Method(
        "NGRAM",
        "n-gram",
        TRIE,
        {
            "sglang_0_5_9": {"NGRAMWorker": "specdial.releases.sglang_0_5_9.drivers:ngram"},
            "sglang_0_5_23": {"NGRAMWorker": "specdial.releases.sglang_0_5_23.ngram:build"},
        },
        vllm_name="ngram",
        drafts_in_steps=False,
        chain_flag="--speculative-ngram-max-bfs-breadth 1",
        takes_lookup=True,
    ),
    Method(
        "DFLASH",
        "DFlash",
        FILL,
        {"sglang_0_5_23": {"DFlashWorkerV2": "specdial.releases.sglang_0_5_23.dflash:build"}},
        vllm_name="dflash",
        drafts_in_steps=False,
        drafts_a_block=True,
        since="1.0.1",
        takes_lookup=True,
    ),
    Method(
        "DSPARK",
        "DSpark",
        FILL,
        {"sglang_0_5_23": {"DSparkWorkerV2": _DSPARK, "Inkling2MTPWorker": _DSPARK}},
        vllm_name="dspark",
        drafts_in_steps=False,
        drafts_a_block=True,
        since="1.0.1",
        takes_lookup=True,
    ),
)


@functools.cache
def every() -> tuple[Method, ...]:
    added = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return (*BUILT_IN, *(entry.load() for entry in added))


def find(algorithm: object) -> Method | None:
    """None for no speculation, and for a method that has no record."""
    name = str(algorithm).upper()
    return next((method for method in every() if method.algorithm == name), None)


def workers_of(adapter: str) -> dict[str, str]:
    """The drivers of every method for this adapter, by the name of the worker's class."""
    by_method = (method.drivers.get(adapter, {}) for method in every())
    return {worker: path for drivers in by_method for worker, path in drivers.items()}


def named(algorithm: object) -> Method:
    """For a server whose arguments have been checked."""
    method = find(algorithm)
    if method is None:
        raise LookupError(f"{algorithm} has no record")
    return method
