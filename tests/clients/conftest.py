"""The servers that the tests share, and a gRPC client generated from `proto/`."""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import grpc
import pytest
from grpc_tools import protoc
from harness import FIXTURES, MODEL, ROOT, TOOL_MODEL, Server, eventually, serve

COMMON = "--kv-tokens 8192 --max-model-len 2048"


@pytest.fixture(scope="session")
def split(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A prefill and a decode worker with a real model."""
    flags = f"{COMMON} --disaggregate always --trust-request-chat-template"
    flags += ' --default-chat-template-kwargs {"greeting":"Hello","name":"you"}'
    with serve(tmp_path_factory.mktemp("split"), MODEL, flags) as server:
        yield server
        assert sum(worker["transfer"]["bytes_received"] for worker in server.workers()) > 0, "nothing was split"


@pytest.fixture(scope="session")
def single(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """One worker, whose results the split cluster must repeat exactly."""
    with serve(tmp_path_factory.mktemp("single"), MODEL, f"{COMMON} --prefill 0 --decode 0 --both 1") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A generated model with no tokenizer, split."""
    model = FIXTURES / "llama3"
    flags = f"--kv-tokens 8192 --disaggregate always --adapter-dir {model / 'adapters'}"
    with serve(tmp_path_factory.mktemp("tiny"), model, flags) as server:
        yield server


@pytest.fixture(scope="session")
def granite(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A prefill and a decode worker with a real model that calls tools unforced."""
    with serve(tmp_path_factory.mktemp("granite"), TOOL_MODEL, f"{COMMON} --disaggregate always") as server:
        yield server
        assert sum(worker["transfer"]["bytes_received"] for worker in server.workers()) > 0, "nothing was split"


@pytest.fixture(autouse=True)
def nothing_is_left_held(request: pytest.FixtureRequest) -> Iterator[None]:
    shared = ("split", "single", "tiny", "granite")
    servers = [request.getfixturevalue(name) for name in shared if name in request.fixturenames]
    yield
    for server in servers:
        eventually(server.is_idle, "no request runs and no page is held")


@pytest.fixture(scope="session")
def pb(tmp_path_factory: pytest.TempPathFactory) -> ModuleType:
    """The messages of `baton.v1`."""
    out = tmp_path_factory.mktemp("generated")
    outputs = [f"--python_out={out}", f"--grpc_python_out={out}"]
    assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", *outputs, "baton/v1/inference.proto"]) == 0
    sys.path.insert(0, str(out))
    return importlib.import_module("baton.v1.inference_pb2")


@pytest.fixture(scope="session")
def stub_type(pb: ModuleType) -> Any:
    return importlib.import_module(f"{pb.__name__}_grpc").InferenceStub


@pytest.fixture(scope="session")
def admin_type(pb: ModuleType) -> Any:
    return importlib.import_module(f"{pb.__name__}_grpc").AdminStub


@pytest.fixture
def channel(split: Server) -> Iterator[grpc.Channel]:
    with grpc.insecure_channel(split.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.fixture
def stub(stub_type: Any, channel: grpc.Channel) -> Any:
    return stub_type(channel)
