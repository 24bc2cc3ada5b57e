"""Names and loads the tensors of a draft that has a checkpoint of its own.

SGLang's loaders pass over a name that they do not know, and some expect the whole checkpoint in
one call. An update may have any part of it.
"""

import contextlib
import dataclasses
import difflib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from specdial.wrapping import wrap

Runner = Any  # SGLang's ModelRunner

VOCABULARY = ("embed_tokens", "lm_head")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The loaders of DSpark and Domino refuse a call that lacks any tensor of these heads.
WHOLE_HEADS = ("confidence_head.", "prefix_gru.", "corrector.", "embed_proj.")
NAMED = 3  # tensors in a message


def _plain(name: str) -> str:
    """Trainers and releases differ in these parts of a name."""
    return name.removeprefix("model.").replace("midlayer.", "layers.0.")


def _borrowed(target: Any, draft: Any) -> set[str]:
    """Modules such as embed_tokens, where the draft uses the target's own tensor."""
    addresses = {weight.data_ptr() for weight in target.parameters() if weight.numel()}
    weights = dict(draft.named_parameters(remove_duplicate=False))
    shared = [name for name, weight in weights.items() if weight.data_ptr() in addresses]
    # DFlash has neither at first, and may take the target's head on its first step.
    absent = {part for part in VOCABULARY if not any(part in name for name in weights)}
    return absent | {name.removesuffix(".weight").rpartition(".")[2] for name in shared}


class DraftWeights:
    def __init__(self, target: Runner, draft: Runner) -> None:
        from sglang.srt.model_loader.loader import DefaultModelLoader

        self.model = draft.model
        self.first_source = DefaultModelLoader.Source.init_new(draft.model_config, draft.model)
        self.parameters = set(dict(draft.model.named_parameters()))
        self.borrowed = _borrowed(target.model, draft.model)
        aliased = dict(draft.model.named_parameters(remove_duplicate=False))
        held = [*aliased, *dict(draft.model.named_buffers())]
        parts = [
            name.replace(whole, part) for name in held for whole in FUSED for part in FUSED[whole]
        ]
        self.spellings = {_plain(name): name for name in parts}
        wrap(draft.model, "load_weights", self._load)

    def owns(self, name: str) -> bool:
        """A draft's copy of a shared tensor would overwrite the target's, and change answers."""
        return self.borrowed.isdisjoint(name.split("."))

    def names_in(self, path: str, load_format: str = "auto") -> list[str]:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader

        source = dataclasses.replace(self.first_source, model_or_path=path)
        loader = DefaultModelLoader(LoadConfig(load_format=load_format))
        return [name for name, _ in loader._get_weights_iterator(source)]

    @functools.cached_property
    def first_spellings(self) -> dict[str, str]:
        """The checkpoint of start-up has names that no parameter has, such as those of experts."""
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # it may be gone by now
            return {_plain(name): name for name in self.names_in(self.first_source.model_or_path)}
        return {}

    def spelling(self, name: str) -> str | None:
        """The name as the draft's loader knows it, if it does."""
        plain = _plain(name)
        if plain in ("d2t", "t2d") and hasattr(self.model, "hot_token_id"):
            return plain
        if plain.endswith("rotary_emb.inv_freq"):  # every loader computes its own
            return name
        return self.first_spellings.get(plain) or self.spellings.get(plain)

    def unknown(self, names: Collection[str], direct: bool = False) -> str | None:
        """Says which of these the draft lacks. A `direct` update goes by the parameters' names."""
        known = self.parameters.__contains__ if direct else self.spelling
        lacking = [name for name in names if not known(name)]
        if not lacking:
            return None
        more = f" and {len(lacking) - NAMED} more" if len(lacking) > NAMED else ""
        choices = self.parameters if direct else {**self.spellings, **self.first_spellings}.values()
        close = difflib.get_close_matches(lacking[0], choices, 1)
        hint = f" The nearest name is {close[0]}." if close else ""
        return f"The draft has no tensor named {', '.join(lacking[:NAMED])}{more}.{hint}"

    def _load(self, stock: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        with _head_in_token_order(self.model):
            return stock(self._completed(weights))

    def _completed(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        held = self.model.named_parameters()
        lacking = {name: each for name, each in held if name.startswith(WHOLE_HEADS)}
        for given, tensor in weights:
            name = self.spelling(given) or given
            lacking.pop(_plain(name), None)
            # EAGLE-3's loader adds a range on the host to it.
            yield name, tensor.cpu() if name == "d2t" else tensor
        for name, parameter in lacking.items():
            yield name, parameter.data.clone()


@contextlib.contextmanager
def _head_in_token_order(model: Any) -> Iterator[None]:
    """Gemma's assistant sorts its head by centroid after every load, also if that had no head."""
    if not getattr(model, "use_ordered_embeddings", False):
        yield
        return
    head = model.lm_head.weight.data
    head[model.token_ordering.long()] = head.clone()
    try:
        yield
    except Exception:
        model._reorder_embedding_to_centroid_order()
        raise
