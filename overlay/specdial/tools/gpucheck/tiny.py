"""A tiny random Llama, with a character tokenizer and an EAGLE-3 draft. Nothing is downloaded.

The target's next token depends mostly on its last and partly on the context. The draft is built to
guess from the last token, so without training it is right often, but not always.
"""

import itertools
import json
import string
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY, CONTEXT = 128, 8, 4, 2, 64, 128, 512
EOS = 2
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"

CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "torch_dtype": "bfloat16",
}


class Shape(NamedTuple):
    width: int = WIDTH
    mlp_width: int = 2 * WIDTH
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    head_dim: int = HEAD_DIM
    draft_vocabulary: int | None = None  # None leaves out every sixteenth token

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def config(self) -> dict[str, int]:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
        }


TINY = Shape()


class Weights(dict[str, torch.Tensor]):
    def __init__(self, seed: int, shape: Shape = TINY) -> None:
        super().__init__()
        self.generator, self.shape = torch.Generator().manual_seed(seed), shape

    def random(self, name: str, rows: int, columns: int, gain: float) -> torch.Tensor:
        weight = torch.randn(rows, columns, generator=self.generator).mul_(gain).div_(columns**0.5)
        self[f"{name}.weight"] = weight
        return weight

    def norms(self, *names: str) -> None:
        for name in names:
            spread = torch.rand(self.shape.width, generator=self.generator)
            self[f"{name}.weight"] = 0.9 + 0.2 * spread

    def attention(self, name: str, inputs: int, gain: float) -> None:
        shape = self.shape
        self.random(f"{name}.q_proj", shape.heads * shape.head_dim, inputs, 1.5)
        self.random(f"{name}.k_proj", shape.kv_width, inputs, 1.5)
        self.random(f"{name}.v_proj", shape.kv_width, inputs, 1)
        self.random(f"{name}.o_proj", shape.width, shape.heads * shape.head_dim, 2 * gain)

    def mlp(self, name: str, gain: float) -> None:
        self.random(f"{name}.gate_proj", self.shape.mlp_width, self.shape.width, 1)
        self.random(f"{name}.up_proj", self.shape.mlp_width, self.shape.width, 1)
        self.random(f"{name}.down_proj", self.shape.width, self.shape.mlp_width, gain)

    def layer(self, name: str, inputs: int, gain: float) -> None:
        self.attention(f"{name}.self_attn", inputs, gain)
        self.mlp(f"{name}.mlp", gain)
        self.norms(f"{name}.input_layernorm", f"{name}.post_attention_layernorm")


def save_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    tensors = {name: w.bfloat16() if w.is_floating_point() else w for name, w in weights.items()}
    save_file(tensors, path, metadata={"format": "pt"})


def save(folder: Path, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}))
    save_weights(folder / "model.safetensors", weights)
    return folder


def target_weights(
    vocabulary: int, layers: int = LAYERS, shape: Shape = TINY
) -> dict[str, torch.Tensor]:
    weights = Weights(0, shape)
    # A token is written only in as many places as the draft's values can pass on.
    gain = (shape.width**2 / shape.kv_width) ** 0.5
    weights.random("model.embed_tokens", vocabulary, shape.width, gain)[:, shape.kv_width :] = 0
    head = weights.random("lm_head", vocabulary, shape.width, 3)
    if shape.draft_vocabulary:  # as in a trained pair, the draft has the likelier tokens
        head[shape.draft_vocabulary :] *= 0.8
    weights.norms("model.norm")
    for index in range(layers):
        weights.layer(f"model.layers.{index}", shape.width, 0.1)
    return weights


def draft_weights(vocabulary: int = VOCABULARY, shape: Shape = TINY) -> dict[str, torch.Tensor]:
    weights, width = Weights(1, shape), shape.width
    weights.layer("midlayer", 2 * width, 0.05)
    weights.random("fc", width, 3 * width, 0.05)
    weights.norms("norm", "midlayer.hidden_norm")
    q, k, v, o = (weights[f"midlayer.self_attn.{name}_proj.weight"] for name in "qkvo")
    # Equal queries and keys make a position attend to itself, and V and O pass its token on.
    share, passing = shape.heads // shape.kv_heads, torch.eye(width, shape.kv_width)
    k *= 0.6
    q.copy_(k.view(shape.kv_heads, shape.head_dim, -1).repeat_interleave(share, 0).flatten(0, 1))
    v.mul_(0.05)[:, :width] = passing.T
    o.copy_(passing.view(width, shape.kv_heads, -1).repeat_interleave(share, 1).flatten(1))
    if shape.draft_vocabulary:
        kept = torch.arange(shape.draft_vocabulary)
    else:
        kept = torch.arange(vocabulary)[torch.arange(vocabulary) % 16 != 15]
    weights["lm_head.weight"] = target_weights(vocabulary, 0, shape)["lm_head.weight"][kept]
    weights["d2t"] = kept - torch.arange(len(kept))
    weights["t2d"] = torch.isin(torch.arange(vocabulary), kept)
    return weights


def write_tokenizer(folder: Path, size: int = VOCABULARY) -> None:
    characters = [*string.digits, *string.ascii_letters, *string.punctuation, "Ġ", "Ċ"]
    pairs = [a + b for a in "aeiou" for b in "nrstlm"]
    tokens = [*SPECIAL, *characters, *pairs][:VOCABULARY]
    tokens += [f"Ġt{index}" for index in range(len(tokens), size)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token=SPECIAL[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    config.update(tokenizer_class="PreTrainedTokenizerFast", chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_target(folder: Path, **changes: Any) -> Path:
    """`changes` go into the config. A model_type of qwen3 adds that architecture's norms."""
    config = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": LAYERS, **changes}
    weights = target_weights(config.get("vocab_size", VOCABULARY), config["num_hidden_layers"])
    if config.get("model_type") == "qwen3":
        config["architectures"] = ["Qwen3ForCausalLM"]
        for index, name in itertools.product(range(config["num_hidden_layers"]), "qk"):
            weights[f"model.layers.{index}.self_attn.{name}_norm.weight"] = torch.full(
                (HEAD_DIM,), 1.5
            )
    write_tokenizer(save(folder, config, weights))
    return folder


def write_draft(folder: Path, shape: Shape = TINY, **changes: Any) -> Path:
    weights = draft_weights(changes.get("vocab_size", VOCABULARY), shape)
    config = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config = {**config, **shape.config(), **changes}
    return save(folder, {"draft_vocab_size": len(weights["d2t"]), **config}, weights)
