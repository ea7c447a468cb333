#!/usr/bin/env python3
"""Writes a tiny random checkpoint of each entry of families/ into fixtures/, with what transformers computes from it.

    python make.py [NAME ...]      # needs torch, torchvision, transformers, peft, pillow and compressed-tensors

Where transformers lacks a family, independent.py takes its place. Each folder's expected.json holds:
  cases[].tokens         a random prompt, then the greedy continuation in float32; no expert or key wins by a near tie
  cases[].prompt_length
  cases[].logprobs       of tokens[1:], each given those before it
  cases[].embedding      the last prompt token's final hidden state, at unit length
  cases[].adapter        a folder under adapters/, or null
  cases[].image          null, or a picture's or a clip's file, the prompt's text, and the span of tokens that stands for it
  bfloat16               transformers' own error in bfloat16: mean and max over logprobs, and the embeddings' distance
"""

import importlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pictures
import quantize
import torch
import transformers
from fixture import SHAPE, Fixture, Json, byte_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
PROMPT_LENGTHS = (90, 37)
# A token's experts must stay the same in this many trials, with this much relative noise in what the router reads.
TRIALS, NOISE = 64, 0.04
# An index's lowest chosen score must exceed the next by this much of the scores' standard deviation.
INDEX_MARGIN = 0.05
FAMILIES: dict[str, Fixture] = {
    name: fixture
    for file in sorted((Path(__file__).parent / "families").glob("*.py"))
    for name, fixture in importlib.import_module(f"families.{file.stem}").FAMILIES.items()
}


