#!/usr/bin/env python3
"""Writes smollm2-135m.jsonl: greedy outputs of transformers in float32.

One JSON object a line:
  name, model, revision, versions
  messages | prompt   a chat for the model's template, or raw text
  prompt_ids          no BOS is added; special-token text is parsed as special tokens
  output_ids          at most 32; if it stopped, the last id is EOS
  output_text         without special tokens; may end in U+FFFD
  finish_reason       "stop" | "length"
  logprobs[i]         natural-log probability of output_ids[i], over the raw logits
  top_logprobs[i]     five [id, logprob], best first
  min_margin          least gap between the best and second logprob over all steps
  prompt_logprobs     null from 200 tokens up; else [null, log p(id[1] | id[:1]), ...]
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 32
SCORED_PROMPT_LIMIT = 200
Case = dict[str, Any]


def chat(name: str, *turns: str, system: str | None = None, length: int | None = None) -> Case:
    """Turns alternate between user and assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return {"name": name, "messages": messages, "length": length}


def raw(name: str, prompt: str, length: int | None = None) -> Case:
    return {"name": name, "prompt": prompt, "length": length}


def journal(seed: int, days: int) -> str:
    """Long text that does not repeat itself, the same on every run."""
    generator = random.Random(seed)

    def pick(choices: str) -> str:
        words = choices.split("|")
        return words[int(generator.random() * len(words))]

    return " ".join(
        f"On day {day}, {pick('Mira|Tomas|the cook|old Henrik|Aiko|the surveyor|Dele|our pilot')} "
        f"{pick('repaired|counted|lost|painted|traded|found|weighed|sketched')} "
        f"{pick('two|three|five|seven|a dozen|forty')} "
        f"{pick('lanterns|ropes|maps|barrels|oars|blankets|compasses|nets')} "
        f"{pick('near the harbour|under the bridge|at the north camp|beside the mill|on the ice|in the market')}"
        + pick(
            ".|, although it rained until noon.| before the wind turned east.|; nobody complained."
            "| while the others slept."
        )
        for day in range(1, days + 1)
    )


CASES = [
    raw("raw_one_token", "The", 1),
    raw(
        "raw_len15",
        "Rivers carry sand and silt down from the mountains, and where they meet the sea they slow down and<CUT>",
        15,
    ),
    raw(
        "raw_len16",
        "To bake a simple loaf of bread you need flour, water, salt and yeast. First, mix the flour<CUT>",
        16,
    ),
    raw(
        "raw_len17",
        "Once upon a time, in a village at the edge of a great forest, there lived a clockmaker who never<CUT>",
        17,
    ),
    raw(
        "raw_python",
        "def merge_sorted(a: list[int], b: list[int]) -> list[int]:\n"
        '    """Merge two sorted lists."""\n    out = []\n    i = j = 0\n',
    ),
    chat("chat_short_eos", "What is the capital of France?"),
    chat("chat_emoji", "Reply to this with the same emoji: 🎉🎂🥳 Happy birthday! 👩\u200d👩\u200d👧 🇯🇵"),
    raw("raw_chinese", "今天天气很好\uff0c我们一起去公园散步。公园里有很多"),
    chat(
        "chat_multi_turn_french",
        "Bonjour, je m'appelle Élodie.",
        "Bonjour Élodie ! Comment puis-je vous aider ?",
        "Où se trouve la tour Eiffel ?",
        system="Tu es un guide touristique. Réponds en français.",
    ),
    chat("chat_len128", journal(1, 12) + "<CUT>\n\nSummarise this journal.", length=128),
    raw("raw_len513", journal(2, 40) + "<CUT>", 513),
    chat(
        "chat_len1500",
        f"The password of the storeroom is 'blue heron'. {journal(3, 100)}"
        "<CUT>\n\nWhat is the password of the storeroom, and who appears in the journal?",
        length=1500,
    ),
]


def encode(tokenizer: Any, case: Case) -> list[int]:
    if "prompt" in case:
        return list(tokenizer(case["prompt"])["input_ids"])
    text = tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True, tokenize=False)
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def fit(tokenizer: Any, case: Case) -> list[int]:
    """Shortens the text before <CUT> until the whole prompt has the case's length."""
    length = case.pop("length")
    if "prompt" in case:
        holder, key = case, "prompt"
    else:
        holder, key = next(message for message in case["messages"] if message["role"] == "user"), "content"
    if "<CUT>" in holder[key]:
        head, tail = holder[key].split("<CUT>")
        ends = [end for _, end in tokenizer(head, return_offsets_mapping=True)["offset_mapping"]]
        for end in reversed(ends[: length + 1]):
            holder[key] = head[:end] + tail
            if len(encode(tokenizer, case)) == length:
                break
    ids = encode(tokenizer, case)
    assert length in (None, len(ids)), (case["name"], len(ids))
    return ids


def continue_greedily(model: Any, tokenizer: Any, ids: list[int]) -> Case:
    is_scored = len(ids) < SCORED_PROMPT_LIMIT
    step = model(torch.tensor([ids]), use_cache=True, logits_to_keep=0 if is_scored else 1)
    prompt_logprobs = None
    if is_scored:
        rows = step.logits[0].double().log_softmax(-1)
        prompt_logprobs = [None, *(round(rows[at - 1, ids[at]].item(), 6) for at in range(1, len(ids)))]
    output: list[int] = []
    tops = []
    while True:
        values, best = step.logits[0, -1].double().log_softmax(-1).topk(5)
        tops.append([[token, round(value, 6)] for token, value in zip(best.tolist(), values.tolist(), strict=True)])
        output.append(tops[-1][0][0])
        if output[-1] == tokenizer.eos_token_id or len(output) == STEPS:
            break
        step = model(torch.tensor([output[-1:]]), past_key_values=step.past_key_values, use_cache=True)
    return {
        "prompt_ids": ids,
        "output_ids": output,
        "output_text": tokenizer.decode(output, skip_special_tokens=True),
        "finish_reason": "stop" if output[-1] == tokenizer.eos_token_id else "length",
        "logprobs": [top[0][1] for top in tops],
        "top_logprobs": tops,
        "min_margin": round(min(top[0][1] - top[1][1] for top in tops), 6),
        "prompt_logprobs": prompt_logprobs,
    }


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    source = {
        "model": MODEL,
        "revision": Path(str(transformers.utils.cached_file(MODEL, "config.json"))).parent.name,
        "versions": {"transformers": transformers.__version__, "torch": torch.__version__},
    }
    with open(Path(__file__).parent / "smollm2-135m.jsonl", "w", encoding="utf-8") as file:
        for case in CASES:
            results = continue_greedily(model.eval(), tokenizer, fit(tokenizer, case))
            file.write(json.dumps(case | source | results, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
