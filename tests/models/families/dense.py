"""The families that only vary Llama's and DeepSeek's blocks."""

from fixture import ADAPTERS, DEEPSEEK, HEAD, WINDOW, Fixture, Json, rope

# Queries grow at positions 24, 48, 72 and 96.
GROWTH: Json = rope(
    "yarn", factor=8.0, original_max_position_embeddings=24, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4
) | {"max_position_embeddings": 192}
MULTIPLIERS: Json = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.7,
}
LONG_ROPE: Json = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.3, 1.9, 2.4, 2.9, 3.5],
    "long_factor": [1.0, 2.0, 5.0, 11.0, 20.0, 32.0],
}
ROUTED: Json = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

FAMILIES = {
    "smollm3": Fixture("smollm3", {"no_rope_layer_interval": 2}),
    "granite": Fixture("granite", MULTIPLIERS, adapters={"everything": ADAPTERS["everything"]}),
    "phi3": Fixture(
        "phi3",
        WINDOW
        | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128, "max_position_embeddings": 4096},
    ),
    "glm4_moe": Fixture(
        "glm4_moe", HEAD | ROUTED | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5}
    ),
    "minimax_m2": Fixture(
        "minimax_m2",
        HEAD | {"rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16},
    ),
    "ministral3": Fixture("ministral3", HEAD | GROWTH),
    "mistral4": Fixture(
        "mistral4",
        DEEPSEEK | GROWTH | ROUTED | {"q_lora_rank": 32, "n_group": 1, "topk_group": 1, "qk_nope_head_dim": 16},
    ),
}
