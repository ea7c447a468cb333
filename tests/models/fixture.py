"""Describes a fixture for make.py, and holds the shapes that several families share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import quantize
import tokenizers
import torch
import transformers

Json = dict[str, Any]

SHAPE: Json = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


@dataclass
class Fixture:
    # This is empty for a family that transformers lacks, whose `auto_class` gets `config` as it is.
    model_type: str
    config: Json = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"
    adapters: dict[str, Json] = field(default_factory=dict)
    # The quantization_config, and what stores a projection in that format.
    quantization: tuple[Json, Callable[[torch.Tensor], quantize.Stored]] | None = None
    # The same for formats that differ by tensor. The function is given a tensor's name, and returns None to keep it as it
    # is. Otherwise it returns the stored tensors by their whole names.
    packing: tuple[Json, Callable[[str, torch.Tensor], quantize.Stored | None]] | None = None
    # A greedy answer of this many tokens follows each prompt.
    generated: int = 8
    # Changes each random tensor, given its name, where the usual values would hide a feature or drown the others.
    prepare: Callable[[str, torch.Tensor], None] | None = None
    # The checkpoint has a vision encoder, and Baton serves only its decoder.
    text_only: bool = False
    # Rewrites the finished folder into the layout that the model's maker publishes, where transformers saves another.
    publish: Callable[[Path], None] | None = None
    # Makes a vision model's processor from a tokenizer and a chat template.
    processor: Callable[[Any, str], Any] | None = None
    # A vision model has a case for each of these files, with a picture of this width and height.
    pictures: dict[str, tuple[int, int]] = field(default_factory=lambda: {"wide.png": (83, 50), "tall.png": (30, 41)})
    # Writes other inputs than pictures into the folder, and returns each case with what the model takes besides tokens.
    prompts: Callable[[Path], list[tuple[Json, Json]]] | None = None
    # The class that makes and loads the model, if it is not the usual one.
    auto_class: Any = None


def byte_tokenizer(special: list[str], **named: str) -> Any:
    """Has a token for each byte, followed by the special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named)


def rope(kind: str, **settings: float) -> Json:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


def fp8(block: int) -> tuple[Json, Callable[[torch.Tensor], quantize.Stored]]:
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block] * 2}
    return config, partial(quantize.fp8, block=block)


HEAD: Json = {"head_dim": 16}
WINDOW: Json = {"sliding_window": 20}
EXPERTS: Json = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK: Json = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
} | rope("yarn", factor=8.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=0.707)
ADAPTERS: dict[str, Json] = {
    "attention": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "everything": {"r": 6, "lora_alpha": 3, "target_modules": "all-linear", "use_rslora": True},
}
TEXT: Json = SHAPE | {"model_type": "llama", "vocab_size": 272}
TOWER: Json = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
