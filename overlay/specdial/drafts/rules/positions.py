"""The draft's rotary settings, context length and sliding window."""

from typing import Any

from specdial.catalog.loaders import CONTEXT_KEYS, LONGER_CONTEXT, ROTARY_TYPES
from specdial.drafts.review import ASK_PUBLISHER, CRASH, NO_START, SILENT, SUSPECT, WORSE, Review
from specdial.drafts.target import context_length

DEFAULT_BASE = 10000.0


def _kind(scaling: dict[str, Any] | None) -> str | None:
    if not scaling or "mrope_section" in scaling:  # SGLang's draft resets the type of mrope
        return "default"
    return scaling.get("rope_type", scaling.get("type"))


def rotary(review: Review) -> None:
    """Always the draft's own values: it was trained with them, whatever the target has."""
    config = review.config
    older = (config.get("rope_theta") or DEFAULT_BASE, config.get("rope_scaling") or None)
    base, scaling = older
    if not (config.get("rope_theta") or config.get("rope_parameters")):
        review.notes.append("There is no rope_theta, so the base is 10000 and not the target's.")
    if newer := config.pop("rope_parameters", None):
        base = newer.pop("rope_theta", None) or base
        if "partial_rotary_factor" in newer:
            config["partial_rotary_factor"] = newer.pop("partial_rotary_factor")
        if "mrope_section" in newer or _kind(newer) not in ("default", None):
            scaling = scaling or newer
        if not review.loader.general and (base, scaling) != older:
            problem = (
                f"{review.sglang} does not read rope_parameters. It would rotate with base "
                f"{older[0]:g} ({_kind(older[1])}), not {base:g} ({_kind(scaling)})."
            )
            review.found("rope-parameters", SILENT, problem, WORSE)
    config.update(rope_theta=base, rope_scaling=scaling)

    kind = _kind(scaling)
    if kind not in ROTARY_TYPES:
        problem = f"rope_scaling has the type {kind}, and SGLang knows {', '.join(ROTARY_TYPES)}."
        review.found("rope-scaling", CRASH, problem, NO_START, ASK_PUBLISHER)
    elif lacking := [key for key in ROTARY_TYPES[kind] if key not in (scaling or {})]:
        problem = f"rope_scaling of type {kind} lacks {', '.join(lacking)}."
        fix = "Add the values that the draft was trained with."
        if review.loader.general:
            review.found("rope-scaling", SUSPECT, problem, "SGLang guesses them, or stops.", fix)
        else:
            review.found("rope-scaling", CRASH, problem, NO_START, fix)
    if review.is_eagle3 and review.dialect == "official" and base != DEFAULT_BASE:
        review.notes.append(
            f"rope_theta is {base:g}. The EAGLE authors' trainer uses 10000 whatever the config "
            "says, so if it trained this draft, try that."
        )


def context(review: Review) -> None:
    config, serving = review.config, review.serving
    needed, scaling = serving.context or review.target.context, config["rope_scaling"]
    own = context_length(config, scaling) or 2048
    if not needed or own >= needed or serving.any_context:
        return
    problem = f"The draft's context is {own:,} tokens, and the target's {needed:,}."
    shorter = f"pass --context-length {own}, here and to the server"
    # These derive their frequencies from the length.
    if _kind(scaling) == "longrope" or (_kind(scaling) == "dynamic" and "alpha" not in scaling):
        fix = f"A longer one would change its rotary frequencies, so {shorter}."
        review.found("context-length", CRASH, problem, NO_START, fix)
        return
    review.found("context-length", CRASH, problem, NO_START, f"Convert the draft. Or {shorter}.")
    for key in CONTEXT_KEYS:
        config.pop(key, None)
    config["max_position_embeddings"] = needed
    review.notes.append(f"It was made for {own:,} positions, so expect less acceptance past them.")


def fixed_context(review: Review) -> None:
    """Of a draft that is not converted."""
    config, needed = review.config, review.serving.context or review.target.context
    own = context_length(config, config.get("rope_scaling") or config.get("rope_parameters"))
    if needed and own and own < needed and not review.serving.any_context:
        problem = f"The draft's context is {own:,} tokens, and the target's {needed:,}."
        fix = (
            f"Pass --context-length {own}, here and to the server. Or set {LONGER_CONTEXT}=1 there."
        )
        review.found("context-length", CRASH, problem, NO_START, fix)


def window(review: Review) -> None:
    config = review.config
    size, switch, kinds = (
        config.pop(key, None) for key in ("sliding_window", "use_sliding_window", "layer_types")
    )
    slides = size and size > 0 and ("sliding_attention" in kinds if kinds else switch is not False)
    size = size if slides else review.stamp.get("window")
    longest = review.serving.context or review.target.context
    if type(size) is not int or (longest and size >= longest):
        return
    review.stamp["window"] = size
    if review.serving.window:
        return
    problem = f"The draft attends to its last {size:,} tokens, but SGLang lets it see them all."
    effect = f"Fewer tokens are accepted once a request is longer than {size:,}."
    flag = window_flag(review)
    way_out = f"Pass {' '.join(flag)}." if flag else "Only later releases have a window for it."
    if slides or (flag and review.serving.algorithm):
        fix = f"Convert the draft. {way_out}" if slides else way_out
        review.found("sliding-window", SUSPECT, problem, effect, fix)
    if not slides or not flag:
        review.notes.append(f"{problem} {effect} {way_out}")


def window_flag(review: Review) -> list[str]:
    size = review.stamp.get("window")
    if not (size and review.loader.general and review.is_eagle3) or review.is_latent:
        return []
    # SGLang's window does not count the token itself.
    return ["--speculative-draft-window-size", str(max(size - 1, 1))]
