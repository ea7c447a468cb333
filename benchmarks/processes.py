"""Starting, watching and stopping the servers under test. Everything listens on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MODEL_NAME = "model"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
START_SECONDS = 600
STOP_SECONDS = 20


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def age_s(pid: int) -> float:
    """To the clock tick, which is 10 ms."""
    started_ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started_ticks / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def spawn(command: Sequence[object], variables: Mapping[str, str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command in a process group that ends with the block, and shows the end of its log on a failure."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
    with tempfile.TemporaryFile() as log:
        words = [str(word) for word in command]
        env = inherited | dict(variables or {})
        process = subprocess.Popen(words, stdout=log, stderr=log, env=env, process_group=0)
        try:
            yield process
        except Exception as error:
            log.seek(0)
            error.add_note(f"{' '.join(words)}:\n{log.read()[-1500:].decode(errors='replace')}")
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@dataclass
class Stream:
    """One streamed completion. Times are seconds from sending."""

    times: list[float]
    usage: Json

    @property
    def first_token_ms(self) -> float:
        return 1000 * self.times[0]

    @property
    def tokens_per_s(self) -> float:
        return float(self.usage["completion_tokens"] - 1) / (self.times[-1] - self.times[0])


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int
    first_token_s: float = 0.0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def open(self, path: str, body: Json | None = None, headers: Mapping[str, str] | None = None) -> Any:
        data = None if body is None else json.dumps({"model": MODEL_NAME} | body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        try:
            return OPENER.open(request, timeout=START_SECONDS)
        except urllib.error.HTTPError as error:
            raise OSError(f"{path}: {error.code} {error.read()[:300]!r}") from None

    def call(self, path: str, body: Json | None = None) -> Json:
        with self.open(path, body) as response:
            return dict(json.load(response))

    def events(self, prompt: str, max_tokens: int, **options: object) -> Iterator[Json]:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        with self.open("/v1/completions", body | streaming | options) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if event.get("error"):
                        raise OSError(event["error"])
                    yield event

    def stream(self, prompt: str, max_tokens: int, **options: object) -> Stream:
        start, stream = time.perf_counter(), Stream([], {})
        for event in self.events(prompt, max_tokens, **options):
            if event.get("choices"):
                stream.times.append(time.perf_counter() - start)
            stream.usage = event.get("usage") or stream.usage
        return stream

    def wait(self, ready_path: str) -> None:
        """Returns once the server is ready and has generated a token."""
        start = time.perf_counter()
        while True:
            try:
                self.open(ready_path).close()
                sent = time.perf_counter() - start
                self.first_token_s = sent + self.stream("Hello", 2).times[0]
                return
            except OSError as error:
                waited = time.perf_counter() - start
                if self.process.poll() is not None or waited > START_SECONDS:
                    raise RuntimeError(f"the server did not start: {error}") from None
                time.sleep(0.01 + waited / 100)

    def pids(self) -> list[int]:
        """The server's process and all that descend from it."""
        pids = [self.process.pid]
        for pid in pids:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    pids.extend(map(int, children.read_text().split()))
        return pids

    def cpu_seconds(self) -> float:
        # This is the id that clock_getcpuclockid gives on Linux; /proc counts only in steps of 10 ms.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self.pids())

    def pss_mb(self) -> float:
        lines = (line for pid in self.pids() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6
