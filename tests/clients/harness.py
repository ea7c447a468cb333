"""Starts `baton serve` and talks to it."""

import json
import os
import socket
import ssl
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import openai

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/models/fixtures"
BINARY = Path(os.environ.get("BATON_TEST_BINARY", ROOT / "target/debug/baton"))
MODEL = os.environ.get("BATON_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TOOL_MODEL = os.environ.get("BATON_TEST_TOOL_MODEL", "ibm-granite/granite-4.0-350m")
PATIENCE = 120.0

Json = dict[str, Any]


def eventually(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def salt() -> str:
    """A cache salt that no earlier request had."""
    return uuid.uuid4().hex


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def events(response: httpx.Response) -> Iterator[Json]:
    """The events of a stream, which must end with [DONE]."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"] == "text/event-stream"
    pending = b""
    for chunk in response.iter_bytes():
        *whole, pending = (pending + chunk).split(b"\n\n")
        for event in whole:
            if event == b"data: [DONE]":
                return
            if not event.startswith(b":"):
                yield json.loads(event.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


class Server:
    """A running `baton serve`. Its clients send the admin key, if there is one."""

    def __init__(self, model: str | Path, flags: list[str], log: Path, key: str | None, certificate: Path | None):
        assert BINARY.exists(), f"{BINARY} is missing: build it, or set BATON_TEST_BINARY"
        self.port, self.grpc_port = free_ports()
        self.log = log
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.tls = ssl.create_default_context(cafile=certificate)
        # A loaded machine must not make a worker look frozen.
        ours = f"--port {self.port} --grpc-port {self.grpc_port} --served-model-name m --worker-timeout-ms 60000"
        with log.open("w") as output:
            command = [BINARY, "serve", model, "--threads", "1", *ours.split(), *flags]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        self.http = self.client(key)
        transport = openai.DefaultHttpxClient(verify=self.tls, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0, http_client=transport)

    def client(self, key: str | None) -> httpx.Client:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        # A new connection for each request: a kept one could be closed for idleness just as it is reused.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        return httpx.Client(
            base_url=self.url, headers=headers, verify=self.tls, timeout=PATIENCE, limits=limits, trust_env=False
        )

    def is_ready(self) -> bool:
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get("/ready").status_code == 200
        except httpx.TransportError:
            return False

    def post(self, path: str, **body: Any) -> Any:
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json() if response.content else None

    def refusal(self, path: str, status: int = 400, /, **body: Any) -> Json:
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    @contextmanager
    def open_stream(self, path: str, **body: Any) -> Iterator[Iterator[Json]]:
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            yield events(response)

    def stream(self, path: str, **body: Any) -> list[Json]:
        with self.open_stream(path, **body) as stream:
            return list(stream)

    def tokenize(self, text: str) -> list[int]:
        return self.post("/tokenize", prompt=text)["tokens"]

    def workers(self) -> list[Json]:
        return self.http.get("/v1/cluster").json()["workers"]

    def is_idle(self) -> bool:
        return not any(
            worker["running"] + worker["waiting"] + worker["pages"]["in_use"] + worker["pages"]["quarantined"]
            for worker in self.workers()
        )


@contextmanager
def serve(
    folder: Path, model: str | Path, flags: str, key: str | None = None, certificate: Path | None = None
) -> Iterator[Server]:
    server = Server(model, flags.split(), folder / "serve.log", key, certificate)
    try:
        eventually(server.is_ready, "the server is ready")
        yield server
    finally:
        server.process.terminate()
        try:
            server.process.wait(PATIENCE)
        finally:
            server.process.kill()
    assert "panicked" not in server.log.read_text()
