"""Tiny random models of the families that people serve, each with a draft that is often right.

The head maps a token's embedding to the next id, and the context overrules that part of the time.
A draft passes its token's embedding on to that head.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from specdial.tools.gpucheck import tiny
from support import architectures
from support.architectures import GROUPED, MTP_EXPERTS, SHAPE

IDENTITY = torch.eye(tiny.WIDTH)
MIXER = torch.cat([3 * IDENTITY, 0.3 * IDENTITY], dim=1)  # of the token, and the target's state
DELTA_RULE = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **GROUPED,
}
LATENT = {
    **{"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 32},
    **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 32},
}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}


def edit(folder, change, **config):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))


def named(weights, ending):
    return next(name for name in weights if name.endswith(ending))


def counts_up(weights, embedding="embed_tokens.weight", gain=3):
    table = weights[named(weights, embedding)]
    weights[named(weights, "lm_head.weight")] = table.roll(1, 0)
    table *= gain


def copy_layer(weights, source, destination):
    for name in [name for name in weights if source in name and not name.startswith("mtp.")]:
        weights[destination + name.partition(source)[2]] = weights[name].clone()


def _qwen_mtp(weights, gain=2):
    counts_up(weights, gain=gain)
    copy_layer(weights, "layers.1.", "mtp.layers.0.")
    weights["mtp.fc.weight"] = MIXER.clone()
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = torch.zeros(tiny.WIDTH)  # these norms add 1


def qwen3_next(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    target = architectures.write(
        folder / "target", "qwen3_next", **DELTA_RULE, **experts, shared_expert_intermediate_size=64
    )
    edit(target, _qwen_mtp)
    return target, target, "EAGLE"


def qwen3_5(folder):
    """With its vision tower and its positions of three axes."""
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": tiny.WIDTH, "num_position_embeddings": 16}
    text = {"rope_parameters": rope, "partial_rotary_factor": 0.5, "mtp_num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config={**SHAPE, **DELTA_RULE, **text},
        vision_config=vision,
        tie_word_embeddings=False,
    )
    target = folder / "target"
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(target)
    tiny.write_tokenizer(target)
    edit(target, lambda weights: _qwen_mtp(weights, gain=3))
    for name, kind in (("", "Qwen2VLImageProcessor"), ("video_", "Qwen3VLVideoProcessor")):
        key = "video_processor_type" if name else "image_processor_type"
        settings = {key: kind, "patch_size": 16, "processor_class": "Qwen3VLProcessor"}
        (target / f"{name}preprocessor_config.json").write_text(json.dumps(settings))
    return target, target, "EAGLE"


def nemotron_h(folder):
    def mtp(weights):
        counts_up(weights, "embeddings.weight", gain=2.5)
        copy_layer(weights, "layers.1.", "mtp.layers.0.")
        copy_layer(weights, "layers.2.", "mtp.layers.1.")
        weights["mtp.layers.0.eh_proj.weight"] = MIXER.clone()
        for name in ("0.enorm", "0.hnorm", "1.final_layernorm"):
            weights[f"mtp.layers.{name}.weight"] = torch.ones(tiny.WIDTH)

    mamba = {
        "mamba_num_heads": 2,
        "mamba_head_dim": 64,
        "expand": 1,
        "n_groups": 1,
        "ssm_state_size": 16,
    }
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    target = architectures.write(
        folder / "target",
        "nemotron_h",
        hybrid_override_pattern="M*E",
        chunk_size=64,
        moe_shared_expert_intermediate_size=64,
        **{**GROUPED, **mamba, **experts},
    )
    edit(
        target, mtp, mamba_n_groups=1, num_nextn_predict_layers=1, mtp_hybrid_override_pattern="*E"
    )
    return target, target, "EAGLE"


def glm_5(folder, index_topk=128, model_type="glm_moe_dsa"):
    """MLA, sparse attention, experts and MTP. With the default, the indexer drops nothing."""
    target = architectures.write(
        folder / "target",
        model_type,
        num_hidden_layers=3,
        **{"index_topk": index_topk, "index_n_heads": 4, "index_head_dim": 128},
        **{**LATENT, **MTP_EXPERTS, **ROUTING},
    )
    folders = architectures.with_a_useful_mtp(architectures._with_mtp(target))
    config = json.loads((target / "config.json").read_text())
    by_layer = {key: value[:2] for key, value in config.items() if key.endswith("_types")}
    edit(target, lambda _: None, **by_layer)
    return folders


def deepseek_v3_2(folder):
    return glm_5(folder, model_type="deepseek_v32")


def _eagle3_for(target, folder, **config):
    """The usual tiny draft, with this target's head."""
    weights = tiny.draft_weights()
    head = load_file(target / "model.safetensors")
    weights["lm_head.weight"] = head[named(head, "lm_head.weight")][weights["t2d"]]
    draft = tiny.write_draft(folder / "draft", **config)
    tiny.save_weights(draft / "model.safetensors", weights)
    return draft


def gpt_oss(folder):
    """Attention sinks, and a window whose keys have a pool of their own."""
    target = architectures.write(
        folder / "target",
        "gpt_oss",
        **{"num_hidden_layers": 4, "sliding_window": 8, "num_local_experts": 4},
        **{"num_experts_per_tok": 2, **GROUPED},
    )
    edit(target, lambda weights: counts_up(weights, gain=6))
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}
    return target, _eagle3_for(target, folder, eagle_config=taps), "EAGLE3"


def kimi(folder):
    """An EAGLE-3 draft with MLA, on Kimi's language model, which is DeepSeek-V3's."""
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    shape = {
        **LATENT,
        **MTP_EXPERTS,
        **ROUTING,
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": 4,
    }
    target = architectures.write(
        folder / "target", "deepseek_v3", num_hidden_layers=5, rope_scaling=yarn, **shape
    )
    edit(target, lambda weights: counts_up(weights, gain=6))
    own, weights = load_file(target / "model.safetensors"), {}
    for name, weight in own.items():
        if "layers.0." in name:
            wide = "q_a_proj" in name or "kv_a_proj" in name  # these take the token and the state
            weights[name.removeprefix("model.")] = weight.repeat(1, 2) if wide else weight
    weights["fc.weight"] = 3 * IDENTITY.repeat(1, 3)
    weights["lm_head.weight"] = own["lm_head.weight"].roll(1, 0)  # the state is a token behind
    weights["norm.weight"] = torch.ones(tiny.WIDTH)
    weights["layers.0.hidden_norm.weight"] = torch.ones(tiny.WIDTH)
    draft = folder / "draft"
    draft.mkdir()
    save_file(weights, draft / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((target / "config.json").read_text())
    taps = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "use_aux_hidden_state": True}
    config |= {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "num_hidden_layers": 1}
    del config["num_nextn_predict_layers"]  # 0.5.12 would take it for the draft's layers
    config |= {"draft_vocab_size": tiny.VOCABULARY, "eagle_config": taps}
    (draft / "config.json").write_text(json.dumps(config))
    return target, draft, "EAGLE3"
