"""Writes tiny random classifiers into encoders/, with what transformers computes from them.

Usage: python encoders.py
"""

import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from fixture import SHAPE, Json
from make import randomize
from safetensors.torch import load_file, save_file
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

LETTERS = "abcdefghijklmnopqrstuvwxyz.,?"
SIZES: Json = {
    "vocab_size": 72,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 48,
    "layer_norm_eps": 0.05,
}
# Each case is one text or a pair, and the most tokens to keep. The last one fills every position of xlm_roberta.
CASES: list[tuple[list[str], int | None]] = [
    (["A cat."], None),
    (["Why?", "The cat <pad> sat, and slept."], None),
    (["Who has slept so very long?", "The cat has."], 19),
    (["Who sat?", "The cat sat on the mat, and then it slept for the rest of the long day."], 46),
]


def word_piece() -> tokenizers.Tokenizer:
    names = ["<pad>", "[UNK]", "[CLS]", "[SEP]", "the", "cat", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(names[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def unigram() -> tokenizers.Tokenizer:
    names = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "\u2581cat", "he", *LETTERS]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(name, -1.0) for name in names], unk_id=3))
    tokenizer.add_special_tokens(names[:4])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def as_from_tensorflow(folder: Path) -> None:
    """Gives the tensors the names that the first BERT checkpoints have."""
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(SIZES["max_position_embeddings"])[None]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def run(folder: Path, cases: list[Json], dtype: torch.dtype) -> dict[str, list[torch.Tensor]]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype).eval()
    found: dict[str, list[torch.Tensor]] = {"logits": [], "states": []}
    for case in cases:
        inputs = {"input_ids": torch.tensor([case["ids"]])}
        if case["second_segment"] is not None:
            inputs["token_type_ids"] = (torch.arange(len(case["ids"])) >= case["second_segment"]).long()[None]
        output = model(**inputs, output_hidden_states=True)
        states = output.hidden_states[-1][0].float()
        found["logits"].append(output.logits[0].float())
        found["states"].append(torch.cat([states[0], states[-1], states.mean(0)]))
    return found


def make(name: str, config: transformers.PretrainedConfig, tokenizer: tokenizers.Tokenizer | None) -> None:
    folder = Path(__file__).parent / "encoders" / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    randomize(model)
    for key, tensor in model.state_dict().items():
        if key.endswith("LayerNorm.weight"):
            tensor.normal_(1, 0.2)
    model.to(torch.float32 if name == "bert" else torch.bfloat16).save_pretrained(folder)
    if name == "bert":
        as_from_tensorflow(folder)

    cases: list[Json] = []
    if tokenizer is None:
        rows = [[5, 9, 2], [*range(3, 40)], [7, 0, 8, 4, 0, 0], [*range(70, 50, -1)]]
        cases = [{"ids": ids, "second_segment": None} for ids in rows]
    else:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        for texts, most in CASES:
            tokenizer.enable_truncation(most or 1000)
            encoded = tokenizer.encode(*texts)
            second = encoded.type_ids.index(1) if 1 in encoded.type_ids else None
            cases.append({"texts": texts, "most": most, "ids": encoded.ids, "second_segment": second})
    exact, rounded = run(folder, cases, torch.float32), run(folder, cases, torch.bfloat16)
    for kind, values in exact.items():
        for case, row in zip(cases, values, strict=True):
            case[kind] = [round(value, 5) for value in row.tolist()]
    errors = {kind: (torch.cat(exact[kind]) - torch.cat(rounded[kind])).abs().max().item() for kind in exact}
    (folder / "expected.json").write_text(json.dumps({"bfloat16_errors": errors, "cases": cases}) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    make("bert", transformers.BertConfig(**SIZES, id2label={0: "no", 1: "maybe", 2: "yes"}), word_piece())
    make("xlm_roberta", transformers.XLMRobertaConfig(**SIZES, type_vocab_size=1, num_labels=1), unigram())
    decoder = SHAPE | {"hidden_size": 32, "head_dim": 16, "pad_token_id": 0, "tie_word_embeddings": True}
    make("qwen3_classifier", transformers.Qwen3Config(**decoder), None)
