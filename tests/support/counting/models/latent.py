"""Models with latent attention, as DeepSeek began it."""

from support.counting.models.base import (
    FP8,
    HYBRID_FP8,
    INDEXER,
    Model,
    decoder,
    eagle3_for,
    with_vision,
)

DEEPSEEK_V3 = Model(
    decoder(
        "DeepseekV3ForCausalLM",
        "deepseek_v3",
        layers=61,
        hidden=7168,
        mlp=18432,
        heads=(128, 128),
        vocabulary=129280,
        context=163840,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        n_shared_experts=1,
        num_experts_per_tok=8,
        first_k_dense_replace=3,
        moe_layer_freq=1,
        n_group=8,
        topk_group=4,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        num_nextn_predict_layers=1,
        quantization_config=FP8,
    ),
    688_600_000_000,
)
GLM_5 = Model(
    DEEPSEEK_V3.config
    | decoder(
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        layers=78,
        hidden=6144,
        mlp=12288,
        heads=(64, 64),
        vocabulary=154880,
        context=202752,
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_group=1,
        topk_group=1,
        index_topk=2048,
        index_n_heads=32,
        index_head_dim=128,
    ),
    756_200_000_000,
)
DEEPSEEK_V3_2 = Model(
    DEEPSEEK_V3.config
    | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", **INDEXER},
    689_500_000_000,
)
DEEPSEEK_V4_FLASH = Model(
    decoder(
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        **{"layers": 43, "hidden": 4096, "mlp": 2048, "heads": (64, 1), "head_dim": 512},
        **{"vocabulary": 129280, "context": 1048576, "sliding_window": 128},
        **{"q_lora_rank": 1024, "qk_rope_head_dim": 64, "o_lora_rank": 1024, "o_groups": 8},
        **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6},
        **{"moe_intermediate_size": 2048, "scoring_func": "sqrtsoftplus", "swiglu_limit": 10.0},
        **{"topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 1.5},
        **{"num_hash_layers": 3, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6},
        **INDEXER | {"index_topk": 512},
        compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
        compress_rope_theta=160000,
        rope_theta=10000,
        rope_scaling={"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
        | {"beta_fast": 32, "beta_slow": 1},
        num_nextn_predict_layers=1,
        quantization_config=FP8 | {"scale_fmt": "ue8m0"},
    ),
    159_600_000_000,
)

_DSPARK = {"dspark_block_size": 5, "dspark_markov_rank": 256, "dspark_noise_token_id": 128799}
DEEPSEEK_V4_FLASH_WITH_DSPARK = Model(
    DEEPSEEK_V4_FLASH.config
    | {**_DSPARK, "dspark_target_layer_ids": [40, 41, 42]}
    | {"compress_ratios": [*DEEPSEEK_V4_FLASH.config["compress_ratios"], 0, 0]},
    166_900_000_000,
)
DEEPSEEK_V4_1 = Model(
    DEEPSEEK_V4_FLASH.config
    | {"model_type": "deepseek_v41", "num_hidden_layers": 40, "hidden_size": 5120}
    | {"q_lora_rank": 1280, "n_routed_experts": 384, "moe_intermediate_size": 2304}
    | {"compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3, "index_n_heads": 32}
    | {"kv_source_layer_ids": [2, 8, 14, 20], "num_hash_layers": 0, "num_nextn_predict_layers": 3}
    | {"index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36], "candidate_source_layer_id": 20}
    | {"candidate_topk_blocks": 2048, "candidate_block_size": 8}
    | {**_DSPARK, "dspark_target_layer_ids": [37, 38, 39]}
    | {"dspark_n_routed_experts": 128, "dspark_num_experts_per_tok": 3}
    | {
        "quantization_config": FP8
        | {"scale_fmt": "ue8m0", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    },
    307_000_000_000,  # without its tables of n-grams and its vision tower
)

_KIMI = DEEPSEEK_V3.config | {"vocab_size": 163840, "max_position_embeddings": 262144}
_KIMI |= {"num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384}
_KIMI |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0}
KIMI_K2_5 = Model(
    with_vision(
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        _KIMI,
        {"vt_hidden_size": 1152},
        quantization_config=FP8,
    ),
    1_030_000_000_000,  # in FP8, where the published experts have four bits
)
KIMI_K2_5_EAGLE3 = eagle3_for(_KIMI, mlp=12288, heads=(64, 64))
_GLM_FLASH = decoder(
    "",
    "glm5_next_text",
    **{"layers": 45, "hidden": 4096, "mlp": 12288, "heads": (64, 64)},
    **{"vocabulary": 154880, "context": 1013760, "mhc": True, "swiglu_limit": 10.0},
    **INDEXER | {"index_n_heads": 32},
    layer_types=(["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11
    + ["linear_attention"],
    gate_lower_bound=-5.0,
)
GLM_5_3_FLASH = Model(
    with_vision(
        "Glm5NextForConditionalGeneration",
        "glm5_next",
        _GLM_FLASH,
        {"swiglu_limit": 10.0, "out_hidden_size": 4096},
        quantization_config=HYBRID_FP8,
    ),
    328_000_000_000,
)

_MISTRAL = DEEPSEEK_V3.config | decoder(
    "MistralLarge3ForCausalLM",
    "deepseek_v3",
    **{"layers": 36, "hidden": 4096, "mlp": 12288, "heads": (32, 32)},
    **{"vocabulary": 131072, "context": 262144, "q_lora_rank": 1024, "kv_lora_rank": 256},
    **{"qk_nope_head_dim": 64, "n_routed_experts": 128, "num_experts_per_tok": 4},
    **{"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0},
)
MISTRAL_SMALL_4 = Model(_MISTRAL, 120_000_000_000)  # without its vision tower
MISTRAL_SMALL_4_EAGLE = Model(
    _MISTRAL
    | {"architectures": ["MistralLarge3ForCausalLMEagle"]}
    | {"num_hidden_layers": 2, "first_k_dense_replace": 2},
    392_000_000,
)

_ATTENDING = [*range(4, 93, 4), 93]  # counted from 1
_KIMI_K3 = decoder(
    "",
    "kimi_linear",
    **{"layers": 93, "hidden": 7168, "mlp": 33792, "heads": (96, 96), "hidden_act": "situ"},
    **{"vocabulary": 163840, "context": 1048576, "attn_res_block_size": 12},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "mla_use_nope": True, "mla_use_output_gate": True},
    **{"num_experts": 224, "num_experts_per_token": 16, "num_shared_experts": 2},
    **{"moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584},
    **{"first_k_dense_replace": 1, "latent_moe_use_norm": True},
    **{"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
    linear_attn_config={
        **{"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4},
        **{"gate_lower_bound": -5.0, "use_full_rank_gate": True, "full_attn_layers": _ATTENDING},
        "kda_layers": [layer for layer in range(1, 94) if layer not in _ATTENDING],
    },
    dsa_config={"index_num_heads": 32, "index_head_dim": 128, "index_topk": 2048}
    | {"index_rope_dim": 0, "dsa_layers": _ATTENDING},
)
KIMI_K3_1 = Model(
    with_vision("KimiK31ForConditionalGeneration", "kimi_k31", _KIMI_K3, {}),
    1_475_000_000_000,  # a quarter of its experts, in bfloat16 where it has four bits
)

ERNIE_5_5_FLASH = Model(
    DEEPSEEK_V4_FLASH.config
    | {"architectures": ["Ernie5_5_MoeForCausalLM"], "model_type": "ernie5_5_moe"}
    | {"vocab_size": 201216, "intermediate_size": 14336, "first_k_dense_replace": 1}
    | {"compress_ratios": [128] + ([128] * 6 + [-2]) * 6, "num_nextn_predict_layers": 0}
    | {"kv_lora_rank": 512, "qk_nope_head_dim": 448, "v_head_dim": 512, "index_topk": 2048}
    | {"hybrid_mla_kv_lora_rank": 512, "hybrid_mla_q_lora_rank": 1024}
    | {"hybrid_mla_qk_nope_head_dim": 192, "hybrid_mla_qk_rope_head_dim": 64}
    | {"hybrid_mla_num_attention_heads": 64, "hybrid_mla_v_head_dim": 256}
    | {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    | {"n_routed_experts": 512, "num_experts_per_tok": 10, "n_group": 1, "topk_group": 1}
    | {"moe_latent_size": 2048, "latent_moe_use_norm": True, "moe_split_feature_routing": True}
    | {"scoring_func": "sigmoid", "routed_scaling_factor_learnable": True, "multimax": "lm_head"}
    | {**_DSPARK, "dspark_block_size": 7, "dspark_target_layer_ids": [40, 41, 42]},
    300_000_000_000,  # in FP8, where the published experts have four bits
)
ERNIE_5_5_FLASH_IN_FP4 = Model(
    ERNIE_5_5_FLASH.config
    | {"quantization_config": FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "mxfp4"}},
    165_000_000_000,
)
ERNIE_5_5_FLASH_WITH_MTP = Model(
    {key: value for key, value in ERNIE_5_5_FLASH.config.items() if "dspark" not in key}
    | {"num_nextn_predict_layers": 1, "compress_ratios": [128] + ([128] * 6 + [-2]) * 6 + [-2]},
    ERNIE_5_5_FLASH.size,
)

MISTRAL_LARGE_4 = Model(
    {
        **{"dim": 6144, "n_layers": 72, "hidden_dim": 24576, "n_heads": 64, "n_kv_heads": 64},
        **{"head_dim": 128, "vocab_size": 204800, "max_position_embeddings": 262144},
        **{"q_lora_rank": None, "kv_lora_rank": 512, "v_head_dim": 128, "norm_eps": 1e-5},
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "rope_theta": 1e4},
        **{"nope": "rope,rope,rope,nope", "lerope": True, "ssmax_scaling": True},
        **{"softmax_tanh_gating": 30.0, "tied_embeddings": False},
        "yarn": {"original_max_position_embeddings": 512, "factor": 512, "apply_scale": False}
        | {"beta": 32, "alpha": 1},
        "moe": {"num_experts": 128, "num_experts_per_tok": 4, "num_shared_experts": 1}
        | {"expert_hidden_dim": 6144, "first_k_dense_replace": 1, "route_every_n": 1}
        | {"num_expert_groups": 1, "num_expert_groups_per_tok": 1, "routed_scale": 1.0},
        "dsa": {**INDEXER, "index_n_heads": 32, "index_rope_head_dim": 64}
        | {"indexer_match_nope": True, "indexer_ssmax_scaling": True, "indexer_norm_eps": 1e-6}
        | {"index_sharing": ",".join(["full"] * 72), "fp8_indexer": True, "fp8_kv_cache": True},
        "quantization": {"qformat_weight": "fp8_e4m3", "qdynamic_act": True, "quantize_kv_a": False}
        | {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK", "use_ue8m0_for_qscales": True}
        | {"block_size_out": 128, "block_size_in": 128},
        "mtp": {"depth": 7, "n_layers": 3, "target_activation_layers": "23,47,71"}
        | {"dspark": {"markov_rank": 256}},
    },
    1_055_000_000_000,  # without its vision tower, and with a draft of an assumed shape
    file="params.json",
)
