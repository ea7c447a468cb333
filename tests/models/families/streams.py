"""The families with several residual streams and a pooled index: Qwen4 and GLM-5.3-Flash."""

import json
from pathlib import Path

import torch
from families.hybrid import QWEN_EXPERTS, delta_net, layers
from families.indexed import GENERATED
from families.qwen_vision import QWEN3_TOWER, processor, publish_qwen3, wrapper, write_json
from fixture import SHAPE, Fixture, Json, rope
from safetensors.torch import load_file, save_file

QWEN4: Json = delta_net(2, 2, 16) | {
    "hc_count": 3,
    "hc_lowrank": 4,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
# The tables have 4 heads of about 30 rows, in 3 pieces, so some heads lie in two.
NGRAMS: Json = {
    "ple_layer_ids": [3],
    "ple_embed_dim": 16,
    "ple_conv_kernel_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 23,
    "make_ngram_vocab_size_divisible_by": 6,
    "split_ngram_parts": 3,
    "eos_token_id": 7,
}
GLM: Json = (
    SHAPE
    | layers("AAAr")
    | {
        "indexer_types": ["full", "shared", "full", "full"],
        "mlp_layer_types": ["sparse", "dense", "dense", "dense"],
        "intermediate_size": 16,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "v_head_dim": 8,
        "index_topk": 9,
        "index_kpool": 3,
        "index_head_dim": 16,
        "index_n_heads": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 1.0,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "linear_lower_bound": -3.0,
        "hc_mult": 3,
    }
)
GLM_TOWER: Json = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64}


def strengthen(name: str, tensor: torch.Tensor) -> None:
    """Makes the weights of the streams, of pooling and of decay vary enough to matter."""
    if name.endswith((".base", "compress_ape", "ngram_embedding.weight")):
        tensor.normal_(0, 1)
    elif name.endswith("hc.scale"):
        tensor.uniform_(0.5, 1.5)
    elif name.endswith("forget_gate.A_log"):
        tensor.normal_(1.5, 0.4)
    elif name.endswith("forget_gate.dt_bias"):
        # Most rows of a matrix then keep a token's input for long, and the others forget at once.
        tensor.mul_(2).sub_(1.5)
    elif name.endswith(("input_mix_weight_down.weight", "block_inject_weight.weight")):
        tensor.mul_(3)
    elif name.endswith(("o_proj.weight", "down_proj.weight")):
        # Stronger blocks would spread enough rounding to change an index's choices.
        tensor.mul_(0.5)


def publish_qwen4(folder: Path) -> None:
    """Calls the layers with an index as the maker does, and has the rotary settings at the top."""
    config = json.loads((folder / "config.json").read_text())
    config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    rotary = config.pop("rope_parameters")
    config |= {key: rotary[key] for key in ("rope_theta", "partial_rotary_factor")}
    write_json(folder / "config.json", config)


def publish_glm(folder: Path) -> None:
    """Leaves the vision encoder out, and gives KDA's settings a section of their own, as the maker does."""
    tensors = load_file(folder / "model.safetensors")
    save_file({name: it.clone() for name, it in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["layer_types"] = [kind.replace("indexed", "deepseek_sparse") for kind in text["layer_types"]]
    text["linear_attn_config"] = {
        "head_dim": text.pop("linear_head_dim"),
        "num_heads": text.pop("linear_num_heads"),
        "short_conv_kernel_size": text.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": text.pop("linear_lower_bound"),
    }
    write_json(folder / "config.json", config)


FAMILIES = {
    "qwen4_exp": Fixture(
        "qwen4_exp_text",
        QWEN4
        | layers("AArr")
        | NGRAMS
        | QWEN_EXPERTS
        | rope("default", partial_rotary_factor=0.5)
        | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        | {"output_gate_type": "sigmoid", "tie_word_embeddings": True},
        prepare=strengthen,
        publish=publish_qwen4,
        generated=GENERATED,
    ),
    # An image's tokens cannot be picked to avoid near ties, so the index chooses all keys.
    "qwen4_vision": Fixture(
        "qwen4",
        wrapper(
            QWEN4 | layers("rArA") | {"intermediate_size": 8, "indexer_budget": 255, "indexer_compress_ratio": 3},
            QWEN3_TOWER | {"depth": 1, "hidden_size": 16},
            mrope_section=[2, 1, 1],
            partial_rotary_factor=0.5,
        )
        | {"tie_word_embeddings": True},
        prepare=strengthen,
        processor=processor,
        publish=publish_qwen3,
    ),
    "glm5_next": Fixture(
        "glm5_next",
        {"text_config": GLM, "vision_config": GLM_TOWER | {"projection_intermediate_size": 16}},
        prepare=strengthen,
        text_only=True,
        publish=publish_glm,
        generated=GENERATED,
    ),
}
