"""A DFlash or DSpark draft. It reads several of the target's layers, and uses its head."""

from typing import Any

from specdial.catalog.loaders import DENSE_BLOCKS
from specdial.catalog.supported import RELEASES
from specdial.drafts import configs, identify
from specdial.drafts.identify import DSPARK
from specdial.drafts.review import (
    ASK_PUBLISHER,
    CRASH,
    NO_START,
    OTHER_TARGET,
    SILENT,
    SUSPECT,
    USELESS,
    WORSE,
    Review,
)
from specdial.drafts.rules import parameters, positions, target_class
from specdial.drafts.rules.parameters import Shapes
from specdial.drafts.source import CONFIG

NO_LAST_TAP = ("LlamaForCausalLM", "Qwen3ForCausalLM")  # these capture what enters a layer
ANCHOR = "sample_from_anchor"
MARKOV_HEADS = ("vanilla", "gated", "rnn")


def is_dense(config: dict[str, Any]) -> bool:
    """Whether its layers are Qwen3's, which is the layout that these rules know."""
    nested = config.get("dflash_config") or {}
    modes = f"{nested.get('attention_mode')} {nested.get('attention_modes')}".lower()
    plain = "mla" not in modes and not nested.get("use_hc") and "text_config" not in config
    return plain and identify.architecture_of(config) in DENSE_BLOCKS


def check(review: Review) -> None:
    if configs.LAYER in review.config and not _speculators(review):
        return
    target_class.check_block(review)
    _anchor(review)
    if not is_dense(review.config):
        review.notes.append("Its tensors were not checked: specdial does not know this layout.")
        _taps(review)
        _mask(review)
        return
    review.config = configs.flatten(review.config, review.source.place(CONFIG))
    if not _fits_target(review):
        return
    taps = _taps(review)
    _mask(review)
    _head(review)
    positions.fixed_context(review)
    parameters.compare(review, _modules(review, taps) | _markov(review))


def _setting(review: Review, key: str, bundled: str | None = None) -> Any:
    """SGLang takes the first of these places that has it."""
    config = review.config
    places = [(config.get("dflash_config") or {}).get(key), config.get(key)]
    if review.method == DSPARK:
        own = config.get("dspark_config") or {}
        places[:0] = [config.get(f"dspark_{bundled or key}"), own.get(key)]
    return next((value for value in places if value is not None), None)


def _speculators(review: Review) -> bool:
    """Reads the config as SGLang does. False if SGLang cannot."""
    config, layer = review.config, review.config[configs.LAYER] or {}
    vocabulary, ids = layer.get("vocab_size"), config.get("aux_hidden_state_layer_ids")
    if (
        RELEASES[review.loader.release].since("1.0.1")
        and config.get("architectures") == ["DSparkDraftModel"]
        and layer.get("model_type") == "qwen3"
        and config.get("draft_vocab_size") in (None, vocabulary)
        and ids
    ):
        config["target_layer_ids"] = [boundary - 1 for boundary in ids]
        if problem := _refused_value(config):
            review.found("speculators-config", CRASH, problem, NO_START, ASK_PUBLISHER)
        return problem is None
    problem = (
        f"Its config is in the speculators format. {review.sglang} cannot read this one: from "
        "1.0.1 on it reads only a DSpark draft with Qwen3's layers and the whole vocabulary."
    )
    fix = "Use a draft that was exported for SGLang."
    review.found("speculators-config", CRASH, problem, NO_START, fix)
    return False


def _refused_value(config: dict[str, Any]) -> str | None:
    """SGLang is stricter with the speculators format than with its own."""
    ids = config["aux_hidden_state_layer_ids"]
    if ids != sorted(set(ids)):
        return f"aux_hidden_state_layer_ids is {ids!s:.80}, and SGLang wants it rising."
    if config.get("markov_head_type") not in MARKOV_HEADS:
        return f"markov_head_type must be one of {', '.join(MARKOV_HEADS)}."
    for key in ("block_size", "markov_rank", "mask_token_id"):
        if type(config.get(key)) is not int:
            return f"{key} must be a whole number, at the top level of the config."
    for key in (ANCHOR, "enable_confidence_head", "confidence_head_with_markov"):
        if not isinstance(config.get(key, False), bool):
            return f"{key} must be true or false."
    return None


def _anchor(review: Review) -> None:
    """Whether DSpark's first slot, which holds the last token, guesses too. SGLang assumes so."""
    config = review.config
    if review.method != DSPARK or ANCHOR in config:
        return
    fix = f'Add "{ANCHOR}": false at the top level of its {CONFIG}.'
    assumed = f"SGLang takes {ANCHOR} as true, and so reads each guess one slot early."
    if _setting(review, ANCHOR) is False:
        problem = f"{ANCHOR} is false only in a part of the config that is not read. {assumed}"
        review.found("anchor", SILENT, problem, USELESS, fix)
    elif configs.LAYER in config:
        block, guesses = config["block_size"], identify.declared_tokens(config)
        if guesses == block - 1:
            problem = f"Its block of {block} makes {guesses} guesses, so none in its first slot."
            review.found("anchor", SILENT, f"{problem} {assumed}", USELESS, fix)
        elif guesses != block:
            problem = f"The config has no {ANCHOR}, which vLLM takes as false and SGLang as true."
            fix += " Make it true if the draft's first slot was trained to guess."
            review.found("anchor", SUSPECT, problem, USELESS, fix)