def auto_class(fixture: Fixture) -> Any:
    if fixture.auto_class:
        return fixture.auto_class
    # transformers lists Mistral 4's decoder only among the models that see.
    sees = "vision_config" in fixture.config or fixture.model_type == "mistral4"
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def randomize(model: torch.nn.Module) -> None:
    """Far stronger than the usual initialization, under which attention is flat and every bias is zero."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 0 or not tensor.is_floating_point():
            continue
        if name.endswith("correction_bias"):
            tensor.normal_(0, 0.2)
        elif name.endswith("bias") or "class_embedding" in name:
            tensor.normal_(0, 0.4)
        elif name.endswith("A_log"):
            # A head that forgets at once would leave its state untested.
            tensor.normal_(-2, 0.7)
        elif "norm" in name or "layrnorm" in name or "ln_q" in name:
            tensor.add_(0.2 * torch.randn_like(tensor))
        else:
            inputs = tensor[0].numel() if "patch_embed" in name else tensor.shape[-1]
            tensor.normal_(0, 1.3 / inputs**0.5)


def write_checkpoint(fixture: Fixture, folder: Path) -> None:
    settings = fixture.config if fixture.config.keys() & {"vision_config", "audio_config"} else SHAPE | fixture.config
    config: Any = fixture.config
    if fixture.model_type:
        config = transformers.AutoConfig.for_model(fixture.model_type, **json.loads(json.dumps(settings)))
    model = auto_class(fixture).from_config(config)
    randomize(model)
    if fixture.prepare:
        for name, tensor in model.state_dict().items():
            fixture.prepare(name, tensor)
    model.to(fixture.dtype).save_pretrained(folder, max_shard_size=fixture.shard_size)
    for name, settings in fixture.adapters.items():
        adapted = get_peft_model(load(fixture, folder, torch.float32), LoraConfig(**settings))
        for key, factor in adapted.named_parameters():
            if "lora_" in key:
                factor.normal_(0, 0.12)
        adapted.peft_config["default"].base_model_name_or_path = None
        adapted.save_pretrained(folder / "adapters" / name, save_embedding_layers=False)
        (folder / "adapters" / name / "README.md").unlink()
        edit_json(folder / "adapters" / name / "adapter_config.json", base_model_name_or_path=None)


def edit_json(path: Path, **changes: object) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=2) + "\n")


def in_one_format(
    store: Callable[[torch.Tensor], quantize.Stored], name: str, weight: torch.Tensor
) -> quantize.Stored | None:
    if ".layers." not in name or weight.dim() != 2 or name.endswith((".gate.weight", ".weights_proj.weight")):
        return None
    parts, rounded = store(weight)
    return {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}, rounded


def round_weights(folder: Path, pack: Callable[[str, torch.Tensor], quantize.Stored | None]) -> dict[str, torch.Tensor]:
    """Leaves the rounded weights in the folder, for transformers to read, and returns their quantized form."""
    weights = load_file(folder / "model.safetensors")
    stored: dict[str, torch.Tensor] = {}
    for name, weight in weights.items():
        parts, weights[name] = pack(name, weight) or ({name: weight.clone()}, weight)
        stored |= {name: part.contiguous() for name, part in parts.items()}
    save_file({name: weight.float().contiguous() for name, weight in weights.items()}, folder / "model.safetensors")
    return stored


def write_processor(fixture: Fixture, folder: Path) -> Any:
    markers = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    text = byte_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", *markers])
    template = (
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    if fixture.processor:
        processor = fixture.processor(text, template)
    elif fixture.model_type == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 35}, crop_size={"height": 35, "width": 35})
        processor = transformers.LlavaProcessor(images, text, 7, "default", template, num_additional_image_tokens=1)
    else:
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
        processor = transformers.Idefics3Processor(images, text, image_seq_len=4, chat_template=template)
    processor.save_pretrained(folder)
    return processor


def load(fixture: Fixture, folder: Path, dtype: torch.dtype, adapter: str | None = None) -> Any:
    # Only the eager form of attention applies Gemma 2's soft cap.
    model = auto_class(fixture).from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return (PeftModel.from_pretrained(model, folder / "adapters" / adapter) if adapter else model).eval()


def prompts(fixture: Fixture, folder: Path) -> list[tuple[Json, Json]]:
    """Each case so far, and what the model takes besides its tokens."""
    if fixture.prompts:
        return fixture.prompts(folder)
    if "vision_config" not in fixture.config or fixture.text_only:
        return [
            ({"tokens": torch.randint(SHAPE["vocab_size"], (length,)).tolist(), "adapter": adapter, "image": None}, {})
            for adapter in [None, *fixture.adapters]
            for length in PROMPT_LENGTHS
        ]
    processor, cases = write_processor(fixture, folder), []
    before, after = "Here is a picture: ", " Say what it shows, in a few plain words."
    for seed, (name, size) in enumerate(fixture.pictures.items()):
        pictures.blobs(*size, seed).save(folder / name)
        text = f"{before}<image>{after}"
        inputs = processor(text=text, images=[Image.open(folder / name)], return_tensors="pt")
        tokens = inputs["input_ids"][0].tolist()
        image = {"file": name, "text": text, "start": len(before), "end": len(tokens) - len(after)}
        extra = {key: value for key, value in inputs.items() if key != "input_ids" and "attention_mask" not in key}
        cases.append(({"tokens": tokens, "adapter": None, "image": image}, extra))
    return cases


def run(model: Any, tokens: list[int], extra: Json, **options: bool) -> Any:
    """The tokens may go on past the prompt that `extra` was made for."""
    inputs = {key: value.to(model.dtype) if value.is_floating_point() else value for key, value in extra.items()}
    # A video's times must not be rounded, since positions are made from them.
    inputs |= {key: value for key, value in extra.items() if key == "second_per_grid_ts"}
    for key, value in inputs.items():
        if key.endswith("token_type_ids"):
            inputs[key] = torch.nn.functional.pad(value, (0, len(tokens) - value.shape[1]))
    return model(input_ids=torch.tensor([tokens]), **inputs, **options)


def score(model: Any, tokens: list[int], prompt_length: int, extra: Json) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.tensor([tokens])
    output = run(model, tokens, extra, output_hidden_states=True)
    logprobs = output.logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return logprobs, torch.nn.functional.normalize(output.hidden_states[-1][0, prompt_length - 1].double(), dim=0)


@dataclass
class Results:
    cases: list[Json] = field(default_factory=list)
    errors: list[torch.Tensor] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)

    def add(self, case: Json, exact: Any, rough: Any, extra: Json, first_read: int = 0) -> None:
        logprobs, embedding = score(exact, case["tokens"], case["prompt_length"], extra)
        rough_logprobs, rough_embedding = score(rough, case["tokens"], case["prompt_length"], extra)
        self.errors.append((logprobs - rough_logprobs)[first_read:].abs())
        self.distances.append(float((embedding - rough_embedding).norm()))
        kept = {"logprobs": logprobs[first_read:].round(decimals=5), "embedding": embedding.round(decimals=6)}
        self.cases.append(case | {key: values.tolist() for key, values in kept.items()})

    def write(self, folder: Path, **more: object) -> None:
        error = torch.cat(self.errors)
        bfloat16 = {"mean": float(error.mean()), "max": float(error.max()), "embedding": max(self.distances)}
        header = {"version": 1, "transformers": transformers.__version__, "bfloat16": bfloat16, **more}
        (folder / "expected.json").write_text(json.dumps(header | {"cases": self.cases}, separators=(",", ":")) + "\n")
        print(folder.name, bfloat16, flush=True)


@contextmanager
def index_margins(model: Any) -> Iterator[list[float]]:
    """Gathers how clearly the keys win that each index of sparse attention chooses for the last token."""
    margins: list[float] = []
    source = sys.modules[type(model).__module__]
    select = getattr(source, "select_topk_indices", None)

    def measure(scores: torch.Tensor, top: int, *rest: object, **named: object) -> Any:
        for row in scores[..., -1, :].reshape(-1, scores.shape[-1]):
            if len(row) > top:
                lowest, next_lower = row.topk(top + 1).values[-2:]
                margins.append(float((lowest - next_lower) / row[row.isfinite()].std()))
        return select and select(scores, top, *rest, **named)

    with mock.patch.object(source, "select_topk_indices", measure) if select else nullcontext():
        yield margins


def is_steady(model: Any, tokens: list[int]) -> bool:
    """Whether the last token's experts and keys win clearly. At a near tie, rounding would decide the answer."""
    # DeepSeek-V4's first layers look their experts up by token.
    blocks = [it for it in model.modules() if hasattr(it, "experts") and not getattr(it, "is_hash", False)]
    # Gemma 4 keeps its experts in the layer itself, whose router reads other inputs than they do.
    blocks = [block.router if hasattr(block, "self_attn") else block for block in blocks]
    inputs: dict[Any, torch.Tensor] = {}
    hooks = [block.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0]})) for block in blocks]
    with index_margins(model) as margins:
        model(input_ids=torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    if any(margin < INDEX_MARGIN for margin in margins):
        return False
    chosen: list[torch.Tensor] = []
    for block, rows in inputs.items():
        if not hasattr(block, "experts"):
            noisy = rows[-1] + NOISE * rows[-1].std() * torch.randn(TRIALS, rows.shape[-1])
            chosen.append(block(noisy)[2].sort().values)
            continue
        last = rows[:, -1:]
        hook = block.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1].sort().values))
        block(last + NOISE * last.std() * torch.randn(1, TRIALS, last.shape[-1]))
        hook.remove()
    return all(bool((experts == experts[0]).all()) for experts in chosen)


