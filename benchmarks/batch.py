"""`baton batch`: its peak memory as the input grows, and its throughput beside `baton bench` on the same load.

    python benchmarks/batch.py memory BATON [--lines N]
    python benchmarks/batch.py throughput BATON MODEL [--requests N] [--slots N] [--rounds N]

Each exits with 1 if it misses its target.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from processes import MODEL_NAME, Json, Server, free_port, spawn

# Peak memory may grow by this much when the input grows tenfold.
MEMORY_TOLERANCE = 0.25
THROUGHPUT_TOLERANCE = 0.1
# As in `baton bench`, each is one token after a space.
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with", "be", "by", "on", "not"]
ANSWER = b'{"choices":[{"text":" ok","finish_reason":"length"}],"usage":{"prompt_tokens":1,"completion_tokens":1}}'
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(ANSWER), ANSWER)


class InstantServer(asyncio.Protocol):
    """Answers each request at once. It relies on the client to wait for one reply before its next request."""

    unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head)
        if ended and len(body) >= (int(length[1]) if length else 0):
            self.unread = b""
            self.transport.write(REPLY)


def start_instant_server() -> str:
    loop, port = asyncio.new_event_loop(), free_port()
    loop.run_until_complete(loop.create_server(InstantServer, "127.0.0.1", port, backlog=1024))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{port}"


def write_input(folder: Path, bodies: Iterable[Json]) -> None:
    with (folder / "in.jsonl").open("w") as file:
        for index, body in enumerate(bodies):
            request = {"custom_id": f"request-{index}", "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(request), file=file)


def run_batch(baton: Path, folder: Path, url: str) -> tuple[float, float]:
    """Returns the seconds from its start to its exit, and its peak resident memory in MB."""
    command = [baton, "batch", folder / "in.jsonl", "-o", folder / "out.jsonl", "--url", url]
    start, peak_kb = time.perf_counter(), 0
    with spawn(command) as process:
        # The peak that `wait4` reports would count this program's memory, which the child has until it executes.
        while os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kb = int(found[1])
            time.sleep(0.02)
        if process.wait() != 0:
            raise RuntimeError("the run failed")
    return time.perf_counter() - start, peak_kb * 1024 / 1e6


def answers(folder: Path, count: int) -> Iterator[Json]:
    """The reply to each line, all of which must have succeeded once."""
    seen = set()
    with (folder / "out.jsonl").open() as file:
        for result in map(json.loads, file):
            if result["error"] or result["custom_id"] in seen:
                raise RuntimeError(f"a line failed or is doubled: {result}")
            seen.add(result["custom_id"])
            yield result["response"]["body"]
    if len(seen) != count:
        raise RuntimeError(f"{len(seen)} of {count} lines have a result")


def words(count: int) -> str:
    return "".join(f" {word}" for word in random.choices(WORDS, k=count))


def memory(args: argparse.Namespace) -> bool:
    url, prefixes, peaks = start_instant_server(), [words(64) for _ in range(1000)], []
    for count in (args.lines // 10, args.lines):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_input(folder, ({"prompt": f"{random.choice(prefixes)} {index}"} for index in range(count)))
            seconds, peak = run_batch(args.baton, folder, url)
            _, resumed_peak = run_batch(args.baton, folder, url)
            answered = sum(1 for _ in answers(folder, count))
        print(
            f"{answered} lines in {seconds:.1f} s: peak {peak:.1f} MB, and {resumed_peak:.1f} MB to resume", flush=True
        )
        peaks.append(max(peak, resumed_peak))
    return peaks[1] <= peaks[0] * (1 + MEMORY_TOLERANCE)


@contextlib.contextmanager
def one_worker(baton: Path, model: Path, slots: int) -> Iterator[Server]:
    port = free_port()
    layout = ["--prefill", 0, "--decode", 0, "--both", 1, "--max-running", slots, "--log-level", "warn"]
    listen = ["--port", port, "--grpc-port", free_port(), "--served-model-name", MODEL_NAME]
    with spawn([baton, "serve", model, *layout, *listen]) as process:
        server = Server(process, port)
        server.wait("/ready")
        yield server


def bench_rate(args: argparse.Namespace, url: str) -> float:
    """With twice as many clients as slots, the worker never waits for one."""
    load = ["--requests", args.requests, "--prompt-tokens", args.prompt_tokens, "--output-tokens", args.output_tokens]
    command = [args.baton, "bench", url, "--json", "--concurrency", 2 * args.slots, *load]
    report = json.loads(subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout)
    if report["failed"]:
        raise RuntimeError(f"requests failed: {report['errors']}")
    return float(report["prompt_tokens"] + report["output_tokens"]) / float(report["seconds"])


def batch_rate(args: argparse.Namespace, url: str) -> float:
    """With its default flags, and timed from its start to its exit."""
    options = {"max_tokens": args.output_tokens, "temperature": 0, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_input(folder, ({"prompt": words(args.prompt_tokens)} | options for _ in range(args.requests)))
        seconds, _ = run_batch(args.baton, folder, url)
        return float(sum(body["usage"]["total_tokens"] for body in answers(folder, args.requests))) / seconds


def throughput(args: argparse.Namespace) -> bool:
    ratios = []
    with one_worker(args.baton, args.model, args.slots) as server:
        for index in range(args.rounds):
            # The order alternates, so that a machine that drifts favours neither.
            order = [bench_rate, batch_rate][:: -1 if index % 2 else 1]
            rates = {measure: measure(args, server.url) for measure in order}
            ratios.append(rates[batch_rate] / rates[bench_rate])
            print(
                f"bench {rates[bench_rate]:.0f} tokens/s, batch {rates[batch_rate]:.0f}: {ratios[-1]:.1%}", flush=True
            )
    return statistics.median(ratios) >= 1 - THROUGHPUT_TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_memory, of_throughput = commands.add_parser("memory"), commands.add_parser("throughput")
    for command, measure in [(of_memory, memory), (of_throughput, throughput)]:
        command.add_argument("baton", type=Path)
        command.set_defaults(measure=measure)
    of_memory.add_argument("--lines", type=int, default=1_000_000)
    of_throughput.add_argument("model", type=Path)
    for flag, default in [("requests", 320), ("prompt-tokens", 12), ("output-tokens", 6), ("slots", 16), ("rounds", 2)]:
        of_throughput.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()
    is_met = args.measure(args)
    print("the target is met" if is_met else "the target is missed")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