def _fits_target(review: Review) -> bool:
    target, vocabulary = review.target, review.config["vocab_size"]
    if review.width != target.width:
        problem = f"The draft's width is {review.width}, and the target's {target.width}."
        review.found("wrong-target", CRASH, problem, NO_START, OTHER_TARGET)
        return False
    trained = _setting(review, "num_target_layers")
    if target.vocabulary not in (None, vocabulary):
        problem = f"Its vocabulary has {vocabulary:,} tokens, the target's {target.vocabulary:,}."
        review.found("wrong-target", SUSPECT, problem, USELESS, OTHER_TARGET)
    elif trained not in (None, target.visits):
        problem = f"It was trained on {trained} layers, and the target has {target.visits}."
        review.found("wrong-target", SUSPECT, problem, USELESS, OTHER_TARGET)
    return True


def _taps(review: Review) -> int:
    """How many states `fc` is given. An id names the layer whose output is taken."""
    ids, target = _setting(review, "target_layer_ids"), review.target
    if ids is None:
        review.notes.append("It names no target_layer_ids, so SGLang picks evenly spread ones.")
        return int(review.config.get("num_hidden_layers") or 0)
    last = target.visits - 1 - (target.architecture in NO_LAST_TAP)
    shown = f"target_layer_ids is {ids!s:.80}"
    if not ids or min(ids) < 0 or max(ids) > last:
        problem = f"{shown}, but SGLang can read only layers 0 to {last} of this target."
        review.found("taps-range", CRASH, problem, NO_START, OTHER_TARGET)
    elif ids != sorted(set(ids)) and is_dense(review.config):
        problem = f"{shown}, but the target hands over each layer once, in rising order."
        repeats = len(set(ids)) < len(ids)
        severity, effect = (CRASH, NO_START) if repeats else (SILENT, WORSE)
        review.found("taps-order", severity, problem, effect, ASK_PUBLISHER)
    return len(ids)


def _mask(review: Review) -> None:
    """The token that stands in each place of the block that is still to be guessed."""
    token, size = _setting(review, "mask_token_id", "noise_token_id"), review.target.vocabulary
    if token is None and is_dense(review.config):
        if review.method == DSPARK:
            problem = "The config has no mask_token_id."
            review.found("mask-token", CRASH, problem, NO_START, ASK_PUBLISHER)
        else:
            review.notes.append("It has no mask_token_id, so SGLang asks the target's tokenizer.")
    elif token is not None and size and not 0 <= token < size:
        problem = f"mask_token_id is {token}, outside the target's {size:,} tokens."
        review.found("mask-token", CRASH, problem, NO_START, OTHER_TARGET)


def _head(review: Review) -> None:
    rows, vocabulary = review.rows("lm_head.weight"), review.config["vocab_size"]
    if rows and rows < vocabulary and not review.config.get("has_own_lm_head"):
        problem = f"Its own head has {rows:,} tokens, but SGLang uses the target's in its place."
        review.found("head-replaced", SUSPECT, problem, WORSE, "Use another draft.")


def _modules(review: Review, taps: int) -> Shapes:
    config, width = review.config, review.width
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or width // heads
    queries, keys = heads * size, (config.get("num_key_value_heads") or heads) * size
    modules: Shapes = {"fc": (width, taps * width), "hidden_norm": (width,), "norm": (width,)}
    fc = review.tensors.get("fc.weight")
    packed = bool(config.get("quantization_config"))
    if fc and not packed and fc.shape[:1] == (width,) and fc.shape != modules["fc"]:
        problem = (
            f"fc takes {fc.shape[-1] / width:g} of the target's layers, but the config has SGLang "
            f"read {taps}."
        )
        fix = "Set dflash_config.target_layer_ids to the layers that it was trained on."
        review.found("taps-count", CRASH, problem, NO_START, fix)
        del modules["fc"]
    for index in parameters.layers(review, config["num_hidden_layers"]):
        layer = f"layers.{index}"
        attention: Shapes = {"o_proj": (width, queries), "q_norm": (size,), "k_norm": (size,)}
        if review.has(f"{layer}.self_attn.qkv_proj"):
            attention["qkv_proj"] = (queries + 2 * keys, width)
        else:
            attention |= {"q_proj": (queries, width)}
            attention |= {"k_proj": (keys, width), "v_proj": (keys, width)}
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        own |= parameters.mlp(review, layer, config)
        modules |= {f"{layer}.{name}": shape for name, shape in own.items()}
    return modules


def _markov(review: Review) -> Shapes:
    """DSpark's head, which corrects each guess by the one before it."""
    if review.method != DSPARK:
        return {}
    rank = _setting(review, "markov_rank")
    has_type = _setting(review, "markov_head_type") or identify.bundles_dspark(review.config)
    if not rank or not has_type:
        problem = "The config lacks markov_rank or markov_head_type, which DSpark's head needs."
        review.found("markov-head", CRASH, problem, NO_START, ASK_PUBLISHER)
        return {}
    return {f"markov_head.markov_w{n}": (review.config["vocab_size"], rank) for n in (1, 2)}
