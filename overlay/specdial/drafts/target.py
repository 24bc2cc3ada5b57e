"""What a draft has to agree with in its target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from specdial.catalog.loaders import CONTEXT_KEYS
from specdial.drafts import weights
from specdial.drafts.identify import architecture_of
from specdial.drafts.source import CONFIG, Source, UnreadableError
from specdial.drafts.tensors import FLOATS, MOST_TOKENS, Tensor

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")


@dataclass(frozen=True)
class Target:
    name: str
    revision: str | None
    architecture: str
    width: int
    layers: int
    vocabulary: int | None  # a multimodal model's config may leave these to its class
    context: int | None
    dtype: str | None
    tied: bool
    quantised: bool
    text: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # its config

    @classmethod
    def read(cls, name: str) -> "Target":
        return cls.of(name, None, Source(name).json())

    @classmethod
    def of(cls, name: str, revision: str | None, config: Mapping[str, Any]) -> "Target":
        text = dict(config)
        for part in _TEXT_PARTS:
            if isinstance(text.get(part), dict):
                text |= {key: value for key, value in text[part].items() if value is not None}
        width = _count(text, "hidden_size")
        layers = _count(text, "num_hidden_layers") or _count(text, "num_layers")
        kinds = text.get("layers_block_type") or text.get("hybrid_override_pattern")
        if not layers and isinstance(kinds, list | str):  # Nemotron-H only lists its layers
            layers = len(kinds)
        if not (width and layers):
            raise UnreadableError(
                f"{name}/{CONFIG} does not give hidden_size and num_hidden_layers as whole "
                "numbers. Give --target the model that the server will serve."
            )
        if (_count(text, "vocab_size") or 0) > MOST_TOKENS:
            raise UnreadableError(f"{name}/{CONFIG}: vocab_size is above 10^7. Correct it.")
        return cls(
            name,
            revision,
            architecture_of(config) or "",
            width,
            layers,
            _count(text, "vocab_size"),
            context_length(text, text.get("rope_scaling") or text.get("rope_parameters")),
            dtype_of(text),
            bool(text.get("tie_word_embeddings")),
            bool(text.get("quantization_config")),
            text,
        )

    @property
    def visits(self) -> int:
        """The layers that a token passes, since a looped model runs each several times."""
        loops = _count(self.text, "num_loops") or 1
        return _count(self.text, "num_layer_visits") or self.layers * loops

    @cached_property
    def embedding(self) -> Tensor | None:
        """None if the weights are not at hand, or are quantised."""
        return self._find("embed_tokens.weight")

    @cached_property
    def head(self) -> Tensor | None:
        return self.embedding if self.tied else self._find("lm_head.weight")

    def _find(self, ending: str) -> Tensor | None:
        def best(names: Mapping[str, Any]) -> Any:
            # The shortest, since an MTP layer has a copy.
            matches = [name for name in names if name.endswith(ending)]
            return names[min(matches, key=len)] if matches else None

        try:
            source = Source(self.name, self.revision)
            if weights.INDEX not in source.files:
                tensor = best(weights.list_tensors(source))
            elif shard := best(weights.shard_of(source)):
                tensor = best(weights.list_tensors(source, [shard]))
            else:
                return None
        except UnreadableError:
            return None
        return tensor if tensor and tensor.dtype in FLOATS else None


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    return value if type(value) is int and value > 0 else None


def dtype_of(config: Mapping[str, Any]) -> str | None:
    name = config.get("dtype") or config.get("torch_dtype")
    return str(name).removeprefix("torch.") if name else None


def context_length(config: Mapping[str, Any], scaling: Any) -> int | None:
    """As SGLang derives it."""
    length = next(filter(None, (_count(config, key) for key in CONTEXT_KEYS)), None)
    match scaling:
        case {"original_max_position_embeddings": _} | {"rope_type": "llama3"}:
            return length
        case {"factor": int(factor) | float(factor)} if length and abs(factor) < 1e9:
            return int(factor * length)
    return length
