"""The generated models in transformers: their answers, and their speed."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from .run import Run
from .timing import device, graph_seconds, random, seconds

# The last tokens of a sequence, which Baton runs one at a time.
DECODED = 3


def load(run: Run, folder: Path, dtype: torch.dtype, attention: str) -> Any:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    # Only the parameters are converted, so the rotary frequencies stay in float32.
    return model.to(device(run)).eval()


def tokens(run: Run, streams: int, length: int) -> torch.Tensor:
    return torch.randint(run.sizes.model.vocab, (streams, length)).to(device(run))


def score(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's logprob, and the direction of the prompt's last hidden state."""
    output = model(input_ids=ids, output_hidden_states=True)
    logprobs = output.logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return logprobs, torch.nn.functional.normalize(output.hidden_states[-1][0, -DECODED - 1].double(), dim=0)


@torch.no_grad()
def write_expected(run: Run, folder: Path) -> None:
    """Makes the model a fixture: the float32 answers, and how far transformers' own bfloat16 is from them."""
    torch.manual_seed(0)
    exact, rough = (load(run, folder, dtype, "eager") for dtype in (torch.float32, torch.bfloat16))
    cases, errors, distances = [], [], []
    for length in run.sizes.sequences:
        ids = tokens(run, 1, length)
        (logprobs, embedding), (rough_logprobs, rough_embedding) = score(exact, ids), score(rough, ids)
        errors += (logprobs - rough_logprobs).abs().tolist()
        distances.append(float((embedding - rough_embedding).norm()))
        answers = {"logprobs": logprobs.tolist(), "embedding": embedding.tolist()}
        cases.append({"tokens": ids[0].tolist(), "prompt_length": length - DECODED} | answers)
    bfloat16 = {"mean": sum(errors) / len(errors), "max": max(errors), "embedding": max(distances)}
    (folder / "expected.json").write_text(json.dumps({"bfloat16": bfloat16, "cases": cases}))


def prefill(run: Run, model: Any) -> Callable[[], object]:
    ids = tokens(run, 1, run.sizes.prefill)
    return lambda: model(input_ids=ids, use_cache=True, logits_to_keep=1).logits.argmax(-1)


def decode(run: Run, model: Any, streams: int) -> Callable[[], object]:
    shape, context = run.sizes.model, run.sizes.context
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    for layer in range(shape.layers):
        keys, values = (random(run, streams, shape.kv_heads, context, shape.head_dim) for _ in range(2))
        cache.update(keys, values, layer)
    ids = tokens(run, streams, 1)

    def step() -> torch.Tensor:
        # Every step computes the last position again.
        for layer in cache.layers:
            layer.cumulative_length.fill_(context - 1)
        return model(input_ids=ids, past_key_values=cache, use_cache=True).logits.argmax(-1)

    return step


@torch.no_grad()
def time_steps(run: Run, folder: Path) -> None:
    model = load(run, folder, torch.bfloat16, "sdpa")
    loads = [("prefill step", 1, partial(prefill, run, model))]
    loads += [("decode step", streams, partial(decode, run, model, streams)) for streams in run.sizes.streams]
    # A capture that fails can spoil the context, so all eager times come first.
    for mode, timer in (("eager", seconds), ("graph", graph_seconds)):
        for check, streams, prepare in loads:
            about = {"by": "transformers", "version": transformers.__version__, "mode": mode, "streams": streams}
            with run.attempt(check, **about):
                run.measured(check, seconds=timer(run, prepare()), **about)
