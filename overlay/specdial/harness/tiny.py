"""A tiny random Llama, with a character tokenizer and an EAGLE-3 draft. Nothing is downloaded.

The target's next token depends mostly on its last and partly on the context. The draft is built to
guess from the last token, so without training it is right often, but not always.
"""

import itertools
import json
import string
from pathlib import Path
from typing import Any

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


class _Weights(dict[str, torch.Tensor]):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def random(self, name: str, rows: int, columns: int, gain: float) -> torch.Tensor:
        weight = torch.randn(rows, columns, generator=self.generator) * gain / columns**0.5
        self[f"{name}.weight"] = weight
        return weight

    def norms(self, *names: str) -> None:
        for name in names:
            self[f"{name}.weight"] = 0.9 + 0.2 * torch.rand(WIDTH, generator=self.generator)

    def layer(self, name: str, inputs: int, gain: float) -> None:
        self.random(f"{name}.self_attn.q_proj", HEADS * HEAD_DIM, inputs, 1.5)
        self.random(f"{name}.self_attn.k_proj", KV_HEADS * HEAD_DIM, inputs, 1.5)
        self.random(f"{name}.self_attn.v_proj", KV_HEADS * HEAD_DIM, inputs, 1)
        self.random(f"{name}.self_attn.o_proj", WIDTH, HEADS * HEAD_DIM, 2 * gain)
        self.random(f"{name}.mlp.gate_proj", 2 * WIDTH, WIDTH, 1)
        self.random(f"{name}.mlp.up_proj", 2 * WIDTH, WIDTH, 1)
        self.random(f"{name}.mlp.down_proj", WIDTH, 2 * WIDTH, gain)
        self.norms(f"{name}.input_layernorm", f"{name}.post_attention_layernorm")


def save(folder: Path, config: dict[str, Any], weights: dict[str, torch.Tensor]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}))
    tensors = {name: w.bfloat16() if w.is_floating_point() else w for name, w in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def target_weights(vocabulary: int, layers: int = LAYERS) -> dict[str, torch.Tensor]:
    weights = _Weights(seed=0)
    weights.random("model.embed_tokens", vocabulary, WIDTH, WIDTH**0.5)
    weights.random("lm_head", vocabulary, WIDTH, 3)
    weights.norms("model.norm")
    for index in range(layers):
        weights.layer(f"model.layers.{index}", WIDTH, 0.1)
    return weights


def draft_weights(vocabulary: int = VOCABULARY) -> dict[str, torch.Tensor]:
    weights = _Weights(seed=1)
    weights.layer("midlayer", 2 * WIDTH, 0.05)
    weights.random("fc", WIDTH, 3 * WIDTH, 0.05)
    weights.norms("norm", "midlayer.hidden_norm")
    q, k, v, o = (weights[f"midlayer.self_attn.{name}_proj.weight"] for name in "qkvo")
    # Equal queries and keys make a position attend to itself, and V and O pass its token on.
    share = HEADS // KV_HEADS
    k *= 0.6
    q.copy_(k.view(KV_HEADS, HEAD_DIM, -1).repeat_interleave(share, 0).flatten(0, 1))
    v.mul_(0.05)[:, :WIDTH] = torch.eye(WIDTH)
    o.copy_(torch.eye(WIDTH).view(WIDTH, KV_HEADS, -1).repeat_interleave(share, 1).flatten(1))
    kept = torch.arange(vocabulary)[torch.arange(vocabulary) % 16 != 15]
    weights["lm_head.weight"] = target_weights(vocabulary)["lm_head.weight"][kept]
    weights["d2t"] = kept - torch.arange(len(kept))
    weights["t2d"] = torch.isin(torch.arange(vocabulary), kept)
    return weights


def write_tokenizer(folder: Path) -> None:
    characters = [*string.digits, *string.ascii_letters, *string.punctuation, "Ġ", "Ċ"]
    pairs = [a + b for a in "aeiou" for b in "nrstlm"]
    tokens = [*SPECIAL, *characters, *pairs][:VOCABULARY]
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


def write_draft(folder: Path, **changes: Any) -> Path:
    weights = draft_weights(changes.get("vocab_size", VOCABULARY))
    config = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, **changes}
    return save(folder, {"draft_vocab_size": len(weights["d2t"]), **config}, weights)
