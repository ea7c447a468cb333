"""Qwen's vision models. One picture is scaled down to the most pixels, and the other up to the least."""

import json
from pathlib import Path
from typing import Any

import transformers
from fixture import SHAPE, Fixture, Json
from safetensors.torch import load_file, save_file

PATCHES: Json = {"patch_size": 4, "temporal_patch_size": 2}
TOWER: Json = PATCHES | {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER: Json = TOWER | {"num_position_embeddings": 25}
# An image's tokens cannot be picked to avoid near ties, so each token takes all experts.
EXPERTS: Json = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

DELTA_NET: Json = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "intermediate_size": 32,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def wrapper(text: Json, tower: Json, **rope: object) -> Json:
    # With so small a base, every pair turns noticeably within an image.
    rope_parameters = {"rope_type": "default", "rope_theta": 30.0, **rope}
    text_config = SHAPE | {"vocab_size": 272, "rope_parameters": rope_parameters} | text
    return {"text_config": text_config, "vision_config": tower, "image_token_id": 256, "video_token_id": 257}


def processor(tokenizer: Any, template: str) -> Any:
    tokenizer.image_token, tokenizer.video_token = "<image>", "<fake_token_around_image>"
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 1600, "longest_edge": 3000}, **PATCHES)
    return transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor(), template)


def write_json(path: Path, values: Json) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def take_image_settings(folder: Path) -> Json:
    saved = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "processor_config.json").unlink()
    return {key: saved[key] for key in ("size", "merge_size", "image_mean", "image_std", *PATCHES)}


def publish_qwen3(folder: Path) -> None:
    write_json(folder / "preprocessor_config.json", take_image_settings(folder))


def publish_qwen2(folder: Path) -> None:
    """The decoder's settings are at the top, and the bounds on pixels have their older names."""
    images = take_image_settings(folder)
    size = images.pop("size")
    images |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    write_json(folder / "preprocessor_config.json", images)
    config = json.loads((folder / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    del config["layer_types"], config["vision_config"]["rope_parameters"]
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    write_json(folder / "config.json", config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling})


def publish_qwen3_moe(folder: Path) -> None:
    """The stacked experts have their inputs before their outputs."""
    publish_qwen3(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("experts.gate_up_proj") and tensor.shape[2] == SHAPE["hidden_size"]:
            tensors[name] = tensor.transpose(1, 2).contiguous()
        if name.endswith("experts.down_proj") and tensor.shape[1] == SHAPE["hidden_size"]:
            tensors[name] = tensor.transpose(1, 2).contiguous()
    save_file(tensors, folder / "model.safetensors")


FAMILIES = {
    "qwen2_vl": Fixture(
        "qwen2_vl",
        wrapper(
            {},
            PATCHES | {"depth": 1, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2, "num_heads": 2},
            mrope_section=[2, 3, 3],
        ),
        processor=processor,
        publish=publish_qwen2,
    ),
    # A window is three tokens wide, so those at the right and at the bottom are cut short.
    "qwen2_5_vl": Fixture(
        "qwen2_5_vl",
        wrapper({}, TOWER | {"window_size": 24, "fullatt_block_indexes": [1]}, mrope_section=[2, 3, 3]),
        processor=processor,
        publish=publish_qwen2,
    ),
    "qwen3_vl_moe": Fixture(
        "qwen3_vl_moe",
        wrapper(
            EXPERTS | {"num_hidden_layers": 3, "head_dim": 16},
            QWEN3_TOWER | {"hidden_size": 16, "deepstack_visual_indexes": [0, 1]},
            mrope_section=[4, 2, 2],
            mrope_interleaved=True,
        ),
        processor=processor,
        publish=publish_qwen3_moe,
    ),
    "qwen3_5_vision": Fixture(
        "qwen3_5",
        wrapper(
            DELTA_NET, QWEN3_TOWER | {"depth": 1, "hidden_size": 16}, mrope_section=[2, 1, 1], partial_rotary_factor=0.5
        ),
        processor=processor,
        publish=publish_qwen3,
    ),
}
