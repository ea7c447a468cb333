"""`baton batch`: against real clusters, and against a scripted server for the failures that those give only by chance."""

import json
import os
import pty
import signal
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
from anthropic.types import Message, TextBlock
from harness import BINARY, FIXTURES, PATIENCE, Json, Server, eventually, serve
from openai.types import BatchError, Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

TINY = FIXTURES / "llama3"


def line(custom_id: object, url: str = "/v1/completions", **body: Any) -> bytes:
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode() + b"\n"


def tiny_body(index: int) -> Json:
    return {"prompt": [5, 6, 7 + index], "max_tokens": 24, "ignore_eos": True, "seed": index, "return_token_ids": True}


class Job:
    """An input and an output in a folder of their own."""

    def __init__(self, folder: Path):
        folder.mkdir()
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines: bytes) -> None:
        self.input.write_bytes(b"".join(lines))

    def command(self, flags: str) -> list[Any]:
        return [BINARY, "batch", self.input, "-o", self.output, *flags.split()]

    def run(self, flags: str, status: int = 0) -> str:
        ended = subprocess.run(self.command(flags), check=False, capture_output=True, text=True, timeout=PATIENCE)
        assert ended.returncode == status, ended.stderr
        assert {path.name for path in self.input.parent.iterdir()} <= {"in.jsonl", "out.jsonl"}
        return ended.stderr

    @contextmanager
    def start(self, flags: str) -> Iterator[subprocess.Popen[str]]:
        with subprocess.Popen(self.command(flags), stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def wait_for_a_result(self) -> None:
        eventually(lambda: self.output.exists() and b"\n" in self.output.read_bytes(), "a line has its result")

    def results(self) -> list[Json]:
        return [json.loads(text) for text in self.output.read_bytes().splitlines()]

    def by_id(self) -> dict[str, Json]:
        results = {result["custom_id"]: result for result in self.results()}
        assert len(results) == len(self.results()), "a line is doubled"
        return results

    def bodies(self) -> dict[str, Json]:
        assert all(result["error"] is None for result in self.results()), self.results()
        return {custom_id: result["response"]["body"] for custom_id, result in self.by_id().items()}

    def token_ids(self) -> dict[str, list[int]]:
        return {custom_id: body["choices"][0]["token_ids"] for custom_id, body in self.bodies().items()}


@pytest.fixture
def job(tmp_path: Path) -> Job:
    return Job(tmp_path / "job")


@pytest.fixture(scope="module")
def expected(tiny: Server) -> dict[str, list[int]]:
    """The tokens of some requests, each sent alone."""
    return {
        str(index): tiny.post("/v1/completions", **tiny_body(index))["choices"][0]["token_ids"] for index in range(24)
    }


def tiny_lines(expected: dict[str, list[int]]) -> list[bytes]:
    return [line(custom_id, **tiny_body(int(custom_id))) for custom_id in expected]


# A status, headers and a body, or None to hang up.
Reply = tuple[int, dict[str, str], object] | None
DONE: Reply = (200, {}, {"choices": [{"finish_reason": "stop"}]})


@contextmanager
def scripted(answer: Callable[[Json], Reply]) -> Iterator[str]:
    """A server that is always ready. `answer` gets each body, with the priority's header under the key `header`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply(DONE)

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            self.reply(answer(body | {"header": self.headers["x-vllm-priority"]}))

        def reply(self, reply: Reply) -> None:
            if reply:
                status, headers, body = reply
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body, indent=1).encode())

    class Listener(ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"--url 127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_each_route_gives_what_a_direct_call_gives(split: Server, job: Job) -> None:
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}
    job.write(
        line("chat", "/v1/chat/completions", **chat),
        line("responses", "/v1/responses", input="Hi", max_output_tokens=3, temperature=0),
        line("messages", "/v1/messages", **chat),
        line("text", prompt="One, two,", max_tokens=1),
        line("embedding", "/v1/embeddings", input="Hi"),
        line("tokens", "/tokenize", prompt="Hi"),
        line("sglang", "/generate", text=["a", "b"], sampling_params={"max_new_tokens": 1}),
    )
    job.run(f"--url {split.url}/v1")
    bodies = job.bodies()
    text = split.post("/v1/chat/completions", **chat)["choices"][0]["message"]["content"]
    assert ChatCompletion.model_validate(bodies["chat"]).choices[0].message.content == text
    assert Response.model_validate(bodies["responses"]).output_text == text
    assert Message.model_validate(bodies["messages"]).content == [TextBlock(type="text", text=text)]
    # The window is sized from these.
    assert all(bodies[name]["timings"]["queue_ms"] >= 0 for name in ("chat", "responses", "messages", "text"))
    assert Completion.model_validate(bodies["text"]).id == job.by_id()["text"]["response"]["request_id"]
    embedding = split.post("/v1/embeddings", input="Hi")["data"][0]["embedding"]
    assert CreateEmbeddingResponse.model_validate(bodies["embedding"]).data[0].embedding == embedding
    assert bodies["tokens"]["tokens"] == split.tokenize("Hi")
    assert len(bodies["sglang"]) == 2


def test_a_bad_line_gets_an_error_with_its_number_and_the_others_run(tiny: Server, job: Job) -> None:
    good = tiny_body(0)
    cases = [
        (b"\xef\xbb\xbf" + line("first", **good).replace(b"\n", b"\r\n"), None),
        (b" \r\n", None),
        (line("cut", **good)[:40] + b"\n", "invalid_json_line"),
        (b'["a", "b"]\n', "invalid_json_line"),
        (line("cafe", **good).replace(b"cafe", b"caf\xe9"), "invalid_encoding"),
        (b"x" * (1 + (64 << 20)) + b"\n", "line_too_long"),
        (line("first", **good), "duplicate_custom_id"),
        (line(None, **good), "invalid_custom_id"),
        (line("get", **good).replace(b"POST", b"GET"), "invalid_method"),
        (line("flush", "/flush_cache"), "invalid_url"),
        (b'{"custom_id": "empty", "url": "/v1/completions"}\n', "invalid_body"),
        (line("stream", **good, stream=True), "invalid_body"),
        (line("top_p", **good, top_p=2), "http_error"),
        (line("model", **good, model="other"), "http_error"),
        (line('la"st\né', **good).rstrip(), None),
    ]
    job.write(*(text for text, _ in cases))
    assert "2 lines succeeded and 12 failed" in job.run(f"--url {tiny.url}")
    errors = [BatchError.model_validate(result["error"]) for result in job.results() if result["error"]]
    assert {error.line: error.code for error in errors} == {n: code for n, (_, code) in enumerate(cases, 1) if code}
    assert all(str(error.message).startswith(f"line {error.line}: ") for error in errors)
    assert {result["custom_id"] for result in job.results() if not result["error"]} == {"first", 'la"st\né'}
    refused = next(result for result in job.results() if result["custom_id"] == "top_p")
    assert (refused["response"]["status_code"], refused["response"]["body"]["error"]["param"]) == (400, "top_p")


def test_a_killed_run_resumes_and_only_on_its_own_output(tiny: Server, job: Job, expected: Json) -> None:
    job.write(b"not JSON\n", *tiny_lines(expected))
    url = f"--url {tiny.url}"
    answers_left, is_stuck, is_killed = iter(range(3)), threading.Event(), threading.Event()

    def pass_on_a_few(body: Json) -> Reply:
        if next(answers_left, None) is not None:
            return 200, {}, tiny.post("/v1/completions", **body)
        is_stuck.set()
        is_killed.wait(PATIENCE)
        return None

    with scripted(pass_on_a_few) as proxy:
        with job.start(f"{proxy} --concurrency 1"):
            assert is_stuck.wait(PATIENCE)
            assert "another `baton batch` is writing" in job.run(url, 1)
        is_killed.set()
    assert len(job.results()) == 4
    # A kill seldom lands inside the one write of a line, so the last line is cut here.
    killed = job.output.read_bytes()[:-20]
    job.output.write_bytes(killed)
    job.run(url)
    complete = job.output.read_bytes()
    assert complete.startswith(killed[: killed.rindex(b"\n")])
    bad, *answers = job.by_id().values()
    assert bad["error"]["line"] == 1
    assert {each["custom_id"]: each["response"]["body"]["choices"][0]["token_ids"] for each in answers} == expected

    # With nothing left to send, the model is not even looked for.
    assert "24 lines succeeded and 1 failed" in job.run(f"--model {job.input.parent}/none")
    job.write(b"still not JSON\n", *tiny_lines(expected))
    assert "the input has changed" in job.run(url, 1)
    assert job.output.read_bytes() == complete
    job.output = job.input
    assert "is not a result of `baton batch`" in job.run(url, 1)
    job.output = Path("-")
    assert "is not a regular file" in job.run(url, 1)


def test_it_serves_a_model_itself_and_shows_a_bar_on_a_terminal(job: Job, expected: Json) -> None:
    job.write(*tiny_lines(expected))
    command = job.command(f"--model {TINY} -- --threads 1 --kv-tokens 8192 --worker-timeout-ms 60000")
    command += ["--default-chat-template-kwargs", '{"spaces": "are kept"}']
    ours, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        # The read fails once the workers, which share the terminal, have gone too.
        with suppress(OSError), open(ours, "rb", buffering=0) as screen:
            while more := screen.read(4096):
                shown += more
    assert process.returncode == 0 and b"/24 0 failed" in shown, shown
    assert job.token_ids() == expected


def test_it_obeys_its_key_and_outlasts_a_restart_of_the_router(tmp_path: Path, job: Job, expected: Json) -> None:
    keys = tmp_path / "keys.json"
    # One router's allowance is too small for the file, so the run cannot end before the restart.
    limits = {"max_concurrent_requests": 2, "requests_per_minute": len(expected) - 1, "min_priority": 10}
    keys.write_text(json.dumps([{"name": "nightly", "key": "sk-nightly"} | limits]))
    job.write(*tiny_lines(expected))
    with serve(tmp_path, TINY, f"--kv-tokens 8192 --prefill 0 --decode 0 --both 1 --keys {keys}") as server:
        flags = f"--url {server.url} --api-key sk-nightly"
        assert "401" in job.run(f"--url {server.url}", 1)
        assert "min_priority" in job.run(f"{flags} --priority 5", 1)
        assert job.results() == []
        with job.start(flags) as running:
            job.wait_for_a_result()
            server.process.kill()
            server.process.wait()
            assert running.stderr and any("waiting for the router" in text for text in running.stderr)
            server.process = subprocess.Popen(server.process.args, stderr=subprocess.DEVNULL)
            assert running.wait(PATIENCE) == 0
    assert job.token_ids() == expected
    job.output.unlink()
    assert "cannot reach a router" in job.run(flags, 1)


def test_lines_go_by_shared_prefix_and_at_low_priority(job: Job) -> None:
    seen: list[Json] = []

    def answer(body: Json) -> Reply:
        seen.append(body)
        return DONE

    job.write(*(line(str(n), "/generate", text="abc"[n % 3] * 200 + str(n), priority=5) for n in range(9)))
    with scripted(answer) as url:
        job.run(f"{url} --concurrency 1")
    order = "".join(body["text"][0] for body in seen)
    assert sorted([order[:3], order[3:6], order[6:]]) == ["aaa", "bbb", "ccc"]
    assert {(body["header"], body["priority"]) for body in seen} == {("1000", -1000)}


def test_a_flag_outranks_the_variable_of_the_other_target(job: Job, monkeypatch: pytest.MonkeyPatch) -> None:
    job.write(line("a", prompt="a"))
    absent = job.input.parent / "none"
    with scripted(lambda _: DONE) as url:
        assert "cannot be used with --model" in job.run(f"{url} --model {absent}", 2)
        monkeypatch.setenv("BATON_MODEL", str(absent))
        assert "cannot be used with --model" in job.run(f"{url} -- --threads 1", 2)
        job.run(url)
        job.output.unlink()
        monkeypatch.setenv("BATON_URL", url.split()[1])
        assert "cannot be used with --model" in job.run("", 2)
        assert str(absent) in job.run(f"--model {absent}", 1)


def test_a_prompt_counts_with_its_cached_tokens_in_each_spelling(job: Job) -> None:
    usages = [
        {"prompt_tokens": 20, "prompt_tokens_details": {"cached_tokens": 16}, "completion_tokens": 3},
        {"input_tokens": 20, "input_tokens_details": {"cached_tokens": 16}, "output_tokens": 3},
        {"input_tokens": 4, "cache_read_input_tokens": 16, "output_tokens": 3},
    ]
    job.write(*(line(str(n), usage=usage) for n, usage in enumerate(usages)))
    with scripted(lambda body: (200, {}, body)) as url:
        assert "prompt_tokens=60 output_tokens=9" in job.run(url)


def test_what_may_pass_is_sent_again_and_what_cannot_is_recorded(job: Job) -> None:
    soon, final = {"retry-after": "0"}, {"x-should-retry": "false"}
    late = b'   {"type": "error", "error": {"type": "rate_limit_error"}}'
    # Each name has its first replies, and then the code of its error.
    scripts: dict[str, tuple[list[Reply], str | None]] = {
        "full": ([(429, soon, {})] * 5, None),
        "no worker": ([(503, soon, {})], None),
        "late refusal": ([(200, soon | {"content-length": "999"}, late)], None),
        "proxy": ([(502, {}, b"<html>"), None], None),
        "aborted": ([(200, {}, {"choices": [{"finish_reason": "abort"}]})], None),
        "aborted in a list": ([(200, {}, [{"meta_info": {"finish_reason": {"type": "abort"}}}])], None),
        "aborted response": ([(200, {}, {"status": "cancelled"})], None),
        "aborted message": ([(200, {}, {"type": "message", "stop_reason": None})], None),
        "never fits": ([(429, final, {})], "http_error"),
        "poison": ([(500, final, {})], "http_error"),
        "late error": ([(200, {}, {"error": {"message": "no"}, "code": 400})], "http_error"),
        "always lost": ([None] * 4, "connection_error"),
    }
    calls: Counter[str] = Counter()

    def answer(body: Json) -> Reply:
        calls[body["prompt"]] += 1
        return [*scripts[body["prompt"]][0], DONE][calls[body["prompt"]] - 1]

    job.write(*(line(name, prompt=name) for name in scripts))
    with scripted(answer) as url:
        job.run(url)
    codes = {name: result["error"] and result["error"]["code"] for name, result in job.by_id().items()}
    assert codes == {name: code for name, (_, code) in scripts.items()}
    assert calls == {name: len(replies) + (code is None) for name, (replies, code) in scripts.items()}


def test_a_run_that_gives_up_or_is_stopped_leaves_its_lines_for_the_next(job: Job) -> None:
    job.write(*(line(str(n), prompt="a") for n in range(3)))
    refused: list[Json] = []

    def refuse(body: Json) -> Reply:
        refused.append(body)
        return 503, {"retry-after": "5"}, {"error": {"message": "no worker is available"}}

    with scripted(refuse) as url:
        assert "no worker is available" in job.run(f"{url} --retry-seconds 1 --concurrency 2", 1)
    assert (len(refused), job.results()) == (2, [])

    asked, may_answer = threading.Event(), threading.Event()

    def answer_later(_: Json) -> Reply:
        asked.set()
        may_answer.wait(PATIENCE)
        return DONE

    with scripted(answer_later) as url:
        with job.start(f"{url} --concurrency 1") as running:
            assert asked.wait(PATIENCE) and running.stderr
            running.send_signal(signal.SIGINT)
            assert any("finishing open requests" in text for text in running.stderr)
            may_answer.set()
            assert running.wait(PATIENCE) == 1 and "lines left" in running.stderr.read()
        assert job.results()
        job.run(url)
    assert job.bodies().keys() == {"0", "1", "2"}
