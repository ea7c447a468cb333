"""Each server under test, at its best settings, under the name that the cases use."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from processes import MODEL_NAME, Server, free_port, spawn

SINGLE = ["--prefill", 0, "--decode", 0, "--both", 1]
SPLIT = ["--threads", 1, "--disaggregate", "always"]
BATON_FLAGS: dict[str, list[object]] = {
    "baton": [],
    "baton-split": SPLIT,
    "baton-1t": [*SINGLE, "--threads", 1],
    "baton-2t": [*SINGLE, "--threads", 2],
    "baton-int8": [*SINGLE, "--threads", 2, "--quantize", "int8"],
    "baton-ngram": [*SINGLE, "--threads", 2, "--speculate", "ngram"],
}
LONG_CONTEXT = 4352
# Slots, and the tokens of each. Spare ones slow ik_llama.cpp, so each load gets only what it needs.
LLAMA_SLOTS = {"long": (1, LONG_CONTEXT), "batch": (32, 256), "mixed": (8, 1280), "chunked": (8, 1280)}
# Milliseconds between the tokens of a mock worker.
MOCK_PACES = {"instant": 0, "paced": 20, "slow": 1000}


@dataclass
class Lab:
    """The programs and files at hand. A peer that is not given is left out."""

    baton: Path
    model: Path
    out: Path
    scratch: Path
    mixed_seconds: int
    mixed_rate: float
    draft_model: Path | None
    llama_server: Path | None
    ik_server: Path | None
    gguf: Path | None
    gguf_q8: Path | None
    vllm_python: Path | None
    openvino_python: Path | None
    openvino_model: Path | None
    sglang_python: Path | None

    def tool(self, name: str) -> Path:
        """A benchmark program that was built beside the binary."""
        return self.baton.parent / "examples" / name

    def server(self, name: str) -> AbstractContextManager[Server] | None:
        family, _, variant = name.partition("-")
        if name in ("baton-1t", "baton-2t", "baton-int8"):
            return self.warmed(*BATON_FLAGS[name])
        if name in BATON_FLAGS:
            return self.serve(*BATON_FLAGS[name])
        if name == "baton-draft" and self.draft_model:
            return self.serve(*BATON_FLAGS["baton-2t"], "--speculate", self.draft_model)
        if family == "llama" and self.llama_server and (gguf := self.gguf_q8 if variant == "q8" else self.gguf):
            return llama(self.llama_server, gguf, variant)
        if family == "ik" and self.ik_server and self.gguf:
            return llama(self.ik_server, self.gguf, variant, "--run-time-repack", "--log-disable")
        if family == "openvino" and self.openvino_python and self.openvino_model:
            return openvino(self.openvino_python, self.openvino_model, variant)
        if family == "vllm" and self.vllm_python:
            return vllm(self.vllm_python, self.model, variant)
        if family == "router":
            return self.router(MOCK_PACES[variant])
        if family == "sglang" and self.sglang_python:
            return sglang_router(self.sglang_python, self.model, MOCK_PACES[variant])
        return None

    def serve(self, *flags: object) -> AbstractContextManager[Server]:
        command = [self.baton, "serve", self.model, "--served-model-name", MODEL_NAME, "--grpc-port", free_port()]
        return listening([*command, *flags], "/ready")

    @contextlib.contextmanager
    def warmed(self, *flags: object) -> Iterator[Server]:
        """With every page of its pool used once, as after a while in service. The peers touch theirs at the start."""
        with self.serve(*flags, "--kv-tokens", 5120) as server:
            for index in range(10):
                server.stream(str(index) + " the" * 511, 1)
            yield server

    @contextlib.contextmanager
    def router(self, pace_ms: int) -> Iterator[Server]:
        etcd, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        urls = ["--listen-client-urls", etcd, "--advertise-client-urls", etcd, "--listen-peer-urls", peers]
        with contextlib.ExitStack() as stack:
            stack.enter_context(spawn(["etcd", "--data-dir", self.scratch / f"etcd-{pace_ms}", *urls]))
            for role in ("prefill", "decode"):
                flags = ["--etcd", etcd, "--role", role, "--token-gap-ms", pace_ms, "--served-model-name", MODEL_NAME]
                stack.enter_context(spawn([self.tool("mock_worker"), self.model, *flags]))
            command = [self.baton, "router", "--etcd", etcd, "--grpc-port", free_port(), "--disaggregate", "always"]
            yield stack.enter_context(listening([*command, "--log-level", "warn"], "/ready"))


@contextlib.contextmanager
def listening(command: list[object], ready_path: str, variables: dict[str, str] | None = None) -> Iterator[Server]:
    port = free_port()
    with spawn([*command, "--host", "127.0.0.1", "--port", port], variables) as process:
        server = Server(process, port)
        server.wait(ready_path)
        yield server


def llama(program: Path, gguf: Path, variant: str, *flags: str) -> AbstractContextManager[Server]:
    threads = 1 if variant == "1t" else 2
    # Small batches shorten its stalls under the mixed load, and slow its prefill.
    batches = ["-b", 128, "-ub", 128] if variant == "chunked" else []
    count, context = LLAMA_SLOTS.get(variant, (32, 1280))
    slots = ["--parallel", count, "-c", count * context]
    return listening(
        [program, "-m", gguf, "-a", MODEL_NAME, "-t", threads, "-tb", threads, *slots, *batches, *flags], "/health"
    )


def openvino(python: Path, model: Path, variant: str) -> AbstractContextManager[Server]:
    server = Path(__file__).with_name("openvino_server.py")
    flags = ["--threads", 2, "--step-tokens", 128 if variant == "chunked" else 512]
    # Its telemetry stays off where this variable is set.
    return listening([python, server, model, *flags], "/v1/models", {"CI": "true"})


def vllm(python: Path, model: Path, variant: str) -> AbstractContextManager[Server]:
    libraries = [python.parent.parent / "lib" / name for name in ("libtcmalloc_minimal.so.4", "libiomp5.so")]
    variables = {
        "LD_PRELOAD": ":".join(str(library) for library in libraries if library.exists()),
        "PATH": f"{python.parent}:{os.environ['PATH']}",
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0))[:2])),
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    command: list[object] = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--served-model-name", MODEL_NAME, "--dtype", "bfloat16", "--enforce-eager"]
    command += ["--max-model-len", LONG_CONTEXT if variant == "long" else 2048, "--max-num-seqs", 32]
    command += ["--max-num-batched-tokens", 128] if variant == "chunked" else []
    return listening(command, "/health", variables)


@contextlib.contextmanager
def sglang_router(python: Path, model: Path, pace_ms: int) -> Iterator[Server]:
    command: list[object] = [python, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--policy", "round_robin", "--log-level", "warn"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with contextlib.ExitStack() as stack:
        for role in ("prefill", "decode"):
            port = free_port()
            mock = Path(__file__).with_name("mock_http_worker.py")
            stack.enter_context(spawn([sys.executable, mock, port, model, role, pace_ms]))
            command += [f"--{role}", f"http://127.0.0.1:{port}"]
        yield stack.enter_context(listening(command, "/health"))
