"""The formats of compressed-tensors, and gpt-oss. Their makers' own code packs and unpacks them."""

import re

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from fixture import EXPERTS, HEAD, WINDOW, Fixture, Json, rope
from quantize import Stored
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def scheme(target: str, form: str, **weights: object) -> QuantizationScheme:
    return QuantizationScheme(targets=[f"re:.*layers.{target}"], format=form, weights=weights)


FP8: Json = {"num_bits": 8, "type": "float"}
MX: Json = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
MXFP4: Json = MX | {"num_bits": 4}
NVFP4: Json = MXFP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
SCHEMES = [
    scheme("0.self_attn.q_proj", "pack-quantized", num_bits=4, group_size=32, actorder="weight"),
    scheme("0.self_attn.k_proj", "pack-quantized", num_bits=4, group_size=32, symmetric=False),
    scheme("0.self_attn.v_proj", "pack-quantized", num_bits=4, strategy="channel", symmetric=False),
    scheme("0.self_attn.o_proj", "pack-quantized", num_bits=8, group_size=32),
    scheme("0.mlp.experts", "float-quantized", strategy="tensor", **FP8),
    scheme("1.self_attn.q_proj", "int-quantized", num_bits=8, strategy="channel"),
    scheme("1.self_attn.k_proj", "float-quantized", strategy="channel", **FP8),
    scheme("1.self_attn.v_proj", "mxfp8-quantized", num_bits=8, **MX),
    scheme("1.self_attn.o_proj", "mxfp4-pack-quantized", **MXFP4),
    scheme("1.mlp.experts", "float-quantized", strategy="block", block_structure=[16, 32], **FP8),
    scheme("2.(self_attn.[qkvo]_proj|mlp.experts)", "nvfp4-pack-quantized", **NVFP4),
]


def compress(weight: Tensor, chosen: QuantizationScheme) -> dict[str, Tensor]:
    settings, (outputs, inputs) = chosen.weights, weight.shape
    rows, columns = settings.block_structure or (1, settings.group_size or inputs)
    rows = outputs if settings.strategy == "tensor" else rows
    blocks = weight.float().reshape(outputs // rows, rows, -1, columns)
    # Some blocks get more room than they need, so that a scale from the wrong block shows.
    room = 1 + torch.rand(blocks.shape[0], blocks.shape[2]) * (3 if settings.num_bits == 8 else 1)
    low, high = blocks.amin((1, 3)) * room, blocks.amax((1, 3)) * room
    state = {"weight": weight.float()}
    if settings.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, settings, state.get("weight_global_scale"))
    if settings.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    state |= {"weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
    return dict(BaseCompressor.get_value_from_registry(chosen.format).compress(state, chosen))


def mixed(name: str, weight: Tensor) -> Stored | None:
    chosen = next((it for it in SCHEMES if re.match(it.targets[0].removeprefix("re:"), name)), None)
    if chosen is None:
        return None
    stored = compress(weight, chosen)
    rounded = BaseCompressor.get_value_from_registry(chosen.format).decompress(stored, chosen)["weight"]
    if stored["weight_scale"].dtype == torch.float32:
        stored["weight_scale"] = stored["weight_scale"].bfloat16()
    return {name.removesuffix("weight") + suffix: part for suffix, part in stored.items()}, rounded


def mxfp4_experts(name: str, weight: Tensor) -> Stored | None:
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, _, outputs = weight.shape
    stored = compress(weight.mT.flatten(0, 1), scheme("", "mxfp4-pack-quantized", **MXFP4))
    blocks = stored["weight_packed"].reshape(experts, outputs, -1, 16)
    scales = stored["weight_scale"].reshape(experts, outputs, -1)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


MIXED = QuantizationConfig(
    config_groups={f"group_{index}": chosen for index, chosen in enumerate(SCHEMES)},
    format="mixed-precision",
    quantization_status="compressed",
)
FAMILIES = {
    "compressed_tensors": Fixture(
        "qwen3_moe", HEAD | EXPERTS | {"num_hidden_layers": 3}, packing=(MIXED.model_dump(mode="json"), mixed)
    ),
    "gpt_oss": Fixture(
        "gpt_oss",
        HEAD
        | WINDOW
        | rope("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False)
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32, "swiglu_limit": 1.25},
        packing=({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, mxfp4_experts),
    ),
}
