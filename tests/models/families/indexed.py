"""The families with sparse attention."""

import json
from pathlib import Path

import torch
import transformers
from fixture import DEEPSEEK, HEAD, Fixture, Json, fp8, rope
from safetensors.torch import load_file, save_file

INDEX: Json = {"q_lora_rank": 48, "index_topk": 8, "index_head_dim": 32, "index_n_heads": 8}
# Each step of an answer must be clear of near ties in several choices at once, so long answers are too rare to find.
GENERATED = 3
MINIMAX: Json = (
    HEAD
    | rope("default", partial_rotary_factor=0.5)
    | {
        "rotary_dim": 8,
        "intermediate_size": 32,
        "dense_intermediate_size": 64,
        "shared_intermediate_size": 48,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "mlp_layer_types": ["dense", "sparse"],
        "layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 8,
        "index_topk_blocks": 3,
    }
)


def publish_minimax(folder: Path) -> None:
    """Has transformers name the tensors as in the multimodal checkpoint, and spells the settings as MiniMax does."""
    text = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "minimax_m3_vl", text_config=text.config.to_dict(), vision_config=tower, projector_hidden_size=16
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=text.dtype)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors: dict[str, torch.Tensor] = load_file(folder / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("language_model.")}
    save_file(kept, folder / "model.safetensors")

    top = json.loads((folder / "config.json").read_text())
    settings = top["text_config"]
    sparse = [int(kind == "indexed_attention") for kind in settings.pop("layer_types")]
    settings["sparse_attention_config"] = {
        "sparse_num_index_heads": settings.pop("index_n_heads"),
        "sparse_index_dim": settings.pop("index_head_dim"),
        "sparse_block_size": settings.pop("index_block_size"),
        "sparse_topk_blocks": settings.pop("index_topk_blocks"),
        "sparse_local_block": settings.pop("index_local_blocks"),
        "sparse_attention_freq": sparse,
        "sparse_disable_index_value": sparse,
    }
    settings["moe_layer_freq"] = [int(kind == "sparse") for kind in settings.pop("mlp_layer_types")]
    settings["hidden_act"] = "swigluoai"
    rotary = settings.pop("rope_parameters")
    settings |= {key: rotary[key] for key in ("rope_theta", "partial_rotary_factor")}
    del settings["model_type"], settings["_name_or_path"]
    (folder / "config.json").write_text(json.dumps(top, indent=2) + "\n")


FAMILIES = {
    "deepseek_v32": Fixture("deepseek_v32", DEEPSEEK | INDEX, quantization=fp8(128), generated=GENERATED),
    "glm_moe_dsa": Fixture(
        "glm_moe_dsa",
        DEEPSEEK
        | INDEX
        | rope("default")
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "first_k_dense_replace": 2}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "qk_nope_head_dim": 16},
        generated=GENERATED,
    ),
    "minimax_m3": Fixture("minimax_m3_vl_text", MINIMAX, publish=publish_minimax, generated=GENERATED),
}