def continued(model: Any, prompt: list[int], extra: Json, count: int) -> Iterator[list[int]]:
    """The prompt with one greedy token after another."""
    tokens = prompt
    for _ in range(count):
        # The 256 byte tokens come first; a generated placeholder would have no image.
        tokens = [*tokens, int(run(model, tokens, extra).logits[0, -1, :256].argmax())]
        yield tokens


def steady_prompt(model: Any, length: int, generated: int) -> list[int]:
    """A random prompt in which every token is steady, as are those of its greedy answer."""
    tokens: list[int] = []
    has_index = any("Indexer" in type(module).__name__ for module in model.modules())
    while True:
        while len(tokens) < length:
            longer = [*tokens, int(torch.randint(SHAPE["vocab_size"], ()))]
            tokens = longer if is_steady(model, longer) else tokens
        if all(is_steady(model, longer) for longer in continued(model, tokens, {}, generated)):
            return tokens
        # An index's choice depends on all keys, and hardly changes with the last few.
        tokens = tokens[: -int(torch.randint(1, 12, ())) if has_index else -2]


def write_expected(fixture: Fixture, folder: Path) -> None:
    results = Results()
    for case, extra in prompts(fixture, folder):
        exact, rough = (load(fixture, folder, dtype, case["adapter"]) for dtype in (torch.float32, torch.bfloat16))
        prompt = case["tokens"]
        if not case["image"] and any(hasattr(module, "experts") for module in exact.modules()):
            prompt = steady_prompt(exact, len(prompt), fixture.generated)
        *_, tokens = continued(exact, prompt, extra, fixture.generated)
        results.add(case | {"tokens": tokens, "prompt_length": len(prompt)}, exact, rough, extra)
    results.write(folder)


def make(name: str) -> None:
    fixture, folder = FAMILIES[name], FIXTURES / name
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    write_checkpoint(fixture, folder)
    packing = fixture.packing
    if fixture.quantization:
        packing = fixture.quantization[0], partial(in_one_format, fixture.quantization[1])
    stored = round_weights(folder, packing[1]) if packing else {}
    write_expected(fixture, folder)
    if packing:
        save_file(stored, folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config=packing[0])
    (folder / "generation_config.json").unlink(missing_ok=True)
    if fixture.publish:
        fixture.publish(folder)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for chosen in sys.argv[1:] or FAMILIES:
            make(chosen)
