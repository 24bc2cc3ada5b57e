"""Reads a draft and puts it through the rules, in the order in which they build on each other."""

from collections.abc import Iterable, Mapping
from typing import Any

from specdial.catalog.loaders import OTHER_CLASSES, Loader
from specdial.drafts import configs, identify, others
from specdial.drafts.names import canonical
from specdial.drafts.review import CRASH, NO_START, STAMP, STAMP_FORMAT, Review, Serving
from specdial.drafts.rules import (
    flags,
    identity,
    layout,
    positions,
    sharing,
    taps,
    target_class,
    vocabulary,
)
from specdial.drafts.source import CONFIG, Source, UnreadableError
from specdial.drafts.target import Target
from specdial.drafts.tensors import Tensor
from specdial.drafts.weights import list_tensors


class NotADraftError(UnreadableError):
    """The checkpoint can be read, but is no EAGLE draft that the rules know."""


def check(
    source: Source,
    target: Target,
    loader: Loader,
    serving: Serving,
    dismissed: Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Review:
    stored = source.json() | dict(overrides or {})
    if kind := identify.kind_by_config(stored):
        return others.check(kind, stored, source, target, loader, serving)
    not_a_draft = NotADraftError(
        f"{source.name} is not an EAGLE draft: it has no fc and hidden_norm of one, and looks like "
        "an ordinary model. Give the draft's folder, and the model as its target."
    )
    if (named := identify.architecture_of(stored)) in OTHER_CLASSES:
        raise NotADraftError(f"{source.name} is a {named}, whose layout specdial does not know.")
    if identify.is_whole_model(source):
        raise not_a_draft
    config = configs.flatten(stored, source.place(CONFIG))
    listed = list_tensors(source)
    tensors = _by_canonical_name(listed)
    other = identify.other_drafter(stored, tensors)
    method = identify.method_by_tensors(tensors) or identify.method_by_name(stored)
    if not (method or other):
        raise not_a_draft

    stamp = {"format": STAMP_FORMAT, **(config.pop(STAMP, None) or {})}
    if dismissed := sorted({*dismissed, *map(str, stamp.get("dismissed") or ())}):
        stamp["dismissed"] = dismissed
    dialect = identify.dialect_of(stored, list(listed))
    review = Review(
        source, target, loader, serving, None if other else method, dialect, config, tensors, stamp
    )
    if other:
        problem = f"It is a {other} draft, whose maths is not EAGLE's."
        review.found("not-eagle", CRASH, problem, NO_START, "Use an EAGLE draft.")
    else:
        _apply_rules(review)
    return review


def _by_canonical_name(listed: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of two that mean the same, the one with less of a prefix counts. The other is an extra."""
    tensors: dict[str, Tensor] = {}
    for name in sorted(
        listed, key=lambda name: (name.count(".") - canonical(name).count("."), name)
    ):
        key = canonical(name)
        tensors[f"second {name}" if key in tensors else key] = listed[name]
    return dict(sorted(tensors.items()))


def _apply_rules(review: Review) -> None:
    for rule in (
        identity.encoding,
        identity.model_class,
        identity.algorithm,
        identity.activation,
        identity.precision,
        identity.quantisation,
    ):
        rule(review)
    if review.is_eagle3:
        taps.check(review)
    target_class.check(review)
    if not sharing.fits_target(review):
        return
    for rule in (positions.rotary, positions.context, positions.window, layout.layers):
        rule(review)
    if review.is_eagle3:
        for rule in (
            flags.placement,
            sharing.target_width,
            sharing.embedding,
            sharing.head,
            vocabulary.check,
            flags.support,
        ):
            rule(review)
    else:
        layout.first_generation(review)
        sharing.embedding(review)
    if layout.sizes(review):
        layout.contents(review)
        layout.names(review)
