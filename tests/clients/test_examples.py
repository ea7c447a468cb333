"""The programs in examples/ do what they say."""

import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from harness import ROOT, Server, serve

EMBEDDING_MODEL = os.environ.get("BATON_TEST_EMBEDDING_MODEL", "sentence-transformers/all-MiniLM-L6-v2")


def run(name: str, server: Server, *arguments: str) -> str:
    """Gives what a program prints. It runs in this process, which has spent the seconds to import its client."""
    path = str(ROOT / "examples" / f"{name}.py")
    variables = {"BATON_URL": server.url, "BATON_GRPC": server.grpc_address, "no_proxy": "*"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sys, "argv", [path, *arguments]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path, run_name="__main__")
    return printed.getvalue()


def test_chat(split: Server) -> None:
    printed = run("chat", split)
    assert "Paris" in printed and "Rome" in printed
    (_, first_prompt), (cached, _) = re.findall(r"\((\d+) of (\d+) prompt", printed)
    assert int(cached) > int(first_prompt) - 16


@pytest.mark.parametrize("api", ["responses", "chat"])
def test_an_agent_finishes_a_task_that_needs_two_calls(granite: Server, api: str) -> None:
    *calls, answer = run("agent", granite, api).splitlines()
    assert calls == ["find_city(Ada)", "get_weather(Oslo)"]
    assert "-7" in answer
    route = {"responses": "/v1/responses", "chat": "/v1/chat/completions"}[api]
    assert f'baton_http_responses_total{{route="{route}",status="200"}}' in granite.http.get("/metrics").text


def test_grpc_chat(split: Server) -> None:
    answer, usage = run("grpc_chat", split).splitlines()
    assert "Paris" in answer and re.fullmatch(r"[1-9]\d* prompt tokens, [1-9]\d* generated", usage)


def test_retrieval(tmp_path: Path) -> None:
    with serve(tmp_path, EMBEDDING_MODEL, "") as server:
        best, second = run("retrieval", server).splitlines()
    assert {"yeast" in best, "yeast" in second} == {True, False} and "bread" in (best + second).lower()
