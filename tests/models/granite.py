#!/usr/bin/env python3
"""Records how granite-4.0-350m, under transformers in float32, calls a tool and answers from its result.

    python granite.py      # writes reference/granite-4.0-350m.jsonl

Decoding is greedy. `margin` is the least lead of a chosen token over the next best, which rounding must not undo.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

Json = dict[str, Any]

MODEL = "ibm-granite/granite-4.0-350m"
MOST_TOKENS = 40
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
QUESTION: Json = {"role": "user", "content": "What is the weather in Oslo?"}
CALL: Json = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
RESULT: Json = {"role": "tool", "tool_call_id": "1", "content": "Sunny, 21 degrees"}
CHATS = [[QUESTION], [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, RESULT]]


def record(model: Any, tokenizer: Any, messages: list[Json]) -> Json:
    inputs = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=MOST_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    answer = output.sequences[0, len(prompt) :].tolist()
    best = torch.cat(output.logits).topk(2).values
    return {
        "messages": messages,
        "tools": TOOLS,
        "prompt_ids": prompt,
        "output_ids": answer,
        "text": tokenizer.decode(answer, skip_special_tokens=True),
        "margin": round((best[:, 0] - best[:, 1]).min().item(), 3),
    }


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    lines = [json.dumps(record(model, tokenizer, messages)) + "\n" for messages in CHATS]
    (Path(__file__).parent / "reference/granite-4.0-350m.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    with torch.no_grad():
        main()
