"""Whether the target's class has the methods that a draft's worker calls on it."""

from specdial.drafts import classes
from specdial.drafts.identify import DSPARK
from specdial.drafts.review import CRASH, NO_START, Review

SHARES_EMBEDDING, TAPS_LAYERS = "get_embed_and_head", "set_eagle3_layers_to_capture"


def check_block(review: Review) -> None:
    """DSpark's worker takes either method."""
    package, name = review.serving.package, review.target.architecture
    ways = ["set_dflash_layers_to_capture"]
    if review.method == DSPARK:
        ways.append("set_dspark_layers_to_capture")
    if package is not None and classes.lacking(package, name, ways) == ways:
        problem = f"In the installed {review.sglang}, {name} lacks {' and '.join(ways)}."
        fix = "Use a release of SGLang that passes its states to a draft, or another method."
        review.found("target-class", CRASH, problem, NO_START, fix)


def check(review: Review) -> None:
    package, name = review.serving.package, review.target.architecture
    if package is None:
        return
    needed = [SHARES_EMBEDDING]
    if review.is_eagle3 and review.nested.get("use_aux_hidden_state", True):
        needed.append(TAPS_LAYERS)
    if missing := classes.lacking(package, name, needed):
        problem = (
            f"In the installed {review.sglang}, {name} lacks {' and '.join(missing)}, which this "
            "draft's worker calls on its target."
        )
        fix = "Use a release of SGLang in which it has that, or --speculative-algorithm NGRAM."
        if not review.loader.patched:  # a patch may add them
            fix = f"Run `specdial apply-patches`, and check again. {fix}"
        review.found("target-class", CRASH, problem, NO_START, fix)
