"""Images as data URLs, and fetched from a server that the test runs."""

import base64
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
import pytest
from harness import FIXTURES, Json, Server, serve

LLAVA = FIXTURES / "llava"
WIDE, TALL = (LLAVA / "wide.png").read_bytes(), (LLAVA / "tall.png").read_bytes()
MAX_BODY = 1_000_000


class Pictures(BaseHTTPRequestHandler):
    """Serves a picture, an oversized file, and redirects."""

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        target = self.path if self.path == "/loop" else self.path.partition("/to/")[2]
        body = {"/wide.png": WIDE, "/huge.png": WIDE.ljust(MAX_BODY + 1)}.get(self.path)
        self.send_response(302 if target else 200 if body else 404)
        self.send_header("location", target)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body or b"")


@contextmanager
def picture_host() -> Iterator[Any]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as host:
        host.paths, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def listed() -> Iterator[Any]:
    with picture_host() as host:
        yield host


@pytest.fixture(scope="module")
def vision(tmp_path_factory: pytest.TempPathFactory, listed: Any) -> Iterator[Server]:
    flags = f"--kv-tokens 4096 --disaggregate always --max-body-bytes {MAX_BODY}"
    with serve(
        tmp_path_factory.mktemp("vision"), LLAVA, f"{flags} --allow-image-hosts 127.0.0.1:{listed.server_port}"
    ) as server:
        yield server


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def chat(url: str) -> Json:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    options = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": True}
    return {"messages": [{"role": "user", "content": content}], **options}


def logprobs(server: Server, url: str) -> list[float]:
    choice = server.post("/v1/chat/completions", **chat(url))["choices"][0]
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_every_dialect_sees_the_same_picture(vision: Server, stub_type: Any, pb: Any) -> None:
    expected = logprobs(vision, data_url(WIDE))
    assert logprobs(vision, data_url(TALL)) != expected
    ids = vision.post("/tokenize", messages=chat("data:,")["messages"])["tokens"]
    params = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    for image in (data_url(WIDE), [base64.b64encode(WIDE).decode()]):
        reply = vision.post("/generate", input_ids=ids, image_data=image, sampling_params=params, return_logprob=True)
        assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == expected
    sampling = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
    request = pb.GenerateRequest(token_ids=ids, images=[{"data": WIDE}], sampling=sampling, output={"logprobs": {}})
    with grpc.insecure_channel(vision.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        scores = [message.logprobs[0].logprob for message in stub_type(channel).Generate(request)]
    assert scores == pytest.approx(expected, rel=1e-6)


def test_a_listed_host_is_fetched_from(vision: Server, listed: Any) -> None:
    expected = logprobs(vision, data_url(WIDE))
    assert logprobs(vision, f"{listed.url}/wide.png") == expected
    assert logprobs(vision, f"{listed.url}/to/{listed.url}/wide.png") == expected


def test_no_other_host_is_contacted(vision: Server, listed: Any) -> None:
    with picture_host() as other:
        for url in (f"{other.url}/wide.png", f"{listed.url}/to/{other.url}/wide.png"):
            assert "--allow-image-hosts" in vision.refusal("/v1/chat/completions", **chat(url))["message"]
        assert other.paths == []


def test_a_bad_image_is_refused(vision: Server, listed: Any) -> None:
    for url, reason in [
        (f"{listed.url}/missing.png", "404"),
        (f"{listed.url}/huge.png", "larger than"),
        (f"{listed.url}/loop", "too often"),
        (f"file://{LLAVA}/wide.png", "data URL"),
        (data_url(WIDE[:100]), "image 0"),
    ]:
        error = vision.refusal("/v1/chat/completions", **chat(url))
        assert error["param"] == "messages" and reason in error["message"]
