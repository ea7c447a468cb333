"""Baton behind the real vllm-router and sglang-router. `.ci/run gateways` runs this, and the usual stages do not."""

import json
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx
import pytest
from harness import MODEL, PATIENCE, Json, Server, eventually, free_ports, salt, serve

Pair = tuple[Server, Server, int]

EVENTS = '{"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'
FLAGS = f"--kv-tokens 8192 --max-model-len 2048 --accept-handoffs --cluster-secret shared --kv-events-config {EVENTS}"
STORY = "once upon a time, in a small village by the sea, there lived an old fisherman who had three daughters. One day"


@pytest.fixture(scope="module")
def pair(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Pair]:
    """A prefill server, a decode server, and the first one's bootstrap port."""
    port, _ = free_ports()
    with ExitStack() as stack:
        prefill = stack.enter_context(serve(tmp_path_factory.mktemp("p"), MODEL, f"{FLAGS} --bootstrap-port {port}"))
        yield prefill, stack.enter_context(serve(tmp_path_factory.mktemp("d"), MODEL, FLAGS)), port


@contextmanager
def gateway(folder: Path, module: str, flags: str) -> Iterator[httpx.Client]:
    port, metrics_port = free_ports()
    flags += f" --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
    command = [sys.executable, "-m", f"{module}.launch_router", "--worker-startup-check-interval", "1", *flags.split()]
    log = folder / "gateway.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env={"HF_HUB_OFFLINE": "1"})
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)

    def answers() -> bool:
        assert process.poll() is None, log.read_text()
        try:
            return client.post("/v1/completions", json={"model": "m", "prompt": "Hi", "max_tokens": 1}).is_success
        except httpx.TransportError:
            return False

    try:
        eventually(answers, "the gateway answers")
        yield client
    finally:
        process.kill()
        process.wait()


def metric(server: Server, prefix: str) -> float:
    lines = server.http.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(prefix))


def received(server: Server) -> int:
    return sum(worker["transfer"]["bytes_received"] for worker in server.workers())


def texts(client: httpx.Client, path: str, body: Json) -> dict[int, str]:
    """Each choice's text, from a whole reply or a stream."""
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: {")]
    found: dict[int, str] = {}
    for reply in map(json.loads, lines) if body.get("stream") else [response.json()]:
        if path == "/generate":
            found[0] = reply["text"]
        for choice in reply.get("choices", []):
            text = choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
            found[choice["index"]] = found.get(choice["index"], "") + text
    assert found and all(found.values()), response.text
    return found


def requests() -> Iterator[tuple[str, Json]]:
    """Each prompt is new, so it has pages to move."""
    variants: list[Json] = [{}, {"stream": True}, {"temperature": 0.9, "seed": 3, "n": 2}]
    for options in variants:
        ask = {"model": "m", "temperature": 0, "max_tokens": 6} | options
        yield "/v1/completions", ask | {"prompt": f"{salt()[:8]}: {STORY}"}
        yield "/v1/chat/completions", ask | {"messages": [{"role": "user", "content": f"{salt()[:8]} Tell a story."}]}


def assert_handed_over(client: httpx.Client, pair: Pair, single: Server, asks: list[tuple[str, Json]]) -> None:
    prefill, decode, _ = pair
    claimed = 'baton_handoff_legs_total{outcome="claimed"}'
    for path, body in asks:
        before, claims = received(decode), metric(decode, claimed)
        assert texts(client, path, body) == texts(single.http, path, body)
        eventually(decode.is_idle, "the decode server is idle")
        assert received(decode) > before and metric(decode, claimed) == claims + 1, (path, body)
    burst = [{"model": "m", "prompt": f"{number} {STORY}", "temperature": 0, "max_tokens": 2} for number in range(8)]
    with ThreadPoolExecutor(len(burst)) as pool:
        answers = list(pool.map(lambda body: texts(client, "/v1/completions", body), burst))
    assert answers == [texts(single.http, "/v1/completions", body) for body in burst]
    assert metric(decode, "baton_failovers_total") == metric(prefill, "baton_failovers_total") == 0
    eventually(prefill.is_idle, "the prefill server holds nothing")


def test_behind_vllm_router(tmp_path: Path, pair: Pair, single: Server) -> None:
    prefill, decode, _ = pair
    flags = f"--vllm-pd-disaggregation --prefill {prefill.url} --decode {decode.url}"
    with gateway(tmp_path, "vllm_router", flags) as client:
        assert_handed_over(client, pair, single, list(requests()))


def test_behind_sglang_router(tmp_path: Path, pair: Pair, single: Server) -> None:
    prefill, decode, port = pair
    flags = f"--pd-disaggregation --prefill {prefill.url} {port} --decode {decode.url}"
    params = {"temperature": 0, "max_new_tokens": 6}
    native = [{"text": f"{salt()[:8]}: {STORY}", "sampling_params": params, "stream": it} for it in (False, True)]
    with gateway(tmp_path, "sglang_router", flags) as client:
        assert_handed_over(client, pair, single, [*requests(), *(("/generate", body) for body in native)])

        def scores(server: httpx.Client) -> list[Any]:
            body = {"text": STORY, "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
            meta = server.post("/generate", json=body).json()["meta_info"]
            return [meta["input_token_logprobs"], meta["output_token_logprobs"]]

        assert scores(client) == scores(single.http)


def test_vllm_router_finds_a_prefix_by_its_kv_events(tmp_path: Path, pair: Pair) -> None:
    servers = pair[:2]
    flags = f"--policy kv_aware --kv-event-model m --worker-urls {servers[0].url} {servers[1].url}"
    for server in servers:
        source = server.http.get("/kv_event_sources").json()["0"]
        flags += f" --kv-event-source {server.url}={source['endpoint']}"
        flags += f" --kv-event-replay-source {server.url}={source['replay_endpoint']}"
    # The gateway never sees these requests, so only events can tell it which server has which prompt.
    prompts = [[1000 + number] * 100 for number in range(8)]
    with gateway(tmp_path, "vllm_router", flags) as client:
        for number, prompt in enumerate(prompts):
            servers[number // 4].post("/v1/completions", prompt=prompt, max_tokens=1)
        for prompt in prompts:
            reply = client.post("/v1/completions", json={"model": "m", "prompt": prompt, "max_tokens": 1}).json()
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
