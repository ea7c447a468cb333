"""DBRX, ERNIE 4.5, Qwen 1, ChatGLM, Grok and Marlin's packing, each stored as its maker publishes it."""

import json
from pathlib import Path

import quantize
import torch
from fixture import HEAD, SHAPE, Fixture, Json
from independent import ChatGlm, Grok, Qwen
from safetensors.torch import load_file, save_file


def publish_dbrx(folder: Path) -> None:
    """Keeps only the older key for the rotary base."""
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["num_key_value_heads"]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def publish_grok(folder: Path) -> None:
    """Cuts the experts into slices, of which Grok has eight, and leaves no index."""
    files: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ".experts." not in name:
            files.setdefault("00000-TP-common", {})[name] = tensor
            continue
        for number, part in enumerate(tensor.chunk(2, 1 if ".w2." in name else 0)):
            files.setdefault(f"00001-TP-{number:03}", {})[name] = part.contiguous()
    for name, tensors in files.items():
        save_file(tensors, folder / f"pytorch_model-{name}.safetensors")
    (folder / "model.safetensors").unlink()


def publish_marlin(folder: Path) -> None:
    """Packs the GPTQ checkpoint for Marlin, and keeps it in a folder of its own."""
    (folder / "gptq").mkdir()
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    for name in "config.json", "model.safetensors":
        (folder / name).rename(folder / "gptq" / name)
    for stem in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        packed = quantize.marlin(tensors.pop(stem + "qweight"), tensors.pop(stem + "scales"))
        del tensors[stem + "qzeros"]
        tensors |= {stem + suffix: part.contiguous() for suffix, part in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    config["quantization_config"]["is_marlin_format"] = True
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def qwen_norms(name: str, tensor: torch.Tensor) -> None:
    if ".ln_" in name:
        tensor.add_(1)


DBRX: Json = {
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500.0},
    "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "d_model": 64,
}
ERNIE_MOE: Json = {
    "num_hidden_layers": 3,
    "moe_layer_end_index": 1,
    "moe_num_experts": 4,
    "moe_k": 2,
    "moe_intermediate_size": 16,
}
QWEN: Json = {
    "architectures": ["QWenLMHeadModel"],
    "model_type": "qwen",
    **{key: SHAPE[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")},
    "intermediate_size": 96,
    "kv_channels": 16,
    "layer_norm_epsilon": 0.01,
    "max_position_embeddings": 1024,
    "no_bias": True,
    "rotary_emb_base": 500,
    "rotary_pct": 1.0,
    "seq_length": 256,
    "use_dynamic_ntk": True,
    "use_logn_attn": True,
}
CHATGLM: Json = {
    "architectures": ["ChatGLMModel"],
    "model_type": "chatglm",
    "add_qkv_bias": True,
    "ffn_hidden_size": 48,
    "hidden_size": 64,
    "kv_channels": 16,
    "layernorm_epsilon": 0.01,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "num_attention_heads": 4,
    "num_layers": 2,
    "original_rope": True,
    "padded_vocab_size": 96,
    "rope_ratio": 50,
    "seq_length": 256,
}
GROK1: Json = (SHAPE | HEAD) | {
    "architectures": ["Grok1ModelForCausalLM"],
    "model_type": "mixtral",
    "intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "embedding_multiplier_scale": 8.0,
    "output_multiplier_scale": 0.75,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
}
GROK2: Json = GROK1 | {
    "architectures": ["Grok1ForCausalLM"],
    "model_type": "git",
    "intermediate_size": 48,
    "moe_intermediate_size": 32,
    "residual_moe": True,
    "attn_logit_softcapping": 2.0,
    "attn_temperature_len": 6,
    "router_logit_softcapping": 1.5,
    "final_logit_softcapping": 4,
    # A norm follows each block, so only a large epsilon lets the scale of its output show.
    "rms_norm_eps": 0.5,
    "rope_type": "original",
    "original_max_position_embeddings": 16,
    "scaling_factor": 16.0,
    "sliding_window_size": -1,
}
# Most of its projections have one group, and the last has two. Marlin orders their scales differently.
MARLIN: Json = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}

FAMILIES = {
    "dbrx": Fixture("dbrx", DBRX, publish=publish_dbrx),
    "ernie4_5": Fixture("ernie4_5", {"head_dim": 32, "use_bias": True}),
    "ernie4_5_moe": Fixture("ernie4_5_moe", ERNIE_MOE),
    "qwen": Fixture("", QWEN, auto_class=Qwen, prepare=qwen_norms),
    "chatglm": Fixture("", CHATGLM, torch.half, auto_class=ChatGlm),
    "grok1": Fixture("", GROK1, auto_class=Grok),
    "grok2": Fixture("", GROK2, auto_class=Grok, publish=publish_grok),
    "marlin": Fixture(
        "llama",
        {"num_key_value_heads": 4, "intermediate_size": 128},
        torch.half,
        quantization=(MARLIN, lambda weight: quantize.symmetric_gptq(weight, MARLIN["group_size"])),
        publish=publish_marlin,
    ),
}
