"""DeepSeek-V4, in the form in which it is published."""

import json
import re
from pathlib import Path

import quantize
import torch
from fixture import Fixture, Json, fp8, rope
from safetensors.torch import load_file, save_file

BLOCK = 32
# The published 128 tokens would give these short sequences no entry. These are more than a window, and no whole pages.
HEAVY_RATIO = 24
YARN: Json = {"factor": 8.0, "original_max_position_embeddings": 32}
SETTINGS: Json = rope("yarn", **YARN) | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 5,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 40,
    "o_groups": 2,
    "o_lora_rank": 24,
    "sliding_window": 20,
    "compress_ratios": [0, 4, 128, 4, 128, 0],
    "compress_rate_hca": HEAVY_RATIO,
    "compress_rope_theta": 300,
    "index_n_heads": 6,
    "index_head_dim": 48,
    "index_topk": 6,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_hash_layers": 3,
    "swiglu_limit": 1.5,
    "hc_mult": 3,
}
RENAMED = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def prepare(name: str, tensor: torch.Tensor) -> None:
    if name.endswith("tid2eid"):
        tensor.copy_(torch.rand(len(tensor), SETTINGS["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
    elif name.endswith(("position_bias", "sinks")):
        tensor.normal_(0, 1.5)


def pack(name: str, weight: torch.Tensor) -> quantize.Stored | None:
    """Routed experts are FP4 and other projections FP8, each under powers of two. Compressors and routers stay."""
    if re.search(r"\.experts\.\d+\.w\d\.weight$", name):
        groups = weight.float().unflatten(1, (-1, 32))
        scales = (groups.abs().amax(-1) / 6).log2().ceil().exp2()
        sizes = ((groups / scales[..., None]).abs()[..., None] - FP4_VALUES).abs().argmin(-1)
        rounded = (FP4_VALUES[sizes] * groups.sign() * scales[..., None]).flatten(1)
        nibbles = (sizes + 8 * (groups < 0)).flatten(1)
        codes = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
    elif re.search(r"(\.wq_[ab]|\.wo_[ab]|attn\.wkv|shared_experts\.w\d)\.weight$", name):
        scales = quantize.fp8(weight, BLOCK)[0]["weight_scale_inv"].log2().ceil().exp2()
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        rounded = codes.float() * spread
    else:
        return None
    return {name: codes, name.removesuffix("weight") + "scale": scales.to(torch.float8_e8m0fnu)}, rounded


def publish(folder: Path) -> None:
    """transformers restores only some of DeepSeek's names and spellings when it saves."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for saved, published in RENAMED.items():
            name = name.replace(saved, published)
        tensors[name] = tensor.float() if name.endswith(("attn_sink", "ape", "_base", "_scale")) else tensor.clone()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor", "rope_parameters"):
        del config[key]
    config |= {key: SETTINGS[key] for key in ("compress_ratios", "compress_rate_hca", "num_hash_layers")}
    config |= {"rope_scaling": {"type": "yarn", **YARN}, "expert_dtype": "fp4", "topk_method": "noaux_tc"}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


FAMILIES = {
    "deepseek_v4": Fixture(
        "deepseek_v4",
        SETTINGS,
        packing=(fp8(BLOCK)[0] | {"scale_fmt": "ue8m0"}, pack),
        prepare=prepare,
        publish=publish,
        generated=3,
    ),
}
