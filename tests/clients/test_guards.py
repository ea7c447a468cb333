"""Keys, TLS, and the bounds on a connection."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import grpc
import httpx
import openai
import pytest
from harness import FIXTURES, PATIENCE, Server, eventually, serve

API_KEY, ADMIN_KEY = "api-7f3a91", "admin-c05e22"
ONE_WORKER = "--prefill 0 --decode 0 --both 1 --kv-tokens 4096"
MAX_BODY = 100_000
ASK = {"prompt": [5, 6], "max_tokens": 1}
UNDONE_BY = {
    "/pause": "/resume",
    "/pause_generation": "/continue_generation",
    "/sleep": "/wake_up",
    "/release_memory_occupation": "/resume_memory_occupation",
}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("tls") / "cert.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test"
    outputs = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path.with_name("key.pem")]
    subprocess.run([*command.split(), *outputs], check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def guarded(certificate: Path) -> Iterator[Server]:
    template = certificate.with_name("template.jinja")
    template.write_text("{{ messages[-1].content }}")
    flags = (
        f"{ONE_WORKER} --api-key {API_KEY} --admin-key {ADMIN_KEY} --max-body-bytes {MAX_BODY} --log-level debug"
        f" --tls-cert {certificate} --tls-key {certificate.with_name('key.pem')} --chat-template {template}"
    )
    with serve(certificate.parent, FIXTURES / "llava", flags, ADMIN_KEY, certificate) as server:
        yield server


def test_each_route_asks_for_the_key_that_its_document_names(guarded: Server) -> None:
    opened_by = {None: [], "wrong": [], API_KEY: ["apiKey"], ADMIN_KEY: ["apiKey", "adminKey"]}
    open_paths, admin_paths = set(), set()
    for path, operations in guarded.client(None).get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            needed = [name for scheme in operation["security"] for name in scheme]
            open_paths |= set() if needed else {path}
            admin_paths |= {path} if needed == ["adminKey"] else set()
            for key, opens in opened_by.items():
                status = guarded.client(key).request(method, path, json={}).status_code
                if set(needed) <= set(opens):
                    assert status not in (401, 403), (path, key)
                else:
                    assert status == (403 if opens else 401), (path, key)
            if path in UNDONE_BY:
                guarded.post(UNDONE_BY[path])
    page = {"/", "/status/{file}"}
    assert open_paths == page | {"/health", "/health_generate", "/ready", "/metrics", "/version", "/openapi.json"}
    assert admin_paths >= {"/flush_cache", "/v1/cluster", "/v1/cluster/workers/{id}/role", "/v1/load_lora_adapter"}
    assert admin_paths >= {*UNDONE_BY, *UNDONE_BY.values(), "/update_weights_from_disk", "/collective_rpc"}
    assert guarded.client(API_KEY).post("/abort_request", json={"abort_all": True}).status_code == 403
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.with_options(api_key="wrong").models.list()


def test_grpc_has_the_same_keys_over_tls(guarded: Server, certificate: Path, stub_type: Any, pb: Any) -> None:
    def code(call: Any, request: Any, key: str) -> grpc.StatusCode:
        return call.future(request, metadata=[("authorization", f"Bearer {key}")]).code()

    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    with grpc.secure_channel(guarded.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = stub_type(channel)
        assert stub.Generate(pb.GenerateRequest(token_ids=[5])).code() == grpc.StatusCode.UNAUTHENTICATED
        assert code(stub.ListModels, pb.ListModelsRequest(), "wrong") == grpc.StatusCode.UNAUTHENTICATED
        assert code(stub.ListModels, pb.ListModelsRequest(), API_KEY) == grpc.StatusCode.OK
        assert code(stub.Abort, pb.AbortRequest(all=True), API_KEY) == grpc.StatusCode.PERMISSION_DENIED
        assert code(stub.Abort, pb.AbortRequest(all=True), ADMIN_KEY) == grpc.StatusCode.OK
        assert code(stub.Tokenize, pb.TokenizeRequest(text="a" * MAX_BODY), API_KEY) == grpc.StatusCode.INVALID_ARGUMENT


def test_a_tls_port_serves_no_plain_http(guarded: Server) -> None:
    with pytest.raises(httpx.TransportError):
        guarded.http.get(f"http://127.0.0.1:{guarded.port}/health")


def test_the_largest_body_passes_and_one_byte_more_does_not(guarded: Server) -> None:
    largest = b'{"prompt": [5], "max_tokens": 1}'.ljust(MAX_BODY)
    assert guarded.http.post("/v1/completions", content=largest).status_code == 200
    for content in (largest + b" ", largest * 100, iter([largest, b" "])):
        assert guarded.http.post("/v1/completions", content=content).status_code == 413


def test_a_body_that_is_not_needed_does_not_cost_the_reply(guarded: Server) -> None:
    body = b" " * 10_000_000
    assert guarded.client("wrong").post("/v1/completions", content=body).status_code == 401
    assert guarded.http.request("GET", "/openapi.json", content=body).json()["paths"]


def test_only_the_operator_chooses_the_template(guarded: Server) -> None:
    messages = [{"role": "user", "content": "hello"}]
    bare = guarded.post("/tokenize", prompt="hello", add_special_tokens=False)
    assert guarded.post("/tokenize", messages=messages) == bare
    assert guarded.refusal("/v1/chat/completions", messages=messages, chat_template="a")["param"] == "chat_template"


def test_prompts_and_keys_stay_out_of_the_log(guarded: Server) -> None:
    secret = "xylophone"
    guarded.post("/v1/completions", prompt=secret, max_tokens=2, stop=secret, cache_salt=secret, request_id="logged")
    guarded.refusal("/v1/completions", prompt=secret, temperature=secret)
    guarded.refusal("/v1/completions", prompt=secret, regex=f"({secret}")
    guarded.client(secret).get("/v1/models")
    eventually(lambda: "logged" in guarded.log.read_text(), "the request is logged")
    seen = guarded.log.read_text() + "".join(guarded.http.get(path).text for path in ("/metrics", "/server_info"))
    assert [text for text in (secret, API_KEY, ADMIN_KEY) if text in seen] == []


def test_another_sites_page_cannot_use_a_router_without_keys(tiny: Server) -> None:
    assert tiny.http.post("/flush_cache", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    assert tiny.http.post("/flush_cache", headers={"sec-fetch-site": "same-origin"}).status_code == 200


def test_a_slow_sender_is_told_so(tmp_path: Path) -> None:
    head = b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n"
    with serve(tmp_path, FIXTURES / "llama3", f"{ONE_WORKER} --read-timeout-seconds 2") as server, ExitStack() as stack:
        replies = []
        for sent in (b"", head, head + b"\r\n{"):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
            connection.sendall(sent)
            replies.append(stack.enter_context(connection.makefile("rb")))
        assert [reply.read()[:12] for reply in replies] == [b"", b"HTTP/1.1 408", b"HTTP/1.1 408"]


def test_connections_past_the_limit_are_refused_but_health_holds(tmp_path: Path) -> None:
    with serve(tmp_path, FIXTURES / "llama3", f"{ONE_WORKER} --max-connections 4") as server:
        with ExitStack() as stack:

            def take_a_slot() -> bool:
                client = stack.enter_context(httpx.Client(trust_env=False))
                return client.get(f"{server.url}/ready").status_code == 200

            # An earlier connection may give its slot back late, so each of these must show that it holds one.
            for _ in range(4):
                eventually(take_a_slot, "a slot is taken")
            assert server.http.get("/ready").status_code == 503
            refused = server.http.post("/v1/completions", json=ASK)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert server.http.get("/health").status_code == 200
        eventually(server.is_ready, "the slots are free")
