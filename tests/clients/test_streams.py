"""Clients that leave or stop reading, and servers that stop under them."""

import json
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

from harness import FIXTURES, MODEL, PATIENCE, Json, Server, eventually, serve

ONE_WORKER = "--prefill 0 --decode 0 --both 1 --kv-tokens 4096 --max-model-len 4096"
ENDLESS: Json = {"prompt": "Count: 1, 2,", "max_tokens": None, "ignore_eos": True}


def send(server: Server, body: Json) -> socket.socket:
    """Sends a completion request, and leaves the reply unread in a small buffer."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.port))
    text = json.dumps(body)
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


def test_hanging_up_cancels_the_work(split: Server) -> None:
    def outcome(request_id: str) -> str | None:
        recent = split.http.get("/v1/cluster/requests").json()["requests"]
        return next((request["outcome"] for request in recent if request["request_id"] == request_id), None)

    for request_id, stream in (("gone-streamed", True), ("gone-whole", False)):
        with send(split, ENDLESS | {"stream": stream, "request_id": request_id}):
            eventually(lambda: not split.is_idle(), "the request runs")
        eventually(split.is_idle, "its pages are free")
        assert outcome(request_id) == "cancelled"


def test_a_bystander_is_served_among_clients_that_leave_or_stop_reading(tiny: Server) -> None:
    ask = {"prompt": [5, 6, 7], "max_tokens": 100, "temperature": 0, "ignore_eos": True}
    expected = tiny.post("/v1/completions", **ask)["choices"]
    with ExitStack() as stack:
        for _ in range(50):
            stack.enter_context(send(tiny, ask | {"stream": True, "logprobs": 64}))
        for index in range(2000):
            with send(tiny, ask | {"stream": index % 2 == 0}) as connection:
                if index % 200 == 0:
                    connection.recv(1)
        assert tiny.post("/v1/completions", **ask)["choices"] == expected
        # The unread streams hold no page either: no worker waits for a client.
        eventually(tiny.is_idle, "the workers have finished")


def test_losing_the_last_worker_is_an_error_and_no_finish(tmp_path: Path) -> None:
    # With its model gone, the worker cannot be restarted.
    model = tmp_path / "model"
    model.symlink_to(FIXTURES / "llama3")
    with serve(tmp_path, model, "--prefill 0 --decode 0 --both 1 --kv-tokens 4096") as server:
        [worker] = server.workers()
        ask = {"prompt": [[5, 6]] * 2048, "max_tokens": 100, "ignore_eos": True}
        with server.open_stream("/v1/completions", **ask) as stream:
            next(stream)
            model.unlink()
            os.kill(worker["pid"], signal.SIGKILL)
            assert list(stream)[-1]["error"]["code"] == 503
        refused = server.http.post("/v1/completions", json={"prompt": [5]})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [server.http.get(path).status_code for path in ("/health", "/ready", "/health_generate")] == [
            200,
            503,
            503,
        ]


def test_stopping_lets_an_open_stream_finish(tmp_path: Path) -> None:
    with serve(tmp_path, MODEL, f"{ONE_WORKER} --shutdown-timeout-seconds {PATIENCE}") as server:
        with server.open_stream("/v1/completions", **ENDLESS | {"max_tokens": 30}) as stream:
            next(stream)
            server.process.terminate()
            rest = list(stream)
        assert (len(rest), rest[-1]["choices"][0]["finish_reason"]) == (29, "length")
        assert server.process.wait(PATIENCE) == 0


def test_stopping_aborts_a_stream_that_outlasts_the_timeout(tmp_path: Path) -> None:
    with serve(tmp_path, MODEL, f"{ONE_WORKER} --shutdown-timeout-seconds 0.1") as server:
        with server.open_stream("/v1/completions", **ENDLESS) as stream:
            next(stream)
            server.process.terminate()
            assert list(stream)[-1]["choices"][0]["finish_reason"] == "abort"
        assert server.process.wait(PATIENCE) == 0
