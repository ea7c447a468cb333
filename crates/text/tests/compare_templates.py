"""Compare Baton's rendering of chat templates with that of transformers, token id for token id.

    cargo build --release -p baton-text --example render_chats
    python crates/text/tests/compare_templates.py target/release/examples/render_chats MODEL_FOLDER TEMPLATE...

Each TEMPLATE is a .jinja file or a folder of them; llama.cpp's source has a collection in models/templates. The
model supplies the tokenizer. A chat that transformers refuses is not compared. Exits with 1 on any difference.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

WEATHER: Json = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'Météo d\'une ville <b>&</b> "plus"',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "城市"},
                "unit": {"type": "string", "description": "Scale", "enum": ["°C", "°F"]},
                "days": {"type": "array", "description": "Offsets", "items": {"type": "integer"}},
                "margin": {"type": "number", "description": "Error", "minimum": 1e-7, "default": 0.5},
            },
            "required": ["city"],
        },
    },
}
SYSTEM: Json = {"role": "system", "content": "Réponds brièvement."}
USER: Json = {"role": "user", "content": " Zürich, 東京 or Київ? 🌦️\n"}
ANSWER: Json = {"role": "assistant", "content": "<think>\nHmm.\n</think>\n\nIt's Zürich. "}
FUNCTION: Json = {"name": "get_weather", "arguments": {"city": "Zürich", "days": [0, 1], "exact": True}}
CALL: Json = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcDEF123", "type": "function", "function": FUNCTION}],
}
RESULT: Json = {"role": "tool", "tool_call_id": "abcDEF123", "name": "get_weather", "content": '{"t": "21 °C"}'}
CHATS: dict[str, Json] = {
    "one message": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "turns": {"messages": [USER, ANSWER, USER]},
    "no thinking": {"messages": [USER], "kwargs": {"enable_thinking": False}},
    "continued": {"messages": [USER, {"role": "assistant", "content": "Well, "}], "continue_final_message": True},
    "tools": {"messages": [SYSTEM, USER], "tools": [WEATHER]},
    "tool result": {"messages": [USER, CALL, RESULT], "tools": [WEATHER]},
}


def as_a_client_sends(chat: Json) -> Json:
    """On the wire, the arguments of a call are JSON text."""
    chat = copy.deepcopy(chat)
    for message in chat["messages"]:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return chat


def reference(tokenizer: Any, template: str, chat: Json) -> str | None:
    continued = chat.get("continue_final_message", False)
    for form in (chat, as_a_client_sends(chat)):
        try:
            return str(
                tokenizer.apply_chat_template(
                    form["messages"],
                    tools=form.get("tools"),
                    chat_template=template,
                    add_generation_prompt=not continued,
                    continue_final_message=continued,
                    tokenize=False,
                    **form.get("kwargs", {}),
                )
            )
        except Exception:  # noqa: BLE001, S112 (a template can raise anything)
            continue
    return None


def difference(expected: str, reply: Json) -> str:
    if "error" in reply:
        return str(reply["error"])
    start = max(len(os.path.commonprefix([expected, reply["text"]])) - 30, 0)
    return f"expected {expected[start : start + 90]!r}, got {reply['text'][start : start + 90]!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("renderer", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("templates", type=Path, nargs="+")
    args = parser.parse_args()
    # AutoTokenizer may swap parts of tokenizer.json for its own: for SmolLM2 it drops the splitting of digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(args.model)
    paths = [file for path in args.templates for file in (sorted(path.glob("*.jinja")) if path.is_dir() else [path])]
    cases = [(path, path.read_text(encoding="utf-8"), name) for path in paths for name in CHATS]
    lines = [json.dumps({**as_a_client_sends(CHATS[name]), "template": template}) for _, template, name in cases]
    replies = subprocess.check_output([args.renderer, args.model], input="\n".join(lines).encode()).splitlines()

    outcomes: Counter[str] = Counter()
    for (path, template, name), line in zip(cases, replies, strict=True):
        expected, reply = reference(tokenizer, template, CHATS[name]), json.loads(line)
        if expected is None:
            outcomes["refused by transformers"] += 1
        elif reply.get("ids") == tokenizer.encode(expected, add_special_tokens=False):
            outcomes["equal"] += 1
        else:
            outcomes["different"] += 1
            print(f"{path.name}, {name}: {difference(expected, reply)}")
    print(f"{len(paths)} templates, {len(cases)} chats: {dict(outcomes)}")
    return int(outcomes["different"] > 0 or outcomes["equal"] == 0)


if __name__ == "__main__":
    sys.exit(main())
