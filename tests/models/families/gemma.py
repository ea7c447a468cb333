"""Gemma 3 and 4, and Muse."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from fixture import SHAPE, TOWER, WINDOW, Fixture, Json

TEXT: Json = SHAPE | WINDOW | {"hidden_size": 32, "head_dim": 16}
# Gemma 4's full layers have wider heads, of which only some pairs turn.
GEMMA4: Json = TEXT | {"global_head_dim": 32, "final_logit_softcapping": 4.0, "pad_token_id": 0}


def layers(pattern: str) -> Json:
    """Each `w` is a layer with a window, and each `f` a full one."""
    layer_types = ["full_attention" if kind == "f" else "sliding_attention" for kind in pattern]
    return {"num_hidden_layers": len(pattern), "layer_types": layer_types}


def edit(path: Path, change: Callable[[Json], None]) -> None:
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values, indent=2) + "\n")


def name_tokens(tokenizer: Any, **tokens: int) -> None:
    for name, token in tokens.items():
        setattr(tokenizer, f"{name}_token", tokenizer.convert_ids_to_tokens(token))
        setattr(tokenizer, f"{name}_token_id", token)


def gemma3_processor(tokenizer: Any, template: str) -> Any:
    name_tokens(tokenizer, boi=256, image=257, eoi=258)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 40, "width": 40})
    return transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=25)


def gemma4_processor(tokenizer: Any, template: str) -> Any:
    name_tokens(tokenizer, image=256, boi=257, eoi=258, audio=260, boa=261, eoa=262)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(259)
    images = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    audio, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(audio, images, tokenizer, video, template)


def prepare_gemma4(name: str, tensor: torch.Tensor) -> None:
    if name.endswith(("layer_scalar", "router.scale", "per_expert_scale", "std_scale")):
        tensor.uniform_(0.4, 1.6)
    elif name.endswith(("_min", "_max")):
        tensor.uniform_(1.0, 2.0).mul_(-1 if name.endswith("_min") else 1)
    elif name.endswith(("position_embedding_table", "input_proj.weight")):
        tensor.normal_(0, 0.3)
    elif name.endswith("std_bias"):
        tensor.mul_(20)
    elif name.endswith("router.proj.weight"):
        tensor.mul_(8)
    elif name.endswith("q_norm.weight"):
        # Scores are not divided by the root of a head's size, so a trained norm does that.
        tensor.mul_(0.35)


def publish_gemma4(folder: Path) -> None:
    """Google gives the full layers' shape once, where transformers saves it for each of them."""

    def respell(config: Json) -> None:
        config["vision_config"]["rope_parameters"]["rope_type"] = "default"
        text = config["text_config"]
        shape = next(iter(text.pop("per_layer_config").values()))
        text |= {"global_head_dim": shape["head_dim"], "num_global_key_value_heads": shape.get("num_key_value_heads")}

    edit(folder / "config.json", respell)


def prepare_muse(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("lm_head.weight"):
        tensor.mul_(3)


FAMILIES = {
    "gemma3": Fixture(
        "gemma3",
        {
            "text_config": TEXT
            | {
                "vocab_size": 272,
                "num_hidden_layers": 6,
                "sliding_window_pattern": 3,
                "query_pre_attn_scalar": 9,
                "rope_parameters": {
                    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 50000.0},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                },
            },
            "vision_config": TOWER
            | {"num_hidden_layers": 2, "image_size": 40, "patch_size": 4, "vision_use_head": False},
            "mm_tokens_per_image": 25,
            "boi_token_index": 256,
            "image_token_index": 257,
            "eoi_token_index": 258,
        },
        processor=gemma3_processor,
    ),
    # Like 26B-A4B.
    "gemma4_text": Fixture(
        "gemma4_text",
        GEMMA4
        | layers("wf")
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 16,
        },
        prepare=prepare_gemma4,
    ),
    # Like E2B, with the larger models' attention to images and their standardizing.
    "gemma4": Fixture(
        "gemma4",
        {
            "text_config": GEMMA4
            | layers("wfwfwf")
            | {
                "vocab_size": 272,
                "intermediate_size": 32,
                "vocab_size_per_layer_input": 272,
                "hidden_size_per_layer_input": 8,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": TOWER
            | {
                "num_hidden_layers": 2,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "position_embedding_size": 140,
                "use_clipped_linears": True,
                "standardize": True,
            },
            "image_token_id": 256,
            "boi_token_id": 257,
            "eoi_token_id": 258,
        },
        prepare=prepare_gemma4,
        publish=publish_gemma4,
        processor=gemma4_processor,
    ),
    "muse_glimmer": Fixture(
        "muse_glimmer",
        {
            "text_config": TEXT
            | {"num_hidden_layers": 5, "qk_scale_factor": 0.7, "post_norm_eps": 0.05, "final_logit_softcapping": 4.0}
            | {"output_multiplier": 0.5},
            "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
            | {"num_hidden_layers": 1, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
            "out_hidden_size": 32,
            "projector_hidden_size": 8,
        },
        prepare=prepare_muse,
        text_only=True,
    ),
}
