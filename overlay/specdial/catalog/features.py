"""What a release of SGLang, or a tree that differs from one, can lack. The rest then still works.

`patches/needs/` says what each feature needs of SGLang, and each patch names its feature.
"""

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import NamedTuple

from specdial.errors import SpecdialError

CORE = "core"  # without it apply-patches refuses the tree
HYBRID, WINDOWS, WEIGHT_UPDATES, LOOKUP = "hybrid", "windows", "weight-updates", "lookup"
LORA, LORA_RUNNERS = "lora", "lora-runners"
LAYERED, PIPELINE = "layered", "pipeline"
DECODE, FILL, CUT_FILL = "decode", "fill", "cut-fill"  # without these a server is only slower


class Feature(NamedTuple):
    label: str
    algorithms: tuple[str, ...] = ()  # of the methods that cannot switch without it


FEATURES = {
    "eagle": Feature("EAGLE, MTP and draft models", ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")),
    "eagle3": Feature("EAGLE-3", ("EAGLE3",)),
    "ngram": Feature("n-gram", ("NGRAM",)),
    "gemma": Feature("Gemma's MTP", ("FROZEN_KV_MTP",)),
    "dflash": Feature("DFlash", ("DFLASH",)),
    "dspark": Feature("DSpark", ("DSPARK",)),
    LAYERED: Feature("multi-layer EAGLE"),
    LOOKUP: Feature("lookup"),
    PIPELINE: Feature("--pp-size for PD prefill"),
    "dp-attention": Feature("DP attention"),
    HYBRID: Feature("hybrid (Mamba) models"),
    "replay-ssm": Feature("--enable-linear-replayssm-spec"),
    LORA: Feature("LoRA"),
    LORA_RUNNERS: Feature("--moe-runner-backend lora_*"),
    WINDOWS: Feature("sliding windows"),
    "records": Feature("returning routed experts"),
    "priority": Feature("priority scheduling"),
    "parsers": Feature("tool and reasoning parsers"),
    WEIGHT_UPDATES: Feature("weight updates"),
    "sessions": Feature("sessions"),
    "ollama": Feature("Ollama's routes"),
    "cpu": Feature("the CPU back end"),
    DECODE: Feature("plain decode steps while off"),
    FILL: Feature("skipping the draft while off"),
    CUT_FILL: Feature("skipping a sparse draft while off"),
}

# Why the SGLang of this process lacks each feature that it does. `hooks` fills it in at start-up.
lacking: dict[str, str] = {}


def explain(name: str, reason: str) -> str:
    return f"specdial does not support {FEATURES[name].label} on this SGLang ({reason})"


def why_not(name: str) -> str | None:
    """None if this SGLang has the feature."""
    return explain(name, lacking[name]) if name in lacking else None


def refusal(name: str) -> SpecdialError:
    return SpecdialError(
        f"{explain(name, lacking[name])}. Do without that, or install a release that "
        "`specdial drift` lists for it."
    )


def table(lacks: Mapping[str, Collection[str]]) -> list[tuple[str, str]]:
    """Features, and the versions that have them. `lacks` has each version's, oldest first."""
    rows: dict[str, list[str]] = {}
    for name, feature in FEATURES.items():
        has = {version: name not in each for version, each in lacks.items()}
        runs = [list(run) for present, run in groupby(has, has.get) if present]
        spans = (f"{run[0]} to {run[-1]}" if run[2:] else ", ".join(run) for run in runs)
        rows.setdefault(", ".join(spans) or "none", []).append(feature.label)
    return [("; ".join(labels), versions) for versions, labels in rows.items()]
