"""Computes the families that transformers lacks, from their published descriptions: Qwen 1, ChatGLM and Grok.

Each module has the name that its tensors have in the maker's checkpoints. The classes offer make.py the few methods that
it calls on a model of transformers.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch
from fixture import Json
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import gelu, silu


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias)


def group(**parts: nn.Module) -> Any:
    return nn.ModuleDict(parts)


def capped(values: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(values / cap) if cap else values


def rotated(heads: Tensor, dims: int, base: float, neighbours: bool) -> Tensor:
    """Turns the first `dims` of each head in [head, token, dimension], as complex numbers."""
    angles = torch.arange(heads.shape[1])[:, None] / base ** (torch.arange(0, dims, 2) / dims)
    real = torch.arange(0, dims, 2) if neighbours else torch.arange(dims // 2)
    imaginary = real + (1 if neighbours else dims // 2)
    turned = torch.complex(heads[..., real].float(), heads[..., imaginary].float()) * torch.exp(1j * angles)
    result = heads.clone()
    result[..., real], result[..., imaginary] = turned.real.to(heads.dtype), turned.imag.to(heads.dtype)
    return result


def attention(
    qkv: list[Tensor], width: int, rope: tuple[int, float, bool], cap: float | None = None, growth_start: int = 0
) -> Tensor:
    """`qkv` are each [1, token, heads * width]."""
    queries, keys, values = (part[0].unflatten(-1, (-1, width)).transpose(0, 1) for part in qkv)
    queries, keys = rotated(queries, *rope), rotated(keys, *rope)
    keys, values = (part.repeat_interleave(len(queries) // len(part), 0) for part in (keys, values))
    scores = capped(queries @ keys.mT / math.sqrt(width), cap)
    positions = torch.arange(scores.shape[1])[:, None]
    if growth_start:
        scores = scores * torch.where(positions > growth_start, positions.log() / math.log(growth_start), 1)
    weights = scores.float().masked_fill(positions < positions.T, -math.inf).softmax(-1).to(values.dtype)
    return (weights @ values).transpose(0, 1).flatten(1)[None]


class Independent(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        self.config = config

    def hidden(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input_ids: Tensor, **_: bool) -> SimpleNamespace:
        hidden = self.hidden(input_ids)
        return SimpleNamespace(hidden_states=[hidden], logits=self.logits(hidden))

    @classmethod
    def from_config(cls, config: Json) -> Self:
        return cls(config)

    @classmethod
    def from_pretrained(cls, folder: Path, dtype: torch.dtype, **_: str) -> Self:
        model = cls(json.loads((folder / "config.json").read_text()))
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model.to(dtype)

    def save_pretrained(self, folder: Path, **_: str) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")
        save_file(self.state_dict(), folder / "model.safetensors")


class Qwen(Independent):
    """Within `seq_length`, where neither dynamic NTK nor the scaling by log n acts."""

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        width, middle, epsilon = config["hidden_size"], config["intermediate_size"] // 2, config["layer_norm_epsilon"]
        layers = [
            group(
                ln_1=nn.RMSNorm(width, epsilon),
                attn=group(c_attn=linear(width, 3 * width, bias=True), c_proj=linear(width, width)),
                ln_2=nn.RMSNorm(width, epsilon),
                mlp=group(w1=linear(width, middle), w2=linear(width, middle), c_proj=linear(middle, width)),
            )
            for _ in range(config["num_hidden_layers"])
        ]
        table = nn.Embedding(config["vocab_size"], width)
        self.transformer = group(wte=table, h=nn.ModuleList(layers), ln_f=nn.RMSNorm(width, epsilon))
        self.lm_head = linear(width, config["vocab_size"])

    def hidden(self, tokens: Tensor) -> Tensor:
        width, stream = self.config["kv_channels"], self.transformer.wte(tokens)
        rope = int(width * self.config["rotary_pct"]), self.config["rotary_emb_base"], False
        for layer in self.transformer.h:
            qkv = layer.attn.c_attn(layer.ln_1(stream)).chunk(3, -1)
            stream = stream + layer.attn.c_proj(attention(qkv, width, rope))
            normed = layer.ln_2(stream)
            stream = stream + layer.mlp.c_proj(layer.mlp.w1(normed) * silu(layer.mlp.w2(normed)))
        return self.transformer.ln_f(stream)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)


class ChatGlm(Independent):
    def __init__(self, config: Json) -> None:
        super().__init__(config)
        width, middle, epsilon = config["hidden_size"], config["ffn_hidden_size"], config["layernorm_epsilon"]
        heads = config["num_attention_heads"], config["multi_query_group_num"], config["multi_query_group_num"]
        self.widths = [count * config["kv_channels"] for count in heads]
        layers = [
            group(
                input_layernorm=nn.RMSNorm(width, epsilon),
                self_attention=group(
                    query_key_value=linear(width, sum(self.widths), bias=True), dense=linear(self.widths[0], width)
                ),
                post_attention_layernorm=nn.RMSNorm(width, epsilon),
                mlp=group(dense_h_to_4h=linear(width, 2 * middle), dense_4h_to_h=linear(middle, width)),
            )
            for _ in range(config["num_layers"])
        ]
        self.transformer = group(
            embedding=group(word_embeddings=nn.Embedding(config["padded_vocab_size"], width)),
            encoder=group(layers=nn.ModuleList(layers), final_layernorm=nn.RMSNorm(width, epsilon)),
            output_layer=linear(width, config["padded_vocab_size"]),
        )

    def hidden(self, tokens: Tensor) -> Tensor:
        width, stream = self.config["kv_channels"], self.transformer.embedding.word_embeddings(tokens)
        rope = width // 2, 10000 * self.config["rope_ratio"], True
        for layer in self.transformer.encoder.layers:
            qkv = layer.self_attention.query_key_value(layer.input_layernorm(stream)).split(self.widths, -1)
            stream = stream + layer.self_attention.dense(attention(qkv, width, rope))
            gate, up = layer.mlp.dense_h_to_4h(layer.post_attention_layernorm(stream)).chunk(2, -1)
            stream = stream + layer.mlp.dense_4h_to_h(silu(gate) * up)
        return self.transformer.encoder.final_layernorm(stream)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.transformer.output_layer(hidden)


class GrokExperts(nn.ModuleList):
    def forward(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        outputs = torch.stack([expert.w2(gelu(expert.w1(rows)) * expert.w3(rows)) for expert in self], 1)
        return (outputs[torch.arange(len(rows))[:, None], chosen] * weights[..., None]).sum(1)


class GrokMoe(nn.Module):
    def __init__(self, config: Json) -> None:
        super().__init__()
        width, middle = config["hidden_size"], config.get("moe_intermediate_size") or config["intermediate_size"]
        self.top, self.cap = config["num_experts_per_tok"], config.get("router_logit_softcapping", 30)
        self.gate = linear(width, config["num_local_experts"])
        self.experts = GrokExperts(
            group(w1=linear(width, middle), w2=linear(middle, width), w3=linear(width, middle))
            for _ in range(config["num_local_experts"])
        )

    def forward(self, rows: Tensor) -> Tensor:
        weights, chosen = capped(self.gate(rows[0]).float(), self.cap).softmax(-1).topk(self.top)
        return self.experts(rows[0], chosen, weights.to(rows.dtype))[None]


class Grok(Independent):
    def __init__(self, config: Json) -> None:
        super().__init__(config)
        width, middle, epsilon = config["hidden_size"], config["intermediate_size"], config["rms_norm_eps"]
        queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
        layers = nn.ModuleList()
        for _ in range(config["num_hidden_layers"]):
            projections = group(q_proj=linear(width, queries), k_proj=linear(width, keys), v_proj=linear(width, keys))
            projections.o_proj = linear(queries, width)
            layer = group(self_attn=projections, block_sparse_moe=GrokMoe(config))
            for norm in "pre_attn", "post_attn", "pre_moe", "post_moe":
                layer[f"{norm}_norm"] = nn.RMSNorm(width, epsilon)
            if config.get("residual_moe"):
                layer.mlp = group(gate_proj=linear(width, middle), up_proj=linear(width, middle))
                layer.mlp.down_proj = linear(middle, width)
            layers.append(layer)
        table = nn.Embedding(config["vocab_size"], width)
        self.model = group(embed_tokens=table, layers=layers, norm=nn.RMSNorm(width, epsilon))
        self.lm_head = linear(width, config["vocab_size"])

    def hidden(self, tokens: Tensor) -> Tensor:
        config = self.config
        width, stream = config["head_dim"], self.model.embed_tokens(tokens) * config["embedding_multiplier_scale"]
        rope, cap = (width, config["rope_theta"], False), config.get("attn_logit_softcapping", 30)
        for layer in self.model.layers:
            qkv = [layer.self_attn[f"{part}_proj"](layer.pre_attn_norm(stream)) for part in "qkv"]
            mixed = attention(qkv, width, rope, cap, config.get("attn_temperature_len", 0))
            stream = stream + layer.post_attn_norm(layer.self_attn.o_proj(mixed))
            normed = layer.pre_moe_norm(stream)
            output = layer.block_sparse_moe(normed)
            if "mlp" in layer:
                dense = layer.mlp.down_proj(gelu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed))
                output = (output + dense) / math.sqrt(2)
            stream = stream + layer.post_moe_norm(output)
        return self.model.norm(stream)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden) * self.config["output_multiplier_scale"]
        return capped(logits, self.config.get("final_logit_softcapping"))
