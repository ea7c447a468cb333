"""The families and formats of 2023 to 2025."""

from functools import partial

import quantize
import torch
from fixture import ADAPTERS, DEEPSEEK, EXPERTS, HEAD, TEXT, TOWER, WINDOW, Fixture, Json, fp8, rope


def int4(method: str, **settings: object) -> Json:
    return {"quant_method": method, "bits": 4, "group_size": quantize.GROUP, **settings}


def lfm2(pattern: str) -> Json:
    """Each `A` is a layer with attention, and each `c` one with a convolution. The feed-forward block is 48 wide."""
    layer_types = ["full_attention" if kind == "A" else "conv" for kind in pattern]
    return {"num_hidden_layers": len(pattern), "layer_types": layer_types, "block_multiple_of": 16}


FAMILIES = {
    "llama2": Fixture(
        "llama", {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}, torch.half, "60KB"
    ),
    "llama_linear": Fixture("llama", rope("linear", factor=4.0) | {"tie_word_embeddings": True}, torch.float32),
    "llama3": Fixture(
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        adapters=ADAPTERS,
    ),
    "llama_yarn": Fixture("llama", rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "mistral": Fixture("mistral", WINDOW),
    "qwen2": Fixture("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": Fixture("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma": Fixture("gemma", HEAD | {"num_key_value_heads": 1}),
    "gemma2": Fixture(
        "gemma2",
        HEAD | WINDOW | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    ),
    "stablelm": Fixture("stablelm", {"use_qkv_bias": True}),
    "stablelm_parallel": Fixture("stablelm", {"use_parallel_residual": True, "qk_layernorm": True}),
    "cohere": Fixture("cohere", {"use_qk_norm": True, "logit_scale": 0.75}),
    "glm": Fixture("glm", HEAD, adapters=ADAPTERS),
    "glm4": Fixture("glm4", HEAD),
    "mixtral": Fixture("mixtral", {"num_local_experts": 4, "intermediate_size": 32}),
    "qwen2_moe": Fixture("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 48, "mlp_only_layers": [0]}),
    "qwen3_moe": Fixture("qwen3_moe", HEAD | EXPERTS | {"norm_topk_prob": True}),
    "deepseek_v2": Fixture("deepseek_v2", DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek_v3": Fixture("deepseek_v3", DEEPSEEK | {"q_lora_rank": 48}),
    "deepseek_v3_fp8": Fixture("deepseek_v3", DEEPSEEK | {"q_lora_rank": 144}, quantization=fp8(128)),
    "lfm2": Fixture("lfm2", lfm2("ccAcAcAc"), adapters=ADAPTERS),
    # Its state needs two pages, and is longer than a short chunk.
    "lfm2_long_bias": Fixture("lfm2", lfm2("AccA") | {"conv_L_cache": 12, "conv_bias": True}),
    "awq": Fixture("llama", {}, torch.half, quantization=(int4("awq", version="gemm", zero_point=True), quantize.awq)),
    "gptq": Fixture(
        "qwen2", {}, torch.half, quantization=(int4("gptq", sym=False), partial(quantize.gptq, act_order=False))
    ),
    "gptq_act_order": Fixture(
        "mixtral",
        {"num_local_experts": 4},
        torch.half,
        quantization=(int4("gptq", sym=False, desc_act=True), partial(quantize.gptq, act_order=True)),
    ),
    "llava": Fixture(
        "llava",
        {
            "text_config": TEXT,
            "vision_config": TOWER | {"num_hidden_layers": 3, "image_size": 35, "patch_size": 7},
            "image_token_index": 256,
        },
    ),
    "idefics3": Fixture(
        "idefics3",
        {
            "text_config": TEXT,
            "vision_config": TOWER | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
            "image_token_id": 256,
            "pad_token_id": None,
        },
    ),
}
