"""Measurements of a running server. Loads go through `baton bench`; small differences are measured in pairs."""

import json
import math
import os
import random
import signal
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from processes import MODEL_NAME, Json, Server, age_s, free_port, spawn
from setups import BATON_FLAGS, SINGLE, SPLIT, Lab

PROSE = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
# After a space, each is one token.
WORDS = ["the", "of", "and", "to", "in", "is", "for", "with", "water", "house", "river", "light", "small", "people"]
STORY = "Once upon a time, in a village by the sea,"
PASSAGE = (
    "The ferry left Oban at seven with nineteen passengers, a crate of hens and the week's post. Past Lismore the wind "
    "backed to the south, and the mate went round lashing down whatever could slide. A surveyor named Ruth Calder spent "
    "the crossing in the saloon, checking columns of tide readings against a chart that her predecessor had drawn in "
    "violet ink. Two of his soundings could not both be right. By Craignure she had decided which one to trust, and by "
    "noon she had hired a boy with a rowing boat to find out whether she had chosen well."
)
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
SCHEMAS: dict[str, Json] = {
    "string": {"type": "object", "properties": {"story": {"type": "string", "minLength": 900}}, "required": ["story"]},
    "records": {
        "type": "array",
        "minItems": 50,
        "items": PERSON | {"required": ["name", "age"], "additionalProperties": False},
    },
}


def words(count: int) -> str:
    return "".join(" " + word for word in random.choices(WORDS, k=count))


def bench(lab: Lab, server: Server, flags: str) -> Json:
    command = [str(lab.baton), "bench", server.url, "--model", MODEL_NAME, "--json", *flags.split()]
    report: Json = json.loads(subprocess.check_output(command))
    if report["failed"]:
        raise RuntimeError(f"requests failed: {report['errors']}")
    return report


def paired(rounds: int, measure: Callable[[], float], baseline: Callable[[], float]) -> Json:
    """Takes turns, so that a drift in the machine's speed falls on both alike."""
    measure(), baseline()
    pairs = [(measure(), baseline()) if turn % 2 else (baseline(), measure())[::-1] for turn in range(rounds)]
    return {
        "value": statistics.median(value for value, _ in pairs),
        "baseline": statistics.median(base for _, base in pairs),
        "ratio": statistics.median(value / base for value, base in pairs),
    }


def prefill(lab: Lab, server: Server, tokens: int = 512, requests: int = 7) -> Json:
    report = bench(lab, server, f"--prompt-tokens {tokens} --output-tokens 1 --requests {requests}")
    return {"tokens_per_s": report["prompt_tokens"] / requests / report["first_token_ms"]["p50"] * 1000}


def long_prefill(lab: Lab, server: Server) -> Json:
    return prefill(lab, server, tokens=4096, requests=2)


def stream_rate(report: Json) -> float:
    gaps = report["token_gap_ms"]
    return float((report["output_tokens"] - report["completed"]) / (gaps["mean"] * gaps["count"]) * 1000)


def decode(lab: Lab, server: Server) -> Json:
    """The context is 128 tokens on average."""
    return {"tokens_per_s": stream_rate(bench(lab, server, "--prompt-tokens 80 --output-tokens 96 --requests 3"))}


def long_context(lab: Lab, server: Server) -> Json:
    report = bench(lab, server, "--prompt-tokens 4096 --output-tokens 64 --requests 1")
    prefill_per_s = report["prompt_tokens"] / report["first_token_ms"]["p50"] * 1000
    return {"prefill_per_s": prefill_per_s, "tokens_per_s": stream_rate(report)}


def batch_decode(lab: Lab, server: Server) -> Json:
    report = bench(lab, server, "--prompt-tokens 8 --output-tokens 64 --requests 32 --concurrency 32")
    return {"tokens_per_s": report["output_tokens_per_s"]}


def mixed(lab: Lab, server: Server) -> Json:
    return bench(lab, server, f"--load mixed --duration-seconds {lab.mixed_seconds} --rate {lab.mixed_rate}")


def idle(_: Lab, server: Server) -> Json:
    time.sleep(1)
    before, seconds = server.cpu_seconds(), 3
    time.sleep(seconds)
    share = (server.cpu_seconds() - before) / seconds
    return {"first_token_s": server.first_token_s, "cpu_percent": 100 * share, "pss_mb": server.pss_mb()}


def handoff(lab: Lab, split: Server) -> Json:
    with lab.serve(*BATON_FLAGS["baton-1t"]) as single:
        return paired(9, *(lambda s=s: s.stream(words(1024), 2).first_token_ms for s in (split, single)))


def decode_rate(server: Server, prompt: str = STORY, **options: object) -> Callable[[], float]:
    return lambda: server.stream(prompt, 64, **options).tokens_per_s


