#!/usr/bin/env python3
"""Trains two tiny models and their drafters for a few seconds each, and writes them into drafters/.

    python drafters.py      # needs torch and transformers

They learn a language of lower-case letters in which a letter mostly follows from the one LAG places before it, so a
drafter is right only if its own KV is. Token ids are bytes, as in src/generated.rs.

Each drafter's expected.json holds:
  cases[].tokens    a prompt, and the model's greedy token after it
  cases[].drafts    the drafter's greedy chain from there, in float32; no choice is a near tie
  cases[].top       the likeliest tokens' logprobs at each link of the chain
  bfloat16          the mean and the largest error of those logprobs when torch computes in bfloat16
"""

import copy
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama as llama

DRAFTERS = Path(__file__).parent / "drafters"
LETTERS = torch.arange(ord("a"), ord("z") + 1)
LAG, NOISE = 8, 0.1
SUCCESSORS = torch.randperm(len(LETTERS), generator=torch.Generator().manual_seed(0))
PROMPT_LENGTHS = (1, 2, 15, 16, 17, 40, 70)
CHAIN, TOP, CLEAR_MARGIN = 4, 5, 0.1
Json = dict[str, Any]

SHAPE: Json = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 258,
    "pad_token_id": None,
}
LLAMA: Json = SHAPE | {"num_hidden_layers": 7, "num_key_value_heads": 2, "head_dim": 16}
# Every token visits both experts, so that rounding cannot change its route.
DEEPSEEK: Json = SHAPE | {
    "num_hidden_layers": 2,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
}


def texts(count: int, length: int) -> Tensor:
    letters = torch.randint(len(LETTERS), (count, length))
    for at in range(LAG, length):
        letters[:, at] = torch.where(torch.rand(count) < NOISE, letters[:, at], SUCCESSORS[letters[:, at - LAG]])
    return LETTERS[letters]


def causal(rows: Tensor) -> Tensor:
    return torch.full((1, 1, rows.shape[1], rows.shape[1]), -torch.inf, dtype=rows.dtype).triu(1)


