"""Tiny random models of other architectures, each with the flags that give it a draft."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from specdial.tools.gpucheck import tiny
from support import RELEASE

SHAPE = {
    "hidden_size": tiny.WIDTH,
    "intermediate_size": 2 * tiny.WIDTH,
    "num_attention_heads": 4,
    "vocab_size": tiny.VOCABULARY,
    "max_position_embeddings": tiny.CONTEXT,
    "tie_word_embeddings": False,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "pad_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": tiny.HEAD_DIM}
MTP_EXPERTS = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
}


def write(folder, kind, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SHAPE | config))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def experts(folder):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    target = write(folder / "target", "qwen3_moe", num_hidden_layers=8, **GROUPED, **sizes)
    return target, tiny.write_draft(folder / "draft"), "EAGLE3"


def standalone(folder):
    draft = tiny.write_target(folder / "draft", num_hidden_layers=4)
    return tiny.write_target(folder / "target"), draft, "STANDALONE"


def sliding_window(folder, window=8):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    target = write(
        folder / "target", "olmo3", sliding_window=window, num_key_value_heads=4, **layers
    )
    if RELEASE.startswith("0.5.12"):  # its Olmo 3 starts only with this key, which real ones have
        config = json.loads((target / "config.json").read_text())
        config["rope_scaling"] = {"rope_type": "default", "rope_theta": 10000.0}
        (target / "config.json").write_text(json.dumps(config))
    return target, tiny.write_target(folder / "draft", num_hidden_layers=1), "STANDALONE"


def latent_attention_with_mtp(folder):
    """As DeepSeek-V3 and GLM-5: MLA, experts, and a draft layer inside the checkpoint."""
    target = write(
        folder / "target",
        "deepseek_v3",
        num_hidden_layers=3,
        num_key_value_heads=4,
        rope_scaling={"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256},
        **{"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 32},
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 32},
        **MTP_EXPERTS,
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    )
    return _with_mtp(target)


def grouped_attention_with_mtp(folder):
    """As GLM-4.5: normalised keys, biases, and a rotary on half of each head."""
    target = write(
        folder / "target",
        "glm4_moe",
        num_hidden_layers=3,
        **GROUPED,
        **{"use_qk_norm": True, "attention_bias": True, "partial_rotary_factor": 0.5},
        **MTP_EXPERTS,
    )
    return _with_mtp(target)


def eagle(folder, qwen=False):
    """EAGLE-1. It passes the last token on to the target's head, so it is often right."""
    kind = {}
    layer = {n: w for n, w in tiny.target_weights(tiny.VOCABULARY, 1).items() if "layers.0" in n}
    weights = {n.removeprefix("model."): w for n, w in layer.items() if "input_layernorm" not in n}
    torch.manual_seed(0)
    of_the_state = 0.01 * torch.randn(tiny.WIDTH, tiny.WIDTH)
    weights["fc.weight"] = torch.cat([torch.eye(tiny.WIDTH), of_the_state], dim=1)
    weights["fc.bias"] = 0.01 * torch.randn(tiny.WIDTH)
    if qwen:
        kind = {"model_type": "qwen2", "num_attention_heads": 2}  # it ignores head_dim
        q, o = (f"layers.0.self_attn.{name}_proj.weight" for name in "qo")
        weights[q], weights[o] = weights[q][: tiny.WIDTH], weights[o][:, : tiny.WIDTH].clone()
        for name in "qkv":
            weights[f"layers.0.self_attn.{name}_proj.bias"] = 0.1 * torch.randn(tiny.WIDTH)
    name = "Qwen2ForCausalLMEagle" if qwen else "LlamaForCausalLMEagle"
    config = {"architectures": [name], "num_hidden_layers": 1, **kind}
    draft = tiny.save(folder / "draft", config, weights)
    return tiny.write_target(folder / "target"), draft, "EAGLE"


def eagle_for_qwen(folder):
    return eagle(folder, qwen=True)


def _with_mtp(target):
    """The last layer becomes the draft."""
    weights, last = load_file(target / "model.safetensors"), "model.layers.2"
    for name in ("enorm", "hnorm", "shared_head.norm"):
        weights[f"{last}.{name}.weight"] = torch.ones(tiny.WIDTH)
    weights[f"{last}.eh_proj.weight"] = torch.eye(tiny.WIDTH).repeat(1, 2)
    save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
    config = target / "config.json"
    config.write_text(config.read_text().replace('hidden_layers": 3', 'hidden_layers": 2'))
    return target, target, "EAGLE"


def with_a_useful_mtp(folders):
    """The draft guesses the id after the last token's. The context overrules that half the time."""
    file = folders[0] / "model.safetensors"
    weights, identity = load_file(file), torch.eye(tiny.WIDTH)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(1, 0)
    weights["model.embed_tokens.weight"] *= 3
    weights["model.layers.2.eh_proj.weight"] = torch.cat([3 * identity, 0.3 * identity], dim=1)
    save_file(weights, file, metadata={"format": "pt"})
    return folders


def grouped_attention_with_a_useful_mtp(folder):
    return with_a_useful_mtp(grouped_attention_with_mtp(folder))
