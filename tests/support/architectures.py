"""Tiny configs of many architectures, for the table of what works. Those in `tiny` come first."""

_IDS = {"vocab_size": 259, "eos_token_id": 1, "bos_token_id": 2, "pad_token_id": None}
_BODY = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
DENSE = _BODY | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
_MIXTURE = DENSE | {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_QWEN_MIXTURE = _MIXTURE | {"num_experts": 4}
_GROUPED = _MIXTURE | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 4}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_PARTIAL_SECTIONS = {"rope_parameters": _SECTIONS["rope_parameters"] | {"partial_rotary_factor": 1.0}}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}

KINDS = {
    **dict.fromkeys(("gemma", "olmo2", "olmo3", "smollm3", "glm4", "helium", "ernie4_5", "apertus"), DENSE),
    "gemma3_text": DENSE | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "stablelm": DENSE,
    "starcoder2": DENSE,
    "gptj": _BODY | {"rotary_dim": 4},
    "gpt_bigcode": _BODY | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "qwen2_moe": _QWEN_MIXTURE | {"shared_expert_intermediate_size": 24},
    "qwen3_moe": _QWEN_MIXTURE | {"norm_topk_prob": True},
    "olmoe": _QWEN_MIXTURE,
    "granitemoe": _MIXTURE | {"num_local_experts": 4},
    "gpt_oss": _MIXTURE | _PLAIN_ROPE | {"num_local_experts": 4, "sliding_window": 8, "intermediate_size": 32},
    "deepseek_v2": _GROUPED | _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _GROUPED | _LATENT,
    "glm4_moe": _GROUPED,
    "qwen3_next": _QWEN_MIXTURE | _DELTA | {"shared_expert_intermediate_size": 24},
    "qwen3_5": {"text_config": DENSE | _DELTA | _PARTIAL_SECTIONS, "vision_config": _QWEN_VISION},
    "qwen3_5_moe_text": _QWEN_MIXTURE | _DELTA | _PARTIAL_SECTIONS | {"shared_expert_intermediate_size": 24},
    "mamba2": _BODY | {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 2, "chunk_size": 16},
    "falcon_h1": DENSE | _MAMBA | {"mamba_d_ssm": 64},
    "bamba": DENSE | _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MIXTURE
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 24},
    "nemotron_h": DENSE
    | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8, "mamba_head_dim": 8}
    | {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
    "jamba": _QWEN_MIXTURE | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "mamba_dt_rank": 4},
    "qwen2_5_vl": {"text_config": DENSE | _SECTIONS, "vision_config": _QWEN_VISION | {"fullatt_block_indexes": [0]}},
    "qwen3_vl": {"text_config": DENSE | _SECTIONS, "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": []}},
    "llava": {
        "text_config": DENSE | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 0,
    },
    "mistral3": {
        "text_config": DENSE | {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8},
        "image_token_index": 0,
    },
    "switch_transformers": {"vocab_size": 259, "eos_token_id": 1, "decoder_start_token_id": 0, "d_model": 32}
    | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    | {"num_experts": 4, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "router_jitter_noise": 0.0},
}
