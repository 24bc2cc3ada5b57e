"""Whether every parameter that SGLang builds is filled, and every tensor reaches one."""

import re

import numpy as np

from specdial.catalog.loaders import LLAMA1, LLAMA3, OWN_EMBEDDING
from specdial.drafts.configs import LATENT_SIZES
from specdial.drafts.names import canonical, layer_count, listed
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
from specdial.drafts.rules.sharing import EMBEDDING, HEAD
from specdial.drafts.shapes import parameters
from specdial.drafts.tensors import DTYPES, FLOATS

_DERIVED = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")
_NORM = re.compile(r"norm\.(weight|bias)$")


def layers(review: Review) -> None:
    config, tensors = review.config, review.tensors
    stated, real = config["num_hidden_layers"], layer_count(list(tensors)) or 1
    one_only = review.is_eagle3 and (review.is_latent or not review.loader.general)
    if real > 1 and one_only:
        problem = f"The draft has {real} layers, and {review.sglang} builds it with one."
        fix = "Use another draft." if review.is_latent else "Use SGLang 0.5.12 or later."
        review.found("layer-count", CRASH, problem, NO_START, fix)
    elif stated != real:
        problem = f"num_hidden_layers is {stated}, but the weights have {real}."
        crashes = one_only or not stated
        review.found(
            "layer-count", CRASH if crashes else SILENT, problem, NO_START if crashes else USELESS
        )
    config["num_hidden_layers"] = real

    for index in range(1, real if review.is_eagle3 else 0):
        theirs, ours = (
            f"layers.{index}.{norm}.weight" for norm in ("input_layernorm", "hidden_norm")
        )
        if theirs in tensors and (ours not in tensors or review.dialect == "speculators"):
            problem = (
                f"Layer {index} norms its input with input_layernorm, where SGLang uses "
                "hidden_norm."
            )
            review.found("later-layer-norm", SILENT, problem, WORSE)
            tensors[ours] = tensors.pop(theirs)


def sizes(review: Review) -> bool:
    """Completes the attention's sizes. False if they cannot be known."""
    config = review.config
    heads, rows = config["num_attention_heads"], review.rows("layers.0.self_attn.q_proj.weight")
    if review.is_latent:
        if lacking := [key for key in LATENT_SIZES if not config.get(key)]:
            problem = f"The config lacks {listed(lacking)}, which SGLang's MLA draft needs."
            review.found("shape", CRASH, problem, NO_START, ASK_PUBLISHER)
        return not lacking
    config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
    if config["model_type"] == "llama" and review.width % heads:
        if review.loader.general:
            problem = (
                f"transformers 5 refuses a llama config of {heads} heads in a width of "
                f"{review.width}."
            )
            review.found("model-type", CRASH, problem, NO_START)
        config["model_type"] = "qwen3"  # the same keys, without that rule
    if not config.get("head_dim"):
        config["head_dim"] = review.width // heads
        if rows and rows % heads == 0 and rows // heads != config["head_dim"]:
            problem = (
                f"The config has no head_dim. SGLang assumes {config['head_dim']}, and the weights "
                f"have {rows // heads}."
            )
            review.found(
                "head-dim", CRASH, problem, "The server stops, or loads a part of each projection."
            )
            config["head_dim"] = rows // heads
    return True


def first_generation(review: Review) -> None:
    """EAGLE-1 and EAGLE-2."""
    config, tensors = review.config, review.tensors
    tensors.pop(HEAD, None)  # a copy of the target's, which SGLang uses
    review.ids = np.arange(config["vocab_size"])
    if config.get("tie_word_embeddings"):
        problem = "tie_word_embeddings is true, so SGLang cannot hand the draft the target's head."
        review.found("head-tied", CRASH, problem, NO_START)
    config["tie_word_embeddings"] = False
    if "fc.bias" not in tensors:
        problem = "The draft has no fc.bias, so SGLang leaves a random one there."
        review.found("fc-bias", SILENT, problem, WORSE)
        review.made["fc.bias"] = np.zeros(review.width, np.float32)
    biased = "layers.0.self_attn.q_proj.bias" in tensors and review.architecture == LLAMA1
    if biased and not (config.get("attention_bias") or config.get("bias")):
        problem = (
            "The draft's attention has biases, which SGLang drops unless the config sets "
            "attention_bias."
        )
        config["attention_bias"] = review.found("flag-unset", SILENT, problem, WORSE)


