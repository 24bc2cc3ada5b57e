"""Decides whether a server may start with its draft."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specdial.catalog.loaders import OTHER_CLASSES, Loader
from specdial.drafts import report
from specdial.drafts.check import NotADraftError, check
from specdial.drafts.identify import ASSISTANT, architecture_of, kind_by_config, method_in
from specdial.drafts.review import SUSPECT, Serving
from specdial.drafts.source import Source, UnreadableError
from specdial.drafts.target import Target

SKIP = "--speculative-skip-draft-check"


class Verdict(NamedTuple):
    text: str
    findings: list[dict[str, Any]]
    stops: bool = False
    warns: bool = False


def judge(
    draft: str,
    revision: str | None,
    target: Callable[[], Target],
    loader: Loader,
    serving: Serving,
    overrides: Mapping[str, Any],
) -> Verdict | None:
    """None for a draft that is not ours to judge, such as an MTP layer under EAGLE."""
    as_eagle, source = serving.algorithm == "EAGLE3", None
    try:
        source = Source(draft, revision)
        as_eagle = as_eagle or (serving.algorithm == "EAGLE" and _is_eagle(source))
        if not (as_eagle or _is_other(source, serving.algorithm)):
            return None
        review = check(source, target(), loader, serving, overrides=overrides)
    except UnreadableError as error:
        # SGLang may still reach a draft that we cannot, through a mirror or another store.
        certain = isinstance(error, NotADraftError) or (source is not None and source.is_folder)
        if certain and as_eagle:
            return Verdict(f"The draft cannot be served. {error}", [], stops=True)
        return Verdict(f"The draft was not checked. {error}", [], warns=True)
    # The rules for other drafts have met no published weights, so they must not stop a launch.
    stops = as_eagle and any(finding.severity != SUSPECT for finding in review.findings)
    findings = report.as_json(review)["findings"]
    return Verdict(f"The draft {report.as_text(review)}", findings, stops, warns=bool(findings))


def _is_other(source: Source, algorithm: str | None) -> bool:
    """Under EAGLE, an MTP layer may have the DSpark keys of its target's config."""
    try:
        kind = kind_by_config(source.json())
    except UnreadableError:
        return False
    return kind == ASSISTANT or (kind is not None and algorithm not in ("EAGLE", "NEXTN"))


def _is_eagle(source: Source) -> bool:
    try:
        return architecture_of(source.json()) not in OTHER_CLASSES and bool(method_in(source))
    except UnreadableError:
        return False
