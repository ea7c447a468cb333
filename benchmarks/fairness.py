"""Fair shares on a real cluster: what saturated keys get, and how long a quiet key waits for its first token.

    python benchmarks/fairness.py BATON MODEL [--seconds N]

It runs one worker that does both jobs, then a prefill and a decode worker, and exits with 1 if either misses a target.
"""

import argparse
import contextlib
import json
import random
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from processes import MODEL_NAME, OPENER, Server, free_port, spawn

LAYOUTS: dict[str, list[object]] = {
    "single": ["--prefill", 0, "--decode", 0, "--both", 1],
    "split": ["--prefill", 1, "--decode", 1, "--threads", 1, "--disaggregate", "always"],
}
SLOTS = 16
CHUNK = 512
CLIENTS = 150
QUIET_PROMPT = 64
QUIET_PAUSE_S = 2.0
SHARE_TOLERANCE = 0.1


@dataclass
class Key:
    name: str
    weight: float
    prompt_tokens: int
    max_tokens: int
    # When tokens were served, and how many. A prompt counts at its first token.
    served: list[tuple[float, int]] = field(default_factory=list)

    @property
    def secret(self) -> str:
        return f"benchmark-key-of-{self.name}"

    def tokens(self, server: Server) -> Iterator[None]:
        """Sends a prompt that no cache holds, and yields for each token of the answer."""
        prompt = [random.randrange(20, 250) for _ in range(self.prompt_tokens)]
        # With logprobs there is an event even for a token that completes no character.
        options = {"max_tokens": self.max_tokens, "ignore_eos": True, "stream": True, "logprobs": 0}
        body = json.dumps({"model": MODEL_NAME, "prompt": prompt} | options).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.secret}"}
        with OPENER.open(urllib.request.Request(f"{server.url}/v1/completions", body, headers), timeout=300) as reply:
            for event in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
                if "error" in event:
                    raise OSError(event["error"])
                yield from (None for _ in (event["choices"][0]["logprobs"] or {"tokens": []})["tokens"])

    def first_token_s(self, server: Server) -> float:
        start = time.perf_counter()
        times = [time.perf_counter() for _ in self.tokens(server)]
        return times[0] - start

    def keep_asking(self, server: Server, over: threading.Event) -> None:
        try:
            while not over.is_set():
                for index, _ in enumerate(self.tokens(server)):
                    self.served.append((time.perf_counter(), 1 if index else 1 + self.prompt_tokens))
        except Exception:
            # The run ends by stopping the server, which breaks the open requests.
            if not over.is_set():
                raise


@contextlib.contextmanager
def cluster(command: list[object], keys: list[Key]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        file, port = Path(folder) / "keys.json", free_port()
        file.write_text(json.dumps([{"name": key.name, "key": key.secret, "weight": key.weight} for key in keys]))
        listen = ["--host", "127.0.0.1", "--port", port, "--grpc-port", free_port()]
        with spawn([*command, *listen, "--keys", file]) as process:
            server, deadline = Server(process, port), time.monotonic() + 300
            while True:
                with contextlib.suppress(OSError):
                    server.open("/ready").close()
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the server did not start")
                time.sleep(0.1)
            try:
                yield server
            finally:
                # A drain would first finish the streams, which nobody wants.
                process.kill()


def measure(command: list[object], seconds: float) -> bool:
    busy = [Key("heavy", 3, prompt_tokens=32, max_tokens=16), Key("light", 1, prompt_tokens=64, max_tokens=4)]
    quiet, over = Key("quiet", 1, QUIET_PROMPT, max_tokens=2), threading.Event()
    with ThreadPoolExecutor(CLIENTS * len(busy)) as threads, cluster(command, [*busy, quiet]) as server:
        idle = statistics.median(quiet.first_token_s(server) for _ in range(5))
        chunk = statistics.median(Key(quiet.name, 1, CHUNK, max_tokens=1).first_token_s(server) for _ in range(3))
        try:
            clients = [threads.submit(key.keep_asking, server, over) for _ in range(CLIENTS) for key in busy]
            time.sleep(seconds / 10)
            start, waits = time.perf_counter(), list[float]()
            while time.perf_counter() < start + seconds:
                waits.append(quiet.first_token_s(server))
                time.sleep(QUIET_PAUSE_S * random.uniform(0.5, 1.5))
        finally:
            over.set()
    for client in clients:
        client.result()

    served = [sum(tokens for at, tokens in key.served if at >= start) for key in busy]
    fair = sum(served) / sum(key.weight for key in busy)
    errors = [tokens / (fair * key.weight) - 1 for key, tokens in zip(busy, served, strict=True)]
    for key, tokens, error in zip(busy, served, errors, strict=True):
        print(f"  {key.name}, weight {key.weight}: {tokens} tokens, {error:+.1%} from its share")
    bound = 2 * idle + chunk
    print(f"  quiet, {len(waits)} requests: TTFT median {statistics.median(waits):.3f} s, worst {max(waits):.3f} s")
    print(f"  bound {bound:.3f} s, from {idle:.3f} s when idle and {chunk:.3f} s for a chunk")
    return max(map(abs, errors)) <= SHARE_TOLERANCE and max(waits) <= bound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baton", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=35, help="how long each layout is measured")
    args = parser.parse_args()
    serve = [args.baton, "serve", args.model, "--served-model-name", MODEL_NAME]
    limits = ["--max-running", SLOTS, "--max-prefill-tokens", CHUNK]
    missed = []
    for name, layout in LAYOUTS.items():
        print(f"{name}:", flush=True)
        if not measure([*serve, *layout, *limits], args.seconds):
            missed.append(name)
    print(f"missed a target: {', '.join(missed)}" if missed else "both targets are met")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
