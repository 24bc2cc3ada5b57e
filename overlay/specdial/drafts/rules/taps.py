"""Which of the target's hidden states an EAGLE-3 draft is given.

Boundary k is what enters layer k, and output k is what leaves it. Producers count in either.
"""

from specdial.catalog.loaders import default_taps
from specdial.drafts.configs import TAP_IDS, TRAINER_TAP_IDS
from specdial.drafts.review import ASK_PUBLISHER, CRASH, NO_START, SILENT, SUSPECT, WORSE, Review

BOUNDARIES, OUTPUTS = "boundaries", "outputs"
FAILS = "The draft's first pass fails on the width of its input."


def uses_taps(review: Review) -> bool:
    return review.nested.get("use_aux_hidden_state") is not False


def count(review: Review) -> int:
    return review.config.get("num_aux_hidden_states") or len(review.nested.get(TAP_IDS) or []) or 3


def check(review: Review) -> None:
    config, target = review.config, review.target
    if config.pop("use_aux_hidden_state", None) is False and uses_taps(review):
        problem = "use_aux_hidden_state is at the top level, where SGLang does not look for it."
        review.found("flag-misplaced", SILENT, problem, WORSE)
        config["eagle_config"] = {**review.nested, "use_aux_hidden_state": False}
    if not uses_taps(review):
        return
    if review.nested.get(TAP_IDS) == []:
        review.found("taps-empty", CRASH, f"eagle_config.{TAP_IDS} is an empty list.", FAILS)
        del review.nested[TAP_IDS]
    stated = _from_nested(review) or _from_top_level(review)
    for key in (TAP_IDS, TRAINER_TAP_IDS):
        config.pop(key, None)
    taps = stated or default_taps(target.layers)

    last = target.layers - (not target.architecture.startswith(review.loader.last_tap))
    spelling = _spelling(review, taps)
    if len(set(taps)) < len(taps) or taps[0] < 0 or taps[-1] > last or not spelling:
        problem = (
            f"The draft needs the inputs of the target's layers {taps}. {review.sglang} can give "
            f"those of layers 0 to {last}, each once."
        )
        review.found(
            "taps-range",
            CRASH,
            problem,
            FAILS,
            "Check that this is the draft's target, and correct its layer ids.",
        )
    elif len(taps) != 3 and not review.loader.general:
        problem = (
            f"The draft takes {len(taps)} of the target's states, and {review.sglang} always 3."
        )
        review.found("taps-count", CRASH, problem, NO_START, "Use SGLang 0.5.19 or later.")
    elif config.get("num_aux_hidden_states") not in (None, len(taps)):
        problem = (
            f"num_aux_hidden_states is {count(review)}, but the config reads {len(taps)} layers."
        )
        review.found(
            "taps-count", CRASH, problem, FAILS, f"List the layers in eagle_config.{TAP_IDS}."
        )
    elif len(taps) * target.width == review.width and review.has("fc"):
        problem = "Its inputs from the target are exactly as wide as it is, so SGLang skips its fc."
        review.found("fc-skipped", SILENT, problem, WORSE, ASK_PUBLISHER)
    elif taps != default_taps(target.layers) and not (
        review.loader.general or review.loader.patched
    ):
        problem = f"{review.sglang} makes its CUDA graphs read the default layers, not {taps}."
        review.found("taps-ignored", SILENT, problem, WORSE, "Run `specdial apply-patches`.")
    elif len(taps) != 3 and not review.loader.graphs_fit_taps:
        problem = f"The draft reads {len(taps)} layers, and {review.sglang} sizes its graphs for 3."
        effect = "The server stops while it captures CUDA graphs."
        fix = "Use SGLang 0.5.19 or later, or pass --disable-cuda-graph."
        review.found("taps-count", SUSPECT, problem, effect, fix)
    if stated:
        ids = spelling or [tap - 1 for tap in taps]
        config["eagle_config"] = {**review.nested, TAP_IDS: ids}
        review.stamp["tap_ids"] = BOUNDARIES if ids == taps else OUTPUTS


def _read(review: Review, ids: list[int]) -> list[int]:
    return review.loader.tapped(review.target.architecture, review.target.layers, ids)


def _spelling(review: Review, taps: list[int]) -> list[int] | None:
    """The nested ids that give these boundaries, on this release and target."""
    candidates = ([tap - 1 for tap in taps], taps)
    return next((ids for ids in candidates if _read(review, ids) == taps), None)


def _boundaries(ids: list[int], convention: str) -> list[int]:
    return sorted(index + (convention == OUTPUTS) for index in ids)


def _is_torchspec_for_vllm(review: Review) -> bool:
    """That export turns outputs into boundaries, but for one model type only."""
    renamed = not any("midlayer" in tensor.name for tensor in review.tensors.values())
    return review.dialect == "TorchSpec" and renamed and review.config["model_type"] == "kimi_k2"


def _from_nested(review: Review) -> list[int] | None:
    ids, layers = review.nested.get(TAP_IDS), review.target.layers
    if not ids:
        return None
    top_level = sorted(review.config.get(TAP_IDS) or [])
    if stamped := review.stamp.get("tap_ids"):
        convention, certain = stamped, True
    elif top_level == _boundaries(ids, OUTPUTS):  # written for both engines
        convention, certain = OUTPUTS, True
    elif max(ids) == layers:  # there is no such output
        convention, certain = BOUNDARIES, True
    elif sorted(ids) in (default_taps(layers), top_level) or _is_torchspec_for_vllm(review):
        is_default = _boundaries(ids, OUTPUTS) == default_taps(layers)
        convention, certain = OUTPUTS if is_default else BOUNDARIES, False
    else:
        convention, certain = OUTPUTS, False
    meant, read = _boundaries(ids, convention), _read(review, ids)
    if meant == read:
        return meant
    kind = "layers' inputs" if convention == BOUNDARIES else "layers' outputs"
    problem = (
        f"The layer ids {ids} {'are' if certain else 'look like'} {kind}, so the draft needs "
        f"the inputs of layers {meant}. {review.sglang} gives it those of {read}."
    )
    severity, effect = (
        (CRASH, FAILS) if read[-1] > layers else (SILENT if certain else SUSPECT, WORSE)
    )
    return meant if review.found("taps-convention", severity, problem, effect) else read


def _from_top_level(review: Review) -> list[int] | None:
    config, default = review.config, default_taps(review.target.layers)
    key = TAP_IDS if config.get(TAP_IDS) else TRAINER_TAP_IDS
    ids = config.get(key)
    if not ids:
        return None
    as_outputs = _boundaries(ids, OUTPUTS)
    if key == TRAINER_TAP_IDS or (
        review.dialect == "TorchSpec" and not _is_torchspec_for_vllm(review)
    ):
        meant = as_outputs
    elif as_outputs == default and review.dialect != "speculators":
        problem = (
            f"{key} is {ids} at the top level, which SGLang ignores. vLLM would take them as "
            "layers' inputs, but they look like the default ones, counted as layers' outputs."
        )
        effect = "If they are inputs, the draft reads each state one layer late."
        fix = "Convert the draft. That takes them as outputs; nest them, less 1, if they are not."
        review.found("taps-convention", SUSPECT, problem, effect, fix)
        return default
    else:
        meant = sorted(ids)
    if meant != default:
        problem = (
            f"{key} is at the top level, which SGLang ignores. The draft needs the inputs of "
            f"layers {meant}, and would get those of {default}."
        )
        severity, effect = (SILENT, WORSE) if len(meant) == 3 else (CRASH, NO_START)
        review.found("taps-ignored", severity, problem, effect)
    return meant
