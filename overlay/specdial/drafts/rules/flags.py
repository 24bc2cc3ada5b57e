"""Settings that change an EAGLE-3 draft's maths: are they set, and does SGLang honour them?"""

from specdial.catalog.loaders import PATCHED_FLAGS, QK_NORM
from specdial.drafts.review import SILENT, WORSE, Review

# A tensor that is loaded only under a flag.
_SWITCHED = {
    "input_norm.weight": "norm_before_fc",
    "fc_norm.0.weight": "fc_norm",
    "fc.bias": "bias",
    "layers.0.self_attn.k_proj.bias": "attention_bias",
    "layers.0.self_attn.k_norm.weight": QK_NORM,
}
_TOP_LEVEL_ONLY = ("norm_before_residual", "norm_output", "fc_norm")


def placement(review: Review) -> None:
    config, nested = review.config, review.nested
    if config.pop("use_aux_norm", False):
        config["fc_norm"] = True
    if "norm_before_fc" in nested:
        config["norm_before_fc"] = nested.pop("norm_before_fc")
    for flag in _TOP_LEVEL_ONLY:
        if nested.pop(flag, False) and not config.get(flag):
            problem = f"{flag} is inside eagle_config, where SGLang does not look for it."
            config[flag] = review.found("flag-misplaced", SILENT, problem, WORSE)
    if review.dialect == "speculators" and "norm_before_residual" not in config:
        config["norm_before_residual"] = True
        review.notes.append("norm_before_residual is left out. As in vLLM, that means true.")
    for name, flag in _SWITCHED.items():
        if name in review.tensors and not config.get(flag):
            problem = (
                f"The draft has {review.tensors[name].name}, which SGLang drops unless the config "
                f"sets {flag}."
            )
            config[flag] = review.found("flag-unset", SILENT, problem, WORSE)


def support(review: Review) -> None:
    for flag in sorted(PATCHED_FLAGS):
        if review.config.get(flag) and not review.loader.honours(review.architecture, flag):
            if review.is_latent:
                where, fix = "an MLA draft", "Use another draft, or a release that reads it."
            else:
                where, fix = "a draft without specdial's patches", "Run `specdial apply-patches`."
            review.found(
                "flag-ignored", SILENT, f"{review.sglang} ignores {flag} in {where}.", WORSE, fix
            )
