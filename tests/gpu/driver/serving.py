"""The whole model through `baton serve`: one worker's speed, and then a split pair."""

import asyncio
import json
import random
import socket
import statistics
import subprocess
import time
from collections.abc import Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from . import client
from .run import BATON, Failure, Record, Run

# The worker logs each step at this level.
LOG_FILTER = "info,baton_worker::engine_loop=debug"
STEP_LINE = '"message":"step"'

T = TypeVar("T")


@dataclass
class Server:
    port: int
    log: Path
    # On the clock of `time.monotonic`.
    deadline: float

    def call(self, work: Coroutine[None, None, T]) -> T:
        try:
            return asyncio.run(asyncio.wait_for(work, self.deadline - time.monotonic()))
        except TimeoutError:
            raise Failure("its time ran out") from None

    def log_lines(self) -> list[str]:
        return self.log.read_text(errors="replace").split("\n")[:-1]

    def step_sequences(self) -> list[int]:
        """How many sequences each step so far has held."""
        return [json.loads(line)["sequences"] for line in self.log_lines() if STEP_LINE in line]


@contextmanager
def serve(run: Run, model: Path, case: str, time_share: float, *flags: str) -> Iterator[Server]:
    """The server may use `time_share` of what is left of the stage's time."""
    start = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        server = Server(unused.getsockname()[1], run.work / "serve.log", start + time_share * run.seconds_left())
    command = [str(BATON), "serve", str(model), "--device=cuda", "--host=127.0.0.1", f"--port={server.port}"]
    command += ["--grpc-port=0", "--log-format=json", f"--log-level={LOG_FILTER}", *run.sizes.serve_flags, *flags]
    with open(server.log, "w") as log:
        process = subprocess.Popen(command, env=run.environment(), stdout=log, stderr=log)
    try:
        server.call(startup(server, process))
        run.measured("server start", case=case, seconds=time.monotonic() - start)
        yield server
    finally:
        print(*(line for line in server.log_lines() if STEP_LINE not in line), sep="\n", flush=True)
        # The wait lets the GPU's memory come free for the next server.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()


async def startup(server: Server, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(OSError, EOFError, Failure):
            await client.get(server.port, "/ready")
            return
        await asyncio.sleep(0.2)
    raise Failure(f"baton serve ended with {process.returncode}: {''.join(server.log_lines()[-1:])}")


def prompt(run: Run, length: int) -> list[int]:
    return random.choices(range(run.sizes.model.vocab), k=length)


async def first_token_seconds(server: Server, tokens: list[int]) -> float:
    start = time.perf_counter()
    events = client.stream(server.port, "/v1/completions", {"prompt": tokens, "max_tokens": 1})
    (seconds,) = [time.perf_counter() - start async for _ in events]
    return seconds


async def warm_pool(run: Run, server: Server, prompts: int, length: int) -> None:
    """A worker pins host memory for a page at its first use. Pages that are flushed are then the first to be taken."""
    await asyncio.gather(*(first_token_seconds(server, prompt(run, length)) for _ in range(prompts)))
    await client.get(server.port, "/flush_cache")


async def time_prefill(run: Run, server: Server) -> None:
    await warm_pool(run, server, run.sizes.samples, run.sizes.prefill)
    times = [await first_token_seconds(server, prompt(run, run.sizes.prefill)) for _ in range(run.sizes.samples)]
    run.measured("prefill step", by="server", streams=1, seconds=statistics.median(times))


async def time_decode(run: Run, server: Server, streams: int) -> None:
    """Times `answer` tokens a stream, from the moment when every stream has begun."""
    answer = run.sizes.answer
    await warm_pool(run, server, streams, run.sizes.context + 2 * answer)
    prompts = [prompt(run, run.sizes.context - answer // 2) for _ in range(streams)]
    # With their prompts cached, the streams begin nearly together.
    await asyncio.gather(*(first_token_seconds(server, tokens) for tokens in prompts))
    earlier_steps = len(server.step_sequences())
    begun: set[int] = set()
    times: list[float] = []

    async def follow(index: int) -> None:
        body = {"prompt": prompts[index], "max_tokens": 16 * answer}
        async with aclosing(client.stream(server.port, "/v1/completions", body)) as events:
            async for _ in events:
                begun.add(index)
                if len(times) > streams * answer:
                    return
                if len(begun) == streams:
                    times.append(time.perf_counter())
        raise Failure(f"a stream ended when {len(begun)} of {streams} had begun")

    await asyncio.gather(*map(follow, range(streams)))
    run.measured("decode step", by="server", streams=streams, seconds=(times[-1] - times[0]) / answer)
    held = server.step_sequences()[earlier_steps:]
    with run.attempt("rows a step", case=f"{streams} streams"):
        if (most := max(held, default=0)) != streams:
            raise Failure(f"the fullest step in the server's log held {most}")
        run.judged("rows a step", True, case=f"{streams} streams", median=statistics.median(held))


async def chat(run: Run, server: Server) -> list[Record]:
    text = "Name three rivers. " * (run.sizes.context // 32)
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": run.sizes.answer}
    events = client.stream(server.port, "/v1/chat/completions", body | {"logprobs": True, "return_token_ids": True})
    answer = [{"ids": event["token_ids"], "logprobs": event["logprobs"]} async for event in events]
    if sum(len(token["ids"]) for token in answer) != run.sizes.answer:
        raise Failure(f"a chat of {run.sizes.answer} tokens came as {answer}")
    return answer


def check(run: Run, model: Path) -> None:
    expected = None
    one_worker, pair = ("--prefill=0", "--decode=0", "--both=1"), ("--prefill=1", "--decode=1", "--disaggregate=always")
    with run.attempt("one worker"), serve(run, model, "one worker", 0.7, *one_worker) as server:
        expected = server.call(chat(run, server))
        server.call(time_prefill(run, server))
        for streams in run.sizes.streams:
            with run.attempt("decode step", case=f"{streams} streams"):
                server.call(time_decode(run, server, streams))

    with run.attempt("split pair"), serve(run, model, "split pair", 0.95, *pair) as server:
        answer = server.call(chat(run, server))
        workers = json.loads(server.call(client.get(server.port, "/v1/cluster")))["workers"]
        if not any(worker["transfer"]["bytes_received"] for worker in workers):
            raise Failure(f"no page moved between {workers}")
        if answer != expected:
            raise Failure("its chat differs from one worker's" if expected else "one worker gave no chat to compare")
        run.judged("split pair", True, workers=workers)
