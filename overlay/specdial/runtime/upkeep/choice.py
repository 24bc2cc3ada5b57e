"""Which upkeep and which off step a server gets, and why. The server and `doctor` both ask here."""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specdial.catalog import features
from specdial.catalog.methods import CATCH_UP, FILL, KEPT_WARM, Method
from specdial.errors import SpecdialError
from specdial.runtime.upkeep import coverage

DECODE, VERIFY = "decode", "verify"
VARIABLE = "SPECDIAL_OFF_STEP"
# The forms of the fill: rows with no attention metadata, or an extend stopped after attention.
ROWS, CUT_EXTEND = "rows", "cut extend"
# Their decode step reads the same pools as a verify, and nothing else is kept between steps.
DECODING = (*coverage.BACKENDS, "dsa", "nsa", "fa4", "cutedsl_mla", "aiter")
SHARDED = "the KV pool translates or shards its slots"
LAYERED = "each of its layers reads the guesses of those before"


@dataclass(frozen=True)
class Verifier:
    """Of a worker that only knows how to verify, and of its target."""

    backend: str  # of the target's decode attention
    compresses: bool  # whether its KV pool compresses runs of tokens, as DeepSeek-V4's does
    ngram_embeddings: bool
    two_batch_overlap: bool
    plan_stream: bool
    wanted: str = DECODE  # by the operator
    host_cursors: bool = False  # whether its decode step needs the lengths on the host


@dataclass(frozen=True)
class Facts:
    """`doctor` reads these from flags and configs, and a server from what it has loaded."""

    method: Method
    target: Any  # SGLang's ModelConfig
    draft: Any = None  # the same, for a method that has a draft
    draft_backends: Sequence[str] = ()
    kv_dtype: Any = None  # of the draft's pool, as torch has it
    attn_dp_size: int = 1
    enable_hierarchical_cache: bool = False
    disaggregation_mode: str = "null"
    shards_slots: bool = False  # whether the KV pool translates or shards its slots
    canary: bool = False
    layered: bool = False  # whether the draft has a layer for each guess, as multi-layer EAGLE's
    draft_pool: str = coverage.POOLS[0]  # the name of its class, which only a server knows
    verifier: Verifier | None = None  # None for a worker that can decode
    lacking: Mapping[str, str] = field(default_factory=lambda: dict(features.lacking))

    def why_without(self, feature: str) -> str | None:
        reason = self.lacking.get(feature)
        return reason and features.explain(feature, reason)


class Extend(enum.Enum):
    """How much of SGLang's own extend of the draft an off step runs."""

    NONE = enum.auto()
    CUT = enum.auto()  # as far as attention, which writes the draft's K and V
    WHOLE = enum.auto()


class Choice(NamedTuple):
    """What the configs allow. A server's checks at start-up may leave it with a slower upkeep."""

    upkeep: str
    upkeep_reason: str | None  # why the draft has to be kept warm
    off_step: str
    off_step_reason: str | None  # why it has to be a one-node verify
    fill_form: str | None = None

    @property
    def extend(self) -> Extend:
        if self.upkeep == KEPT_WARM:
            return Extend.WHOLE
        return Extend.CUT if self.fill_form == CUT_EXTEND else Extend.NONE


def choose(facts: Facts) -> Choice:
    why_warm = _why_kept_warm(facts)
    kind = KEPT_WARM if why_warm else facts.method.upkeep
    cause = why_verify(facts)
    form = None
    if kind == FILL and not facts.method.drafts_a_block:
        form = CUT_EXTEND if _why_not_by_rows(facts) else ROWS
    return Choice(kind, why_warm, VERIFY if cause else DECODE, cause, form)


def wanted_off_step() -> str:
    wanted = os.environ.get(VARIABLE) or DECODE
    if wanted not in (DECODE, VERIFY):
        raise SpecdialError(f"{VARIABLE} is {wanted!r}. Set it to decode or verify, or unset it.")
    return wanted


def _why_not_by_rows(facts: Facts) -> str | None:
    if facts.shards_slots:
        return SHARDED
    if reason := facts.why_without(features.FILL):
        return reason
    return coverage.why_not_by_rows(facts.draft, facts.draft_backends, facts.draft_pool)


def _why_kept_warm(facts: Facts) -> str | None:
    reason = None
    if facts.method.drafts_a_block:  # SGLang's own writer serves every layer and pool
        return None
    if facts.layered:
        return LAYERED
    if coverage.ERNIE in facts.draft_backends:
        return "its attention has an inner backend, at which an extend cannot be stopped"
    if facts.method.upkeep == FILL:
        if not coverage.has_one_layer(facts.draft):
            return "the draft has more than one layer"
        if facts.verifier is None:  # only the later worker's extend can be cut short
            reason = _why_not_by_rows(facts)
        elif _why_not_by_rows(facts):
            reason = facts.why_without(features.CUT_FILL)
    elif facts.method.upkeep == CATCH_UP:
        reason = coverage.why_no_catch_up(facts, facts.draft, facts.target)
        if not reason and facts.draft_pool not in coverage.POOLS:
            reason = f"it cannot catch up in a {facts.draft_pool}"
        if not reason and facts.shards_slots:
            reason = SHARDED
    else:
        return None
    return reason or ("the KV canary watches the draft's passes" if facts.canary else None)


def why_verify(facts: Facts) -> str | None:
    """Anything that keeps state of its own around a verify stays with the verify."""
    worker = facts.verifier
    if worker is None:
        return None
    if reason := facts.why_without(features.DECODE):
        return reason
    causes = {
        f"{VARIABLE} asks for it": worker.wanted == VERIFY,
        f"{facts.method.label} has no decode step in this worker": not facts.method.decodes_off,
        "the target's KV pool compresses runs of tokens": worker.compresses,
        f"specdial has no decode step for {worker.backend}": worker.backend not in DECODING,
        # A block draft's writer takes its slots from SGLang's own plan of the decode step.
        SHARDED: facts.shards_slots and not facts.method.drafts_a_block,
        "--enable-linear-replayssm needs the lengths on the host": worker.host_cursors,
        "the target has n-gram embeddings": worker.ngram_embeddings,
        "two-batch overlap is on": worker.two_batch_overlap,
        "the plan stream is on": worker.plan_stream,
    }
    return next((cause for cause, holds in causes.items() if holds), None)
