"""Models with grouped-query attention, other than Qwen's."""

from support.counting.models.base import FP8, Model, decoder, eagle3_for, with_vision

_GEMMA = {
    "heads": (32, 16),
    "vocabulary": 262144,
    "context": 262144,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
GEMMA_4_31B = Model(
    decoder("Gemma4ForCausalLM", "gemma4_text", layers=60, hidden=5376, mlp=21504, **_GEMMA)
    | {"layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10},
    61_400_000_000,  # without its vision tower
)
GEMMA_4_31B_ASSISTANT = Model(
    {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": 5376,
        "use_ordered_embeddings": False,
        "tie_word_embeddings": True,
        "text_config": decoder("", "gemma4_text", layers=4, hidden=1024, mlp=8192, **_GEMMA)
        | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "architectures": None}
        | {"num_kv_shared_layers": 4, "vocab_size_per_layer_input": 0},
    },
    939_000_000,
)

GLM_4_6 = Model(
    decoder(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        **{"layers": 92, "hidden": 5120, "mlp": 12288, "heads": (96, 8), "head_dim": 128},
        **{"vocabulary": 151552, "context": 202752, "partial_rotary_factor": 0.5},
        **{"n_routed_experts": 160, "n_shared_experts": 1, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 1536, "first_k_dense_replace": 3, "use_qk_norm": True},
        **{"attention_bias": True, "num_nextn_predict_layers": 1},
    ),
    713_600_000_000,
)

GPT_OSS_120B = Model(
    decoder(
        "GptOssForCausalLM",
        "gpt_oss",
        **{"layers": 36, "hidden": 2880, "mlp": 2880, "heads": (64, 8), "head_dim": 64},
        **{"vocabulary": 201088, "context": 131072, "sliding_window": 128},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
        layer_types=["sliding_attention", "full_attention"] * 18,
    ),
    233_700_000_000,  # in bfloat16, where the published experts have four bits
)
GPT_OSS_120B_EAGLE3 = eagle3_for(GPT_OSS_120B.config, mlp=17280, heads=(64, 8), head_dim=64)

_SCOUT = decoder(
    "",
    "llama4_text",
    **{"layers": 48, "hidden": 5120, "mlp": 8192, "heads": (40, 8), "head_dim": 128},
    **{"vocabulary": 202048, "context": 10485760, "attention_chunk_size": 8192},
    **{"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size_mlp": 16384},
)
LLAMA_4_SCOUT = Model(
    with_vision("Llama4ForConditionalGeneration", "llama4", _SCOUT, {}), 217_300_000_000
)
LLAMA_4_SCOUT_EAGLE3 = eagle3_for(
    _SCOUT | {"max_position_embeddings": 65536}, mlp=32768, heads=(40, 8), draft_vocab_size=32000
)

MIMO_V2_FLASH = Model(
    decoder(
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        **{"layers": 48, "hidden": 4096, "mlp": 16384, "heads": (64, 4), "head_dim": 192},
        **{"vocabulary": 152576, "context": 1048576, "v_head_dim": 128},
        **{"swa_num_attention_heads": 64, "swa_num_key_value_heads": 8, "swa_head_dim": 192},
        **{"swa_v_head_dim": 128, "sliding_window": 128, "sliding_window_size": 128},
        **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
        **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1},
        **{"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False},
        **{"partial_rotary_factor": 0.334, "layernorm_epsilon": 1e-5, "norm_topk_prob": True},
        rope_parameters={"rope_type": "default", "rope_theta": 5e6},
        hybrid_layer_pattern=[0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7,
        moe_layer_freq=[0] + [1] * 47,
        quantization_config=FP8,
    ),
    313_000_000_000,
)

NEMOTRON_30B = Model(
    decoder(
        "NemotronHForCausalLM",
        "nemotron_h",
        **{"layers": 52, "hidden": 2688, "mlp": 1856, "heads": (32, 2), "head_dim": 128},
        **{"vocabulary": 131072, "context": 262144, "mamba_num_heads": 64, "chunk_size": 128},
        **{"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
        **{"moe_shared_expert_intermediate_size": 3712, "num_nextn_predict_layers": 1},
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        mtp_hybrid_override_pattern="*E",
        n_groups=8,
    ),
    65_800_000_000,
)

_SPARSE_LAYERS = [0] * 3 + [1] * 57
_MINIMAX = decoder(
    "MiniMaxM3SparseForCausalLM",
    "minimax_m2",
    **{"layers": 60, "hidden": 6144, "mlp": 3072, "heads": (64, 4), "head_dim": 128},
    **{"vocabulary": 200064, "context": 1048576, "rotary_dim": 64, "rope_theta": 5e6},
    **{"dense_intermediate_size": 12288, "shared_intermediate_size": 3072},
    **{"num_local_experts": 128, "num_experts_per_tok": 4, "n_shared_experts": 1},
    **{"scoring_func": "sigmoid", "use_routing_bias": True, "routed_scaling_factor": 2.0},
    **{"use_qk_norm": True, "qk_norm_type": "per_head", "use_gemma_norm": True},
    **{"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    moe_layer_freq=_SPARSE_LAYERS,
    sparse_attention_config={
        **{"use_sparse_attention": True, "sparse_index_dim": 128, "sparse_num_index_heads": 4},
        **{"sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_score_type": "max"},
        **{"sparse_init_block": 0, "sparse_local_block": 1},
        "sparse_attention_freq": _SPARSE_LAYERS,
        "sparse_disable_index_value": _SPARSE_LAYERS,
    },
)
_CLIP = {
    **{"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32},
    **{"num_attention_heads": 16, "num_channels": 3, "image_size": 2016, "patch_size": 14},
    **{"hidden_act": "gelu", "layer_norm_eps": 1e-5, "vision_segment_max_frames": 4},
    **{"position_embedding_type": "rope", "rope_mode": "3d", "rope_theta": 1e4},
    "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
}
MINIMAX_M3 = Model(
    with_vision("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", _MINIMAX, _CLIP),
    854_000_000_000,
)
_MINIMAX_DSPARK = _MINIMAX | {  # The keys are those that SGLang reads, and the shape is assumed.
    **{"dspark_use_dense_ffn": True, "dspark_ffn_hidden_size": 12288, "dspark_block_size": 7},
    **{"dspark_markov_rank": 256, "dspark_noise_token_id": 0},
    "dflash_config": {"num_hidden_layers": 5, "num_target_layers": 60}
    | {"target_layer_ids": [10, 20, 30, 40, 50]},
}
MINIMAX_M3_DSPARK = Model(
    with_vision("DSparkMiniMaxDraftModel", "minimax_m3_vl", _MINIMAX_DSPARK, _CLIP), 3_900_000_000
)

INKLING_2 = Model(
    {
        "architectures": ["Inkling2ForConditionalGeneration"],
        "model_type": "inkling2",
        "text_config": {"sliding_window_size": 1024, "n_routed_experts": 96}
        | {"local_layer_ids": [layer for layer in range(48) if layer % 6 != 5]},
        "mtp_config": {
            **{"hidden_size": 4608, "intermediate_size": 13824, "num_hidden_layers": 5},
            **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
            **{"max_position_embeddings": 1048576, "rms_norm_eps": 1e-6, "rope_theta": 1e6},
            **{"q_bias": False, "o_bias": False, "block_size": 8, "markov_rank": 256},
            **{"local_layer_ids": [0, 1, 2, 3], "sliding_window_size": 1024},
            **{"markov_head_type": "rnn_hidden", "target_layer_ids": [11, 23, 35, 48]},
        },
    },
    306_000_000_000,  # a quarter of its experts, in bfloat16 where it has four bits
)
