"""What the draft takes from its target: the width of its states, its embedding and its head."""

import numpy as np

from specdial.catalog.loaders import OWN_EMBEDDING
from specdial.drafts.review import (
    ASK_PUBLISHER,
    CRASH,
    NO_START,
    SILENT,
    SUSPECT,
    USELESS,
    WORSE,
    Review,
)
from specdial.drafts.rules import taps
from specdial.drafts.tensors import FLOATS, Tensor

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
WRONG_TARGET = "Give the target that the draft was trained for."
PADDING = 1024  # models with one tokenizer pad their vocabularies differently, by up to this
# Of the embedding's norm. Rounding stays below the first; a fine-tuned target, below the second.
ROUNDED, RETRAINED = 0.01, 0.1
SAMPLES, SAMPLE_ROWS = 16, 16


def fits_target(review: Review) -> bool:
    """Nothing else is worth saying about a draft for another model."""
    config, target = review.config, review.target
    fc, problem = review.tensors.get("fc.weight"), None
    if review.is_eagle3 and taps.uses_taps(review):
        joined = taps.count(review) * target.width
        if fc and fc.dtype in FLOATS and len(fc.shape) == 2 and fc.shape[1] != joined:
            problem = (
                f"Its fc takes {fc.shape[1]:,} values, but {taps.count(review)} target layers "
                f"are {joined:,}."
            )
            if fc.shape[1] % target.width == 0:
                fix = (
                    f"List its {fc.shape[1] // target.width} layers in the config. Or give the "
                    "target that it was trained for."
                )
                return not review.found("taps-count", CRASH, problem, NO_START, fix)
    elif review.width != target.width:
        problem = f"It takes states {review.width:,} wide, and the target's are {target.width:,}."
    if problem:
        return not review.found("wrong-target", CRASH, problem, NO_START, WRONG_TARGET)

    own, wanted = config["vocab_size"], target.vocabulary
    stated = config.pop("target_vocab_size", None) or review.rows("t2d") or review.rows(EMBEDDING)
    if wanted in (None, own):
        return True
    problem = f"Its vocab_size is {own:,}, and the target's {wanted:,}."
    if stated == wanted:
        problem += " That key must give the target's."
        review.found("vocab-size", CRASH, problem, "The server stops, or embeds tokens wrongly.")
        config["vocab_size"] = wanted
    elif wanted and abs(own - wanted) <= PADDING:
        review.found("vocab-size", SUSPECT, problem, "It may be for another model.", WRONG_TARGET)
    else:
        return not review.found("wrong-target", SILENT, problem, USELESS, WRONG_TARGET)
    return True


def target_width(review: Review) -> None:
    config, width = review.config, review.target.width
    stated = config.pop("target_hidden_size", review.width)
    if stated is None and review.is_latent:
        stated = review.width
    if stated != width:
        problem = (
            f"SGLang takes target_hidden_size as {stated or 'null'}, and the target's width is "
            f"{width}."
        )
        review.found("target-hidden-size", CRASH, problem, NO_START)
    if width != review.width:
        config["target_hidden_size"] = width


def embedding(review: Review) -> None:
    config, own = review.config, review.tensors.get(EMBEDDING)
    narrower = review.width != review.target.width
    if narrower or config.get(OWN_EMBEDDING):
        if not own:
            why = "it differs from the target in width" if narrower else f"it sets {OWN_EMBEDDING}"
            problem = f"The draft needs its own {EMBEDDING}, since {why}, but has none."
            review.found("embedding-missing", SILENT, problem, USELESS, ASK_PUBLISHER)
        return
    if not own or own.shape != (config["vocab_size"], review.width):
        return
    gap = _gap(own, review.target.embedding)
    if gap is None and not config.get("embed_requires_grad"):
        review.notes.append(
            "SGLang replaces the draft's embedding with the target's. They were not compared, "
            "since the target's weights could not be read."
        )
        return
    if gap is not None and gap <= ROUNDED:
        return
    differs = "was trained" if gap is None else f"differs from the target's by {gap:.0%}"
    problem = f"The draft's embedding {differs}, and SGLang replaces it with the target's."
    if review.is_eagle3 and not review.is_latent:
        severity = SILENT if gap and gap > RETRAINED else SUSPECT
        if review.found("embedding-replaced", severity, problem, WORSE):
            config[OWN_EMBEDDING] = True
    else:
        review.found("embedding-replaced", SUSPECT, problem, WORSE, WRONG_TARGET)


