"""Whether SGLang finds the right class for the draft, and runs it with the right algorithm."""

import json

from specdial.catalog.loaders import LATENT3, LLAMA1, LLAMA3, QWEN1
from specdial.drafts import configs, identify
from specdial.drafts.review import CRASH, NO_START, SILENT, SUSPECT, USELESS, Review
from specdial.drafts.source import CONFIG
from specdial.drafts.target import dtype_of

# Of speculators, and of remote code that the converted folder will not have.
_FOREIGN_KEYS = ("speculators_config", "speculators_model_type", "speculators_version", "auto_map")


def encoding(review: Review) -> None:
    if json.detect_encoding(review.source.read(CONFIG)) != "utf-8":
        problem = f"{CONFIG} has a byte-order mark or is UTF-16, which transformers cannot read."
        review.found("config-encoding", CRASH, problem, NO_START)


def model_class(review: Review) -> None:
    config, layer = review.config, "layers.0.self_attn"
    if review.is_eagle3:
        review.architecture = LATENT3 if review.has(f"{layer}.kv_b_proj") else LLAMA3
    else:
        biased = (
            f"{layer}.q_proj.bias" in review.tensors
            and f"{layer}.o_proj.bias" not in review.tensors
        )
        named = identify.architecture_of(config) in (QWEN1, "Qwen2ForCausalLM")
        review.architecture = QWEN1 if biased or named else LLAMA1

    named_class = identify.architecture_of(config)
    if review.is_latent and not review.loader.general:
        problem = f"{review.sglang} has no class for a draft with latent attention (MLA)."
        review.found("latent-attention", CRASH, problem, NO_START, "Use SGLang 0.5.12 or later.")
    elif review.dialect == "speculators" and named_class != review.architecture:
        problem = "The config is in the speculators format, which SGLang does not read."
        review.found("speculators-config", CRASH, problem, NO_START)
    elif named_class != review.architecture:
        problem = (
            f"architectures names {named_class or 'no class'}, but SGLang serves these tensors as "
            f"{review.architecture}."
        )
        review.found(
            "architecture",
            CRASH,
            problem,
            "The server stops, or loads the draft as an ordinary model.",
        )
    elif configs.LAYER in (stored := review.source.json()) and "hidden_size" not in stored:
        problem = f"The layer's sizes are inside {configs.LAYER}, where SGLang does not look."
        review.found("speculators-config", CRASH, problem, NO_START)
    elif not config.get("model_type"):
        review.found("model-type", CRASH, "The config has no model_type.", NO_START)

    match config.get("speculators_config"):
        case {"proposal_methods": [{"speculative_tokens": int(steps)}, *_]} if steps > 0:
            review.stamp["steps"] = steps
    for key in _FOREIGN_KEYS:
        config.pop(key, None)
    config["architectures"] = [review.architecture]
    if config.get("model_type") not in configs.DEFAULTS:
        config["model_type"] = "deepseek_v3" if review.is_latent else "llama"


def algorithm(review: Review) -> None:
    given, right = review.serving.algorithm, str(review.method).upper()
    if given not in (None, right):
        problem = (
            f"It is an {identify.TITLES[str(review.method)]} draft, but the algorithm is {given}."
        )
        severity, effect = (SILENT, USELESS) if review.is_eagle3 else (CRASH, NO_START)
        review.found(
            "algorithm", severity, problem, effect, f"Pass --speculative-algorithm {right}."
        )


def activation(review: Review) -> None:
    if (name := review.config.get("hidden_act", "silu")) != "silu":
        problem = f"hidden_act is {name!r:.80}, and SGLang's drafts have only silu."
        review.found("activation", CRASH, problem, NO_START, "Correct it, or use another draft.")


def precision(review: Review) -> None:
    """The draft is handed the target's states and embedding as they are."""
    config, wanted = review.config, review.target.dtype
    own = dtype_of(config)
    # SGLang's `auto` reads float32, or no type, as float16.
    if wanted and (own == "bfloat16") != (wanted == "bfloat16"):
        problem = f"The draft's config says {own or 'no dtype':.40}, and the target's {wanted:.40}."
        if review.serving.dtype == "auto":
            fix = "Convert the draft. Or pass --dtype, which sets both."
            review.found("dtype", CRASH, problem, "The draft's first pass fails.", fix)
        elif review.serving.dtype is None:
            review.notes.append(f"{problem} Serve it with --dtype, or convert it.")
    if wanted or own:
        config.pop("dtype", None)
        config["torch_dtype"] = wanted or own


def quantisation(review: Review) -> None:
    method = review.serving.quantization
    # The others quantise plain weights as they load them.
    needs_export = method and any(name in method for name in ("awq", "gptq", "compressed"))
    if needs_export and not review.config.get("quantization_config"):
        review.found(
            "quantization",
            SUSPECT,
            f"The draft is not quantised, but inherits --quantization {method}.",
            NO_START,
            "Pass --speculative-draft-model-quantization unquant.",
        )