def beside_one_worker(lab: Lab, pair: Server) -> Json:
    with lab.serve(*SINGLE) as single:
        servers = (pair, single)
        prompt = paired(7, *(lambda s=s: s.stream(words(512), 2).first_token_ms for s in servers))
        stream = paired(7, *(lambda s=s: 1000 / s.stream(words(96), 64).tokens_per_s for s in servers))
    return {"prompt": prompt, "stream": stream}


def memory(lab: Lab) -> Json:
    """The servers run one after the other, or they would share their weights."""
    figures: Json = {}
    for name, flags in (("pair_mb", []), ("single_mb", SINGLE)):
        with lab.serve(*flags) as server:
            server.stream(words(512), 64)
            figures[name] = server.pss_mb()
    return figures


def beside_int8(lab: Lab, native: Server) -> Json:
    with lab.serve("--quantize", "int8") as int8:
        servers = (int8, native)
        return {
            "prefill": paired(7, *(lambda s=s: 512_000 / s.stream(words(512), 1).first_token_ms for s in servers)),
            "stream": paired(7, *(decode_rate(server, words(96)) for server in servers)),
        }


def restart(lab: Lab) -> Json:
    """From the start of a lone worker's process until the router can use it, the first time and after a kill."""

    def ready_ms(server: Server, dead: int | None) -> tuple[float, int]:
        while not (pids := [it["pid"] for it in server.call("/v1/cluster")["workers"] if it["pid"] != dead]):
            time.sleep(0.005)
        return 1000 * age_s(pids[0]), pids[0]

    port = free_port()
    ports = ["--host", "127.0.0.1", "--port", port, "--grpc-port", free_port()]
    with spawn([lab.baton, "serve", lab.model, *ports, *SINGLE]) as process:
        server = Server(process, port)
        while process.poll() is None and not server.is_listening():
            time.sleep(0.005)
        cold_ms, pid = ready_ms(server, None)
        os.kill(pid, signal.SIGKILL)
        return {"cold_ms": cold_ms, "warm_ms": ready_ms(server, pid)[0]}


def sampling(_: Lab, server: Server) -> Json:
    return paired(5, decode_rate(server, temperature=1, top_p=0.95, logprobs=5), decode_rate(server))


def grammar(_: Lab, server: Server) -> Json:
    def constrained(schema: Json) -> Callable[[], float]:
        return decode_rate(server, structured_outputs={"json": schema})

    return {name: paired(5, constrained(schema), decode_rate(server)) for name, schema in SCHEMAS.items()}


def speculation(lab: Lab, server: Server) -> Json:
    copying = f"Text:\n{PASSAGE}\n\nThe same text, copied exactly:\n{PASSAGE[:40]}"
    # Sampled, because a small model's greedy text soon repeats itself, which is copying again.
    tasks: dict[str, Json] = {"copy": {"prompt": copying}, "story": {"temperature": 1, "seed": 1}}
    with lab.serve(*BATON_FLAGS["baton-2t"]) as plain:
        return {
            name: paired(5, decode_rate(server, **task), decode_rate(plain, **task)) for name, task in tasks.items()
        }


def perplexity(_: Lab, server: Server) -> Json:
    body = {"prompt": PROSE + " " + PASSAGE, "max_tokens": 1, "echo": True, "logprobs": 0}
    logprobs = server.call("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:-1]
    return {"value": math.exp(-statistics.mean(logprobs))}


def repeated_prompt(_: Lab, server: Server) -> Json:
    def send(prompt: str) -> tuple[float, int]:
        def received() -> int:
            return sum(worker["transfer"]["bytes_received"] for worker in server.call("/v1/cluster")["workers"])

        before = received()
        return server.stream(prompt, 2).first_token_ms, received() - before

    prompt = words(2000)
    cold_ms, cold_bytes = send(prompt)
    warm_ms, warm_bytes = sorted(send(prompt) for _ in range(3))[1]
    return {"cold_ms": cold_ms, "warm_ms": warm_ms, "moved_percent": 100 * warm_bytes / cold_bytes}


def from_disk(lab: Lab) -> Json:
    prompt, figures = words(2000), {}
    for name in ("cold_ms", "warm_ms"):
        with lab.serve(*SPLIT, "--cache-dir", lab.scratch / "pages") as server:
            figures[name] = server.stream(prompt, 2).first_token_ms
    return figures


def roofline(lab: Lab, threads: int) -> Json:
    return dict(json.loads(subprocess.check_output([lab.tool("roofline"), "--threads", str(threads)])))


def transfer(lab: Lab) -> Json:
    return {row["path"]: row for row in json.loads(subprocess.check_output([lab.tool("transfer"), "--json"]))}
