#!/usr/bin/env python3
"""Baton's router beside sglang-router's cache-aware policy, before the same stand-in engines, on a Mooncake trace.

`baton bench` replays the trace as text. Each router gets fresh engines, whose caches together hold a quarter of the
trace's distinct tokens. The engines count the hits, and only the router's own processes count for processor time.
With --haproxy, a relay that copies bytes and reads none shows what the sockets alone cost.
The exit status is 1 if Baton misses a target.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import MODEL_NAME, START_SECONDS, Server, free_port, spawn
from setups import listening

ENGINES = 4
TRACE_BLOCK_TOKENS = 512
# An engine's speed before --speedup. At this speed the conversation trace's prompts keep each busy half of the time.
STEP_MS = 20
PREFILL_TOKEN_US = 50
MOST_TIME = 0.6
RELAY = "TCP relay"


@dataclass
class Result:
    hit_rate: float
    cpu_us_a_token: float
    # The most prompt tokens that one engine computed, over the mean.
    imbalance: float


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("trace", type=Path, help="a trace in Mooncake's format, with one request on each line")
    add("--baton", type=Path, default=Path("target/release/baton"), help="baton-drill must be in the same folder")
    add("--sglang-python", type=Path, required=True, help="a Python that has sglang-router")
    add("--haproxy", type=Path, help="also measure this haproxy, as a TCP relay")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--requests", type=int, default=2000, help="replay only the first so many")
    add("--speedup", type=float, default=10, help="for the trace and the engines alike")
    add("--block-tokens", type=int, default=TRACE_BLOCK_TOKENS, help="below 512, prompts and answers shrink")
    add("--router-flags", default="", help="further flags for Baton's router")
    return parser.parse_args()


@contextlib.contextmanager
def engine(args: argparse.Namespace, folder: Path, kv_tokens: int, has_events: bool) -> Iterator[Server]:
    pace = TRACE_BLOCK_TOKENS / args.block_tokens / args.speedup
    port = free_port()
    command: list[object] = [args.baton.with_name("baton-drill"), "engine", "--kind", "sglang", "--incremental"]
    command += ["--port", port, "--model", MODEL_NAME, "--tokenizer", folder, "--kv-tokens", kv_tokens]
    command += ["--step-ms", STEP_MS * pace, "--prefill-token-us", PREFILL_TOKEN_US * pace]
    with spawn(command + ([] if has_events else ["--no-events"])) as process:
        server, deadline = Server(process, port), time.monotonic() + START_SECONDS
        while not server.is_listening():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("an engine did not start")
            time.sleep(0.02)
        yield server


def router_command(args: argparse.Namespace, name: str, folder: Path, urls: list[str]) -> list[object]:
    if name == "Baton":
        flags = ["--engines", ",".join(urls), "--tokenizer", folder, "--grpc-port", 0, "--log-level", "warn"]
        return [args.baton, "router", *flags, *args.router_flags.split()]
    command: list[object] = [args.sglang_python, "-m", "sglang_router.launch_router", "--policy", "cache_aware"]
    command += ["--worker-urls", *urls, "--log-level", "warn", "--worker-startup-check-interval", 1]
    return [*command, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]


def wait_for_engines(name: str, router: Server) -> None:
    deadline = time.monotonic() + START_SECONDS
    while len(router.call("/v1/cluster" if name == "Baton" else "/workers")["workers"]) < ENGINES:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{name} did not find every engine")
        time.sleep(0.05)


@contextlib.contextmanager
def relay(haproxy: Path, engines: list[Server]) -> Iterator[Server]:
    port = free_port()
    lines = ["global", "maxconn 400", "listen relay", "mode tcp", f"bind 127.0.0.1:{port}", "balance leastconn"]
    lines += [f"timeout {side} 60s" for side in ("connect", "client", "server")]
    lines += [f"server engine{it.port} 127.0.0.1:{it.port}" for it in engines]
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "haproxy.cfg")
        config.write_text("\n".join(lines) + "\n")
        with spawn([haproxy, "-db", "-f", config]) as process:
            server = Server(process, port)
            server.wait("/health")
            yield server


def measure(args: argparse.Namespace, name: str, folder: Path, kv_tokens: int, requests: int) -> Result:
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(engine(args, folder, kv_tokens, name == "Baton")) for _ in range(ENGINES)]
        if name == RELAY:
            router = stack.enter_context(relay(args.haproxy, engines))
        else:
            command = router_command(args, name, folder, [it.url for it in engines])
            router = stack.enter_context(listening(command, "/health", {"HF_HUB_OFFLINE": "1"}))
            wait_for_engines(name, router)
        bench = [args.baton, "bench", router.url, "--model", MODEL_NAME, "--trace", args.trace, "--reuse-prompts"]
        bench += ["--requests", requests, "--speedup", args.speedup, "--block-tokens", args.block_tokens]
        before = router.cpu_seconds()
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch, "report.json")
            subprocess.run([str(word) for word in [*bench, "--label", name, "--output", report]], check=True)
            seconds = router.cpu_seconds() - before
            if failures := json.loads(report.read_text())["errors"]:
                raise RuntimeError(f"requests failed behind {name}: {failures}")
        totals = [it.call("/stand_in") for it in engines]

    def total(key: str) -> int:
        return sum(int(it[key]) for it in totals)

    return Result(
        hit_rate=total("cached_tokens") / total("prompt_tokens"),
        cpu_us_a_token=1e6 * seconds / total("generated_tokens"),
        imbalance=max(it["computed_tokens"] for it in totals) * ENGINES / total("computed_tokens"),
    )


def main() -> int:
    args = read_arguments()
    records = [json.loads(line) for line in args.trace.read_text("utf-8-sig").splitlines() if line.strip()]
    records = records[: args.requests]
    distinct = len({block for record in records for block in record["hash_ids"]}) * args.block_tokens
    folder = Path(args.tokenizer)
    if not folder.is_dir():
        folder = Path(subprocess.check_output([args.baton, "download", args.tokenizer], text=True).strip())
    # An engine must hold the longest request, however short the trace is.
    longest = max(record["input_length"] + record["output_length"] for record in records)
    kv_tokens = max(distinct // 4 // ENGINES, 2 * longest * args.block_tokens // TRACE_BLOCK_TOKENS)
    names = ["Baton", "sglang-router"] + ([RELAY] if args.haproxy else [])
    results = {name: measure(args, name, folder, kv_tokens, len(records)) for name in names}

    print(
        "\n| Router | Prompt tokens cached | Processor time a token | Busiest engine over the mean |\n|---|---|---|---|"
    )
    for name, result in results.items():
        print(f"| {name} | {result.hit_rate:.2%} | {result.cpu_us_a_token:.1f} µs | {result.imbalance:.2f} |")
    ours, theirs = results["Baton"], results["sglang-router"]
    hits, cost = ours.hit_rate / theirs.hit_rate, ours.cpu_us_a_token / theirs.cpu_us_a_token
    print(f"\nHits: {hits:.3f} times sglang-router's; the target is at least 1")
    print(f"Processor time: {cost:.2f} times sglang-router's; the target is at most {MOST_TIME}")
    return int(hits < 1 or cost > MOST_TIME)


if __name__ == "__main__":
    sys.exit(main())