def _gap(own: Tensor, theirs: Tensor | None) -> float | None:
    """The largest relative difference in a few blocks of rows."""
    if not theirs or own.dtype not in FLOATS or own.shape[1:] != theirs.shape[1:]:
        return None
    rows, gaps = min(own.shape[0], theirs.shape[0]), [0.0]
    for start in range(0, rows, max(rows // SAMPLES, SAMPLE_ROWS)):
        stop = min(start + SAMPLE_ROWS, rows)
        a, b = (tensor.values(start, stop).astype(np.float64) for tensor in (own, theirs))
        if a.any():  # zeros are a placeholder
            gaps.append(float(np.linalg.norm(a - b) / max(np.linalg.norm(a), np.linalg.norm(b))))
    return max(gaps)


def head(review: Review) -> None:
    config, rows = review.config, review.rows(HEAD)
    keyed, size = "draft_vocab_size" in config, config.get("draft_vocab_size")
    # With a tied head, SGLang does not replace a null before it sizes the graphs.
    if not review.is_latent and size is None and (not keyed or config.get("tie_word_embeddings")):
        review.found("draft-vocab-size", CRASH, "The config has no draft_vocab_size.", NO_START)
    if not review.has("lm_head"):
        return _without_head(review, size)
    if config.get("tie_word_embeddings"):
        problem = (
            "tie_word_embeddings is true, so SGLang uses the embedding in place of the draft's "
            "own head."
        )
        review.found(
            "head-tied", SILENT, problem, "Its accept length is near 1, or it stops on an index."
        )
    elif size is None and (keyed or review.is_latent):
        problem = (
            "draft_vocab_size is not a number, so SGLang replaces the draft's own head with the "
            "target's."
        )
        if rows == config["vocab_size"]:
            review.found("head-replaced", SILENT, problem, WORSE)
        else:
            review.found("head-replaced", CRASH, problem, NO_START)
    if size and rows and size != rows:
        problem = f"draft_vocab_size is {size:,}, but the head has {rows:,} rows."
        review.found("draft-vocab-size", CRASH, problem, NO_START)
    config.update(tie_word_embeddings=False, draft_vocab_size=rows or size)


def _without_head(review: Review, size: int | None) -> None:
    config, target = review.config, review.target
    full, tied = config["vocab_size"], config.get("tie_word_embeddings")
    keeps_embedding = review.width != target.width or config.get(OWN_EMBEDDING)
    size = size or review.rows("d2t")
    if (size or full) != full or (review.width != target.width and not tied):
        problem = f"The draft has no {HEAD}, and the target's does not have its shape."
        review.found("head-missing", SILENT, problem, USELESS, ASK_PUBLISHER)
        config["draft_vocab_size"] = size
        return
    if tied and (keeps_embedding or target.tied):
        config["draft_vocab_size"] = full
        return
    if tied:
        problem = (
            "tie_word_embeddings is true, so the draft's head is the target's embedding, and not "
            "its head."
        )
        if not review.found("head-tied", SUSPECT, problem, USELESS):
            config["draft_vocab_size"] = full
            return
    elif config.get("draft_vocab_size"):
        problem = (
            f"The draft has no {HEAD}. SGLang lends it the target's only if draft_vocab_size is "
            "null."
        )
        review.found("head-missing", SILENT, problem, USELESS)
    elif keeps_embedding:
        problem = "With the target's head, SGLang also replaces the draft's own embedding."
        review.found("embedding-replaced", SILENT, problem, WORSE)
    config.update(tie_word_embeddings=False, draft_vocab_size=None)
    if keeps_embedding and target.head:
        review.tensors[HEAD], config["draft_vocab_size"] = target.head, target.head.shape[0]
    elif keeps_embedding:
        problem = "The draft needs a copy of the target's head, which could not be read."
        review.found(
            "head-missing",
            SILENT,
            problem,
            WORSE,
            "Give a target that has its weights, unquantised.",
        )
