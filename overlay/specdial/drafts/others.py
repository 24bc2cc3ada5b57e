"""Checks a DFlash draft, a DSpark draft or a Gemma 4 assistant. None of them is converted."""

from typing import Any

from specdial.catalog.loaders import OTHER_DRAFTS, Loader
from specdial.catalog.supported import RELEASES
from specdial.drafts import configs, identify
from specdial.drafts.identify import ASSISTANT, DFLASH, DSPARK, OTHER_TITLES
from specdial.drafts.review import CRASH, NO_START, Review, Serving
from specdial.drafts.rules import assistant, block
from specdial.drafts.source import CONFIG, Source
from specdial.drafts.target import Target
from specdial.drafts.tensors import Tensor
from specdial.drafts.weights import list_tensors

# The values of --speculative-algorithm that serve each. The first is the usual one.
ALGORITHMS = {
    DFLASH: ("DFLASH",),
    DSPARK: ("DSPARK",),
    ASSISTANT: ("NEXTN", "EAGLE", "FROZEN_KV_MTP"),
}
_RENAMED = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
}


def check(
    kind: str,
    stored: dict[str, Any],
    source: Source,
    target: Target,
    loader: Loader,
    serving: Serving,
) -> Review:
    configs.require_types(stored, source.place(CONFIG), configs.OTHER_KINDS)
    dialect = "speculators" if configs.LAYER in stored else "SGLang"
    tensors = _as_loaded(source) if kind == ASSISTANT or block.is_dense(stored) else {}
    review = Review(source, target, loader, serving, kind, dialect, stored, tensors, {})
    review.architecture = identify.architecture_of(stored) or ""
    usual = f"--speculative-algorithm {ALGORITHMS[kind][0]}"
    if serving.algorithm not in (None, *ALGORITHMS[kind]):
        code = "not-eagle" if str(serving.algorithm).startswith("EAGLE") else "algorithm"
        problem = f"It is a {OTHER_TITLES[kind]} draft, which {serving.algorithm} cannot run."
        review.found(code, CRASH, problem, NO_START, f"Serve it with {usual}.")
    elif _has_class(review):
        (assistant if kind == ASSISTANT else block).check(review)
        if serving.algorithm is None:
            review.notes.append(f"It is served with {usual}.")
    return review


def _as_loaded(source: Source) -> dict[str, Tensor]:
    """By the name of the parameter that each reaches."""
    listed = list_tensors(source).items()
    return {_RENAMED.get(name, name.removeprefix("model.")): tensor for name, tensor in listed}


def _has_class(review: Review) -> bool:
    name, bundled = review.architecture, identify.bundles_dspark(review.config)
    first = OTHER_DRAFTS.get(name)
    if first is None and bundled:  # SGLang picks the class by the target's
        first = OTHER_DRAFTS["DSparkDraftModel"]
    if first and RELEASES[review.loader.release].since(first):
        return True
    if first:
        problem = f"{review.sglang} cannot load the {OTHER_TITLES[str(review.method)]} {name}."
        fix = f"Use SGLang {first} or later."
    else:
        problem = f"architectures names {name or 'nothing':.60}, which is no draft of SGLang's."
        fix = "Use a draft that was exported for SGLang."
    review.found("architecture", CRASH, problem, NO_START, fix)
    return False