class Drafter(nn.Module):
    """Row i of `forward` pairs a state of position i with token i + 1, and gives the next state and logits."""

    target: Any
    ids: Tensor

    def states(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError


class Mtp(Drafter):
    """Runs transformers' own multi-token-prediction layer."""

    def __init__(self, target: Any, mtp: Any) -> None:
        super().__init__()
        self.target, self.mtp, self.ids = target, mtp, torch.arange(SHAPE["vocab_size"])

    def states(self, tokens: Tensor) -> Tensor:
        return self.target(tokens, output_hidden_states=True).hidden_states[-1]

    def forward(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(1, tokens.shape[1] + 1)[None]
        rotary = self.mtp.rotary_emb(states, positions)
        states = self.mtp.layers[0](self.mtp.embed_tokens(tokens), states, rotary, causal(states), positions, None)
        return states, self.mtp.shared_head(states)


class Eagle3(Drafter):
    """An EAGLE-3 head, made of transformers' Llama blocks. Its attributes have the names of the published tensors."""

    def __init__(self, target: Any, config: Any, taps: list[int], ids: Tensor, as_speculators: bool) -> None:
        super().__init__()
        self.target, self.taps, self.ids, self.as_speculators = target, taps, ids, as_speculators
        hidden = config.hidden_size
        self.fc = nn.Linear(len(taps) * target.config.hidden_size, hidden, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, len(ids), bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden) if as_speculators else None

    def states(self, tokens: Tensor) -> Tensor:
        inputs = self.target(tokens, output_hidden_states=True).hidden_states
        return self.fc(torch.cat([inputs[layer] for layer in self.taps], -1))

    def forward(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        layer, embed = self.midlayer, self.embed_tokens or self.target.model.embed_tokens
        normed = layer.hidden_norm(states)
        joined = torch.cat([layer.input_layernorm(embed(tokens)), normed], -1)
        rotary = self.rotary(states, torch.arange(tokens.shape[1])[None])
        states = (normed if self.as_speculators else states) + layer.self_attn(joined, rotary, causal(states))[0]
        states = states + layer.mlp(layer.post_attention_layernorm(states))
        return states, self.lm_head(self.norm(states))


def train(parameters: Iterable[Tensor], loss_of: Callable[[Tensor], Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW([each for each in parameters if each.requires_grad], 1e-2, (0.9, 0.95))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1.0, (step + 1) / 10, 3 * (1 - step / steps))
        optimizer.zero_grad()
        loss = loss_of(texts(8, 64))
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.2f}", flush=True)


def trained_model(model_type: str, settings: Json, steps: int) -> Any:
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    train(model.parameters(), lambda tokens: model(tokens, labels=tokens).loss, steps)
    return rounded(model).requires_grad_(False)


def rounded(module: Any) -> Any:
    for parameter in module.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return module


def train_drafter(drafter: Drafter, steps: int) -> None:
    """The drafter also learns from its own states, since those are what the later links of a chain get."""
    labels = torch.full((SHAPE["vocab_size"],), -100).index_put((drafter.ids,), torch.arange(len(drafter.ids)))

    def loss_of(tokens: Tensor) -> Tensor:
        states, losses = drafter.states(tokens), []
        for link in (1, 2):
            states, logits = drafter(states[:, : tokens.shape[1] - link - 1], tokens[:, link:-1])
            losses.append(nn.functional.cross_entropy(logits.transpose(1, 2), labels[tokens[:, link + 1 :]]))
        return torch.stack(losses).mean()

    train(drafter.parameters(), loss_of, steps)
    rounded(drafter)


def chain(drafter: Drafter, tokens: list[int], forced: list[int] | None = None) -> tuple[list[int], Tensor]:
    """Drafts after `tokens`, whose last has not been through the model. Returns the drafts and the top logprobs."""
    drafts: list[int] = []
    states, tops = drafter.states(torch.tensor([tokens[:-1]])), []
    for link in range(CHAIN):
        following, logits = drafter(states, torch.tensor([tokens[1:] + drafts]))
        top = logits[0, -1].float().log_softmax(-1).topk(TOP)
        drafts.append(forced[link] if forced else int(drafter.ids[top.indices[0]]))
        tops.append(top.values)
        states = torch.cat([states, following[:, -1:]], 1)
    return drafts, torch.stack(tops)


@torch.no_grad()
def write_expected(drafter: Drafter, folder: Path) -> None:
    rough, cases, errors = copy.deepcopy(drafter), [], []
    for parameter in rough.parameters():
        parameter.data = parameter.data.bfloat16()
    for length in PROMPT_LENGTHS:
        for _ in range(2000):
            prompt = texts(1, length)
            best = drafter.target(prompt).logits[0, -1].topk(2)
            tokens = [*prompt[0].tolist(), int(best.indices[0])]
            drafts, top = chain(drafter, tokens)
            if min(best.values[0] - best.values[1], (top[:, 0] - top[:, 1]).min()) > CLEAR_MARGIN:
                break
        else:
            raise RuntimeError(f"every prompt of {length} tokens leads to a near tie")
        errors.append((chain(rough, tokens, drafts)[1] - top).abs())
        cases.append({"tokens": tokens, "drafts": drafts, "top": top.double().round(decimals=4).tolist()})
    error = torch.cat(errors)
    bfloat16 = {"mean": float(error.mean()), "max": float(error.max())}
    expected = {"transformers": transformers.__version__, "bfloat16": bfloat16, "cases": cases}
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
    print(folder.name, bfloat16, flush=True)


def save_model(model: Any, folder: Path) -> None:
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def write_config(folder: Path, config: Json) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def make_mtp() -> None:
    """DeepSeek stores the layer after the model's own, with three norms and a projection beside its usual tensors."""
    folder, target = DRAFTERS / "deepseek_v3", trained_model("deepseek_v3", DEEPSEEK, 300)
    mtp, index = MtpModel(target, 1), DEEPSEEK["num_hidden_layers"]
    train_drafter(Mtp(target, mtp), 200)
    layer, deeper = mtp.layers[0], copy.deepcopy(target)
    deeper.model.layers.append(layer.mtp_block)
    save_model(deeper, folder)
    parts = {"enorm": layer.enorm, "hnorm": layer.hnorm, "eh_proj": layer.eh_proj, "shared_head.norm": layer.post_norm}
    added = {f"model.layers.{index}.{name}.weight": part.weight.data.bfloat16() for name, part in parts.items()}
    save_file(load_file(folder / "model.safetensors") | added, folder / "model.safetensors", {"format": "pt"})

    # The reference is read back from the files, so that transformers vouches for their layout too.
    target = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    target._keys_to_ignore_on_load_unexpected = {rf"model\.layers\.{index}\..*"}
    write_expected(Mtp(target, MtpModel.from_pretrained(target)), folder)


def make_eagle3(target: Any, as_speculators: bool) -> None:
    """The two heads differ in all that the layouts let them. Each lacks some letters, and so is sometimes wrong."""
    layer = LLAMA | {"model_type": "llama", "num_hidden_layers": 1, "rope_theta": 500.0}
    if as_speculators:
        name, taps, ids = "speculators", [1, 4, 6], LETTERS[2:]
        layer |= {"hidden_size": 48, "num_attention_heads": 6}
        config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer,
            "target_hidden_size": LLAMA["hidden_size"],
            "norm_before_residual": True,
            "eagle_aux_hidden_state_layer_ids": taps,
        }
    else:
        name, taps, ids = "specforge", [2, 3, 4], torch.cat([torch.arange(4), LETTERS[:9], LETTERS[11:]])
        config = layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    settings = transformers.AutoConfig.for_model(**layer, attn_implementation="eager")
    drafter, folder = Eagle3(target, settings, taps, ids, as_speculators), DRAFTERS / name
    train_drafter(drafter, 200)

    tensors = {name: tensor.bfloat16() for name, tensor in drafter.state_dict().items() if "target." not in name}
    if as_speculators:
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(SHAPE["vocab_size"]), ids)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    write_config(folder, config | {"draft_vocab_size": len(ids)})
    write_expected(drafter, folder)


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shutil.rmtree(DRAFTERS, ignore_errors=True)
    make_mtp()
    target = trained_model("llama", LLAMA, 300)
    save_model(target, DRAFTERS / "llama")
    for as_speculators in (False, True):
        make_eagle3(target, as_speculators)


if __name__ == "__main__":
    main()