def contents(review: Review) -> None:
    tensors, (required, optional) = review.tensors, parameters(review)
    shapes, quantised = required | optional, bool(review.config.get("quantization_config"))
    modules = {name.rpartition(".")[0] for name in shapes if len(shapes[name]) == 2}

    def is_packed(name: str) -> bool:
        return quantised and name.rpartition(".")[0] in modules | {"layers.0.self_attn"}

    missing = [name for name in required if name not in tensors and name not in review.made]
    if missing := [
        name
        for name in missing
        if not (is_packed(name) and review.has(name.removesuffix(".weight")))
    ]:
        problem = f"The draft lacks {listed(missing)}, which SGLang then leaves unfilled."
        review.found("tensor-missing", SILENT, problem, USELESS, ASK_PUBLISHER)

    known = {
        name: t
        for name, t in tensors.items()
        if name in shapes and (t.dtype in FLOATS or not is_packed(name))
    }
    wrong = [
        f"{t.name} is {list(t.shape)}, not {list(shapes[name])}"
        for name, t in known.items()
        if t.shape != shapes[name]
    ]
    wrong += [
        f"{t.name} is {DTYPES.get(t.dtype, [t.dtype])[0]}, with no quantization_config"
        for t in known.values()
        if t.dtype not in FLOATS
    ]
    if wrong:
        problem = f"The tensors do not fit the config: {'; '.join(wrong[:3])}."
        effect = "The server stops, or loads a part of the tensor."
        review.found(
            "shape", CRASH, problem, effect, "Use the config that was exported with these weights."
        )

    dropped = {
        name: tensors.pop(name)
        for name in list(tensors)
        if name not in shapes and not is_packed(name)
    }
    extra = [tensor.name for name, tensor in dropped.items() if not _DERIVED.search(name)]
    if norms := [name for name in extra if _NORM.search(name) and not review.is_eagle3]:
        problem = (
            f"The draft has {listed(norms)}, as HASS drafts do. SGLang's EAGLE has no such norm."
        )
        review.found("norm-dropped", SILENT, problem, WORSE, "Use another draft.")
    elif extra:
        problem = f"SGLang has no parameter for {listed(extra)}, and drops what it cannot place."
        effect = "If the draft was trained with that, fewer tokens are accepted."
        review.found("tensor-extra", SUSPECT, problem, effect, "Use another draft.")


def names(review: Review) -> None:
    shared = review.width == review.target.width and not review.config.get(OWN_EMBEDDING)
    if shared and EMBEDDING in review.tensors and review.target.embedding:
        del review.tensors[EMBEDDING]
    lost = [
        tensor.name
        for name, tensor in review.tensors.items()
        if tensor.source is review.source
        and not (shared and name == EMBEDDING)
        and not review.loader.loads(review.architecture, tensor.name, canonical(tensor.name))
    ]
    if layer := [
        name
        for name in lost
        if name.removeprefix("model.").startswith("layers.0.")
        and review.architecture == LLAMA3
        and not review.loader.general
    ]:
        problem = (
            f"The layer is named layers.0, but {review.sglang} loads only midlayer. It drops all "
            f"{len(layer)} tensors."
        )
        review.found("layer-name", SILENT, problem, USELESS)
    if others := [name for name in lost if name not in layer]:
        problem = (
            f"{review.sglang} does not recognise {listed(others)} under that name, and drops it."
        )
        review.found("tensor-name", SILENT, problem, USELESS)
