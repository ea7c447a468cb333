"""One cluster for every test: etcd, a router with both keys and a key file, and a prefill and a decode worker with a real model."""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import pytest
from harness import BINARY, MODEL, PATIENCE, eventually, free_ports

API_KEY, ADMIN_KEY, TEAM_KEY = "for-clients", "for-operators", "for-one-team"

Start = Callable[..., None]


def answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@dataclass
class Cluster:
    url: str
    worker_urls: list[str]
    admin: httpx.Client

    def complete(self, prompt: str, request_id: str, max_tokens: int = 4) -> None:
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        self.admin.post("/v1/completions", json=body, headers={"x-request-id": request_id}).raise_for_status()


@pytest.fixture(scope="session")
def start() -> Iterator[Start]:
    """Starts a program, which runs until the last test has ended. Its output shows with a failure."""
    with ExitStack() as running:

        def start(program: str, *arguments: str) -> None:
            assert shutil.which(program), f"{program} is missing: run .ci/run monitoring"
            process = running.enter_context(subprocess.Popen([program, *arguments]))
            running.callback(process.kill)

        yield start


@pytest.fixture(scope="session")
def cluster(start: Start, tmp_path_factory: pytest.TempPathFactory) -> Cluster:
    etcd, peer = (f"http://127.0.0.1:{port}" for port in free_ports())
    urls = f"--listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer}"
    start("etcd", "--data-dir", str(tmp_path_factory.mktemp("etcd")), *urls.split())
    eventually(lambda: answers(f"{etcd}/health"), "etcd is up")

    port, grpc_port = free_ports()
    flags = f"--port {port} --grpc-port {grpc_port} --api-key {API_KEY} --admin-key {ADMIN_KEY}"
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(f"- {{name: 'search <b>\"1\"</b>', key: {TEAM_KEY}, tokens_per_minute: 100}}")
    flags += f" --keys {keys} --open-key-metrics"
    start(str(BINARY), *f"router --etcd {etcd} --disaggregate always --worker-timeout-ms 60000 {flags}".split())
    url = f"http://127.0.0.1:{port}"
    eventually(lambda: answers(f"{url}/health"), "the router is up")

    metrics_ports = free_ports()
    for role, port in zip(("prefill", "decode"), metrics_ports, strict=True):
        flags = f"--etcd {etcd} --role {role} --metrics-port {port} --threads 1 --kv-tokens 2048"
        start(str(BINARY), "worker", MODEL, "--served-model-name", "SmolLM2-135M-Instruct", *flags.split())
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    limits = httpx.Limits(max_keepalive_connections=0)
    admin = httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, limits=limits, trust_env=False)
    eventually(lambda: len(admin.get("/v1/cluster").json()["workers"]) == 2, "both workers have joined")
    cluster = Cluster(url, [f"http://127.0.0.1:{port}" for port in metrics_ports], admin)
    cluster.complete("A first request gives every series a value.", "first")
    return cluster
