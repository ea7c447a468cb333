"""Streams one greedy chat over and over until a file appears, and fails if any answer fails or differs.

Usage: load.py URL KEY STOP_FILE
"""

import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLIENTS = 3
MOST_SECONDS = 900
QUESTION = "Describe the water cycle, step by step, for a child who has never seen rain."


def chat(url: str, key: str, salt: str) -> str:
    body = {
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": 48,
        "temperature": 0,
        "stream": True,
        "cache_salt": salt,
    }
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    text = ""
    with urllib.request.urlopen(request, timeout=120) as reply:
        for line in reply:
            if line.strip() == b"data: [DONE]":
                return text
            if line.startswith(b"data:"):
                event = json.loads(line[5:])
                if "error" in event:
                    raise RuntimeError(event["error"])
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    raise RuntimeError("the stream ended early")


def main(url: str, key: str, stop_file: str) -> None:
    expected = chat(url, key, "first")
    deadline = time.monotonic() + MOST_SECONDS

    def client(number: int) -> int:
        count = 0
        while not Path(stop_file).exists():
            if time.monotonic() > deadline:
                raise TimeoutError("nobody stopped the load")
            # A new salt each time, so that every request moves pages.
            answer = chat(url, key, f"{number}-{count}")
            if answer != expected:
                raise RuntimeError(f"got {answer!r}, not {expected!r}")
            count += 1
        return count

    with ThreadPoolExecutor(CLIENTS) as clients:
        print(f"{sum(clients.map(client, range(CLIENTS)))} answers, all equal to {expected!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
