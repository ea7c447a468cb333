"""The families with gated DeltaNet, Mamba2 or convolutions, and Granite's experts."""

import copy
import json
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from fixture import ADAPTERS, HEAD, Fixture, Json, rope
from safetensors.torch import load_file, save_file


def respelled(change: Callable[[Json], None]) -> Callable[[Path], None]:
    """Rewrites config.json as transformers 4 saved it."""

    def publish(folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        if parameters := config.pop("rope_parameters", None):
            config |= {"rope_theta": parameters["rope_theta"], "rope_scaling": None}
        change(config)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    return publish


def by_interval(config: Json) -> None:
    config["full_attention_interval"] = config.pop("layer_types").index("full_attention") + 1


def older_layer_types(config: Json) -> None:
    config["layer_types"] = ["mamba" if kind == "linear_attention" else "attention" for kind in config["layer_types"]]
    del config["time_step_limit"]


def by_pattern(config: Json) -> None:
    letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
    kinds = config.pop("layers_block_type")
    config |= {"hybrid_override_pattern": "".join(letters[kind] for kind in kinds), "num_hidden_layers": len(kinds)}


def stack_experts(folder: Path) -> None:
    """The larger Qwen3.5 models keep all of a layer's experts in two tensors."""
    respelled(by_interval)(folder)
    tensors = load_file(folder / "model.safetensors")
    for block in sorted({name.split(".experts.")[0] for name in tensors if ".experts.0." in name}):
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.experts.{number}.{part}_proj.weight") for number in range(EXPERT_COUNT)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{block}.experts.down_proj": down}
    save_file(tensors, folder / "model.safetensors")


def add_mtp(folder: Path) -> None:
    """Adds an MTP layer, which transformers does not run. It is joined to transformers' blocks as vLLM joins it.

    drafts.json has the logprobs of the first draft token after the first case's prompt, and their error in bfloat16.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    decoder, hidden = model.model, model.config.hidden_size
    parts = {name: copy.deepcopy(decoder.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    parts["layers"] = torch.nn.ModuleList([copy.deepcopy(decoder.layers[-1])])
    mtp = torch.nn.ModuleDict(parts | {"fc": torch.nn.Linear(2 * hidden, hidden, bias=False)})
    for tensor in mtp.parameters():
        tensor.copy_((torch.randn_like(tensor) * (0.4 if tensor.dim() == 1 else tensor.shape[1] ** -0.5)).bfloat16())
    stored = {f"mtp.{name}": tensor.bfloat16() for name, tensor in mtp.state_dict().items()}

    case = json.loads((folder / "expected.json").read_text())["cases"][0]
    tokens = torch.tensor([case["tokens"][: case["prompt_length"] + 1]])

    def draft(dtype: torch.dtype) -> torch.Tensor:
        model.to(dtype)
        mtp.to(dtype)
        embedded = mtp["pre_fc_norm_embedding"](decoder.embed_tokens(tokens[:, 1:]))
        states = mtp["pre_fc_norm_hidden"](decoder(tokens[:, :-1]).last_hidden_state)
        rows, count = mtp["fc"](torch.cat([embedded, states], -1)), states.shape[1]
        rotary = decoder.rotary_emb(rows, torch.arange(count).expand(3, 1, -1))
        causal = torch.full((1, 1, count, count), -torch.inf, dtype=dtype).triu(1)
        rows = mtp["layers"][0](rows, position_embeddings=rotary, attention_mask=causal)
        return model.lm_head(mtp["norm"](rows))[0, -1].double().log_softmax(-1)

    exact, rough = draft(torch.float32), draft(torch.bfloat16)
    drafts = {"logprobs": exact.round(decimals=5).tolist(), "bfloat16": float((exact - rough).abs().max())}
    (folder / "drafts.json").write_text(json.dumps(drafts, separators=(",", ":")) + "\n")
    save_file(load_file(folder / "model.safetensors") | stored, folder / "model.safetensors")
    respelled(by_interval)(folder)


def layers(pattern: str, recurrent: str = "linear_attention") -> Json:
    """Each `A` is a layer with attention, and each `r` a recurrent one."""
    layer_types = ["full_attention" if kind == "A" else recurrent for kind in pattern]
    return {"num_hidden_layers": len(pattern), "layer_types": layer_types}


def delta_net(key_heads: int, value_heads: int, key_dim: int) -> Json:
    sizes = {"num_key_heads": key_heads, "num_value_heads": value_heads, "key_head_dim": key_dim, "value_head_dim": 16}
    return HEAD | {f"linear_{name}": size for name, size in sizes.items()}


EXPERT_COUNT = 4
ROUTED: Json = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS: Json = ROUTED | {"num_experts": EXPERT_COUNT, "shared_expert_intermediate_size": 16}
GRANITE: Json = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
}
GRANITE_EXPERTS: Json = {"num_local_experts": EXPERT_COUNT, "num_experts_per_tok": 2, "intermediate_size": 16}
GRANITE_4: Json = GRANITE | {
    "shared_intermediate_size": 32,
    "mamba_expand": 1,
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}

FAMILIES = {
    "qwen3_5": Fixture(
        "qwen3_5_text",
        layers("rArA") | delta_net(2, 2, 32) | {"intermediate_size": 32, "tie_word_embeddings": True},
        adapters={"everything": ADAPTERS["everything"]},
        publish=add_mtp,
    ),
    "qwen3_5_moe": Fixture(
        "qwen3_5_moe_text", layers("rArA") | delta_net(1, 2, 16) | QWEN_EXPERTS, publish=stack_experts
    ),
    "qwen3_next": Fixture(
        "qwen3_next",
        layers("rArA") | delta_net(2, 4, 16) | QWEN_EXPERTS | {"intermediate_size": 32, "mlp_only_layers": [1, 2]},
        publish=respelled(by_interval),
    ),
    "granite4": Fixture(
        "granitemoehybrid",
        GRANITE_4
        | layers("ArrA")
        | rope("default")
        | {"position_embedding_type": "rope", "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"mamba_proj_bias": True},
        publish=respelled(older_layer_types),
    ),
    "granite4_moe": Fixture(
        "granitemoehybrid",
        GRANITE_4 | GRANITE_EXPERTS | layers("AAr") | {"position_embedding_type": "nope", "mamba_conv_bias": False},
        publish=respelled(older_layer_types),
    ),
    "granitemoe": Fixture("granitemoe", GRANITE | GRANITE_EXPERTS),
    "nemotron_h": Fixture(
        "nemotron_h",
        HEAD
        | ROUTED
        | {"hybrid_override_pattern": "ME*-M*E", "num_hidden_layers": 7, "chunk_size": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 4, "ssm_state_size": 16}
        | {"n_routed_experts": EXPERT_COUNT, "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32}
        | {"routed_scaling_factor": 1.5},
        publish=respelled(by_pattern),
    ),
    "lfm2_moe": Fixture(
        "lfm2_moe",
        layers("ArA", "conv")
        | ROUTED
        | {"num_experts": EXPERT_COUNT, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
        publish=respelled(lambda _: None),
    ),
}
