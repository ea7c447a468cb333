"""gRPC's administration, and aborts, on two routers that share etcd, a key file and one worker."""

import json
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
import httpx
import pytest
from harness import BINARY, FIXTURES, PATIENCE, eventually, free_ports, salt

MODEL = FIXTURES / "gemma3"
KEYS = [
    {"name": "ops", "key": "sk-ops", "admin": True},
    {"name": "a", "key": "sk-a"},
    {"name": "b", "key": "sk-b", "private_cache": True},
]


def key(name: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer sk-{name}")]


class HeldPicture(BaseHTTPRequestHandler):
    """Keeps a request in preparation, by sending its picture only once it is released."""

    asked, released = threading.Event(), threading.Event()

    def do_GET(self) -> None:
        self.asked.set()
        self.released.wait(PATIENCE)
        self.send_response(200)
        self.end_headers()
        self.wfile.write((MODEL / "wide.png").read_bytes())


@dataclass
class Router:
    http: httpx.Client
    stub: Any
    admin: Any


@pytest.fixture(scope="module")
def picture_host() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), HeldPicture) as host:
        threading.Thread(target=host.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{host.server_port}"
        host.shutdown()


@pytest.fixture(scope="module")
def key_file(tmp_path_factory: pytest.TempPathFactory) -> Any:
    path = tmp_path_factory.mktemp("two-routers") / "keys.json"
    path.write_text(json.dumps([*KEYS, {"name": "leaver", "key": "sk-leaver", "admin": True}]))
    return path


@pytest.fixture(scope="module")
def routers(key_file: Any, picture_host: str, pb: Any, stub_type: Any, admin_type: Any) -> Iterator[list[Router]]:
    log = key_file.parent / "log"
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))

        def start(program: Any, flags: str) -> None:
            process = stack.enter_context(subprocess.Popen([program, *flags.split()], stdout=output, stderr=output))
            stack.callback(process.kill)

        etcd, peers = (f"http://127.0.0.1:{port}" for port in free_ports())
        urls = f"--listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peers}"
        start("etcd", f"--data-dir {key_file.parent}/etcd {urls} --heartbeat-interval 20 --election-timeout 100")
        common = f"--etcd {etcd} --host 127.0.0.1"
        start(BINARY, f"worker {MODEL} {common} --served-model-name m --role both --threads 1 --kv-tokens 4096")
        routers = []
        for _ in range(2):
            port, grpc_port = free_ports()
            flags = f"--keys {key_file} --known-models absent --wait-for-workers --allow-image-hosts {picture_host}"
            start(BINARY, f"router {common} --port {port} --grpc-port {grpc_port} --worker-timeout-ms 60000 {flags}")
            http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)
            stack.enter_context(http)

            def sees_the_worker(http: httpx.Client = http) -> bool:
                with suppress(httpx.TransportError):
                    return bool(http.get("/v1/cluster", headers=key("ops")).json()["workers"])
                return False

            eventually(sees_the_worker, "the router has the worker")
            channel = grpc.insecure_channel(f"127.0.0.1:{grpc_port}", [("grpc.enable_http_proxy", 0)])
            stack.enter_context(channel)
            routers.append(Router(http, stub_type(channel), admin_type(channel)))
        yield routers
    assert "panicked" not in log.read_text()


@pytest.mark.parametrize("route", ["gRPC", "/abort_requests", "/abort_request"])
def test_an_abort_reaches_a_request_that_another_router_holds(routers: list[Router], pb: Any, route: str) -> None:
    here, there = routers

    def held() -> int:
        return there.admin.GetLoads(pb.GetLoadsRequest(model="absent"), metadata=key("ops")).held_prompts["absent"]

    def abort(name: str) -> int:
        return here.stub.Abort(pb.AbortRequest(request_ids=["held"]), metadata=key(name)).aborted

    request = pb.GenerateRequest(model="absent", token_ids=[5], request_id="held")
    mine, theirs = (there.stub.GenerateUnary.future(request, metadata=key(name)) for name in "ab")
    eventually(lambda: held() == 2, "both are held")
    if route == "gRPC":
        assert abort("a") == 1
    else:
        assert here.http.post(route, json={"request_ids": ["held"], "rid": "held"}, headers=key("a")).status_code == 200
    assert "aborted" in mine.details()
    assert (abort("a"), held(), theirs.done()) == (0, 1, False)
    assert abort("ops") == 1 and "aborted" in theirs.details()


@pytest.mark.parametrize("through", [0, 1], ids=["its own router", "the other"])
def test_an_abort_reaches_a_request_that_is_being_prepared(
    routers: list[Router], picture_host: str, pb: Any, through: int
) -> None:
    HeldPicture.asked.clear()
    HeldPicture.released.clear()
    content = [{"type": "image_url", "image_url": {"url": f"http://{picture_host}/wide.png"}}]
    body = {"model": "m", "messages": [{"role": "user", "content": content}], "request_id": "slow", "max_tokens": 1}

    def chat() -> str:
        reply = routers[0].http.post("/v1/chat/completions", json=body, headers=key("a"))
        return reply.json()["choices"][0]["finish_reason"]

    with ThreadPoolExecutor() as pool:
        finish = pool.submit(chat)
        assert HeldPicture.asked.wait(PATIENCE)
        abort = pb.AbortRequest(request_ids=["slow"])
        counts = [routers[through].stub.Abort(abort, metadata=key(name)).aborted for name in "ba"]
        HeldPicture.released.set()
        assert (counts, finish.result()) == ([0, 1], "abort")
    assert chat() != "abort", "the abort outlived its call"


def test_kv_events_show_what_another_router_caches(routers: list[Router], pb: Any) -> None:
    (here, there), ops = routers, key("ops")

    def cache(name: str) -> set[int]:
        """Runs a new prompt, and gives the names that its pages have in the shared cache."""
        prompt, cache_salt = {"model": "m", "token_ids": range(5, 45)}, salt()
        request = pb.GenerateRequest(**prompt, sampling={"max_tokens": 1}, scheduling={"cache_salt": cache_salt})
        there.stub.GenerateUnary(request, metadata=key(name))
        named = here.admin.NamePages(pb.NamePagesRequest(**prompt, cache_salt=cache_salt), metadata=ops)
        assert (named.page_tokens, [len(chain.names) for chain in named.chains]) == (16, [2])
        return set(named.chains[0].names)

    earlier = cache("a")
    events = here.admin.SubscribeKvEvents(pb.SubscribeKvEventsRequest(model="m"), PATIENCE, metadata=ops)
    [worker] = here.admin.GetLoads(pb.GetLoadsRequest(), metadata=ops).workers
    pages: set[int] = set()

    def advance() -> str:
        event = next(events)
        if event.HasField("pages"):
            assert event.pages.worker_id == worker.id
            pages.difference_update(list(pages) if event.pages.reset else event.pages.removed)
            pages.update(event.pages.added)
        return event.WhichOneof("kind")

    assert list(iter(advance, "synced")) == ["pages"]
    private, later = cache("b"), cache("a")
    while not later <= pages:
        assert advance() == "pages"
    assert earlier <= pages and not private & pages
    there.admin.FlushCache(pb.FlushCacheRequest(model="m"), metadata=ops)
    while pages:
        assert advance() == "pages"
    events.cancel()
    [load] = here.admin.GetLoads(pb.GetLoadsRequest(model="m"), metadata=ops).workers
    assert (load.state, load.role, load.cached_pages) == ("ready", "both", 0)
    assert load.free_pages == load.total_pages > 0


def test_subscriptions_are_bounded_and_end_with_their_key(routers: list[Router], key_file: Any, pb: Any) -> None:
    def subscribe() -> Any:
        request = pb.SubscribeKvEventsRequest(model="m")
        return routers[1].admin.SubscribeKvEvents(request, PATIENCE, metadata=key("leaver"))

    subscriptions = [subscribe() for _ in range(16)]
    assert all(next(events).pages.reset for events in subscriptions)
    assert subscribe().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    key_file.write_text(json.dumps(KEYS))
    for events in subscriptions:
        with pytest.raises(grpc.RpcError):
            list(events)
        assert events.code() == grpc.StatusCode.UNAUTHENTICATED


def test_every_admin_call_needs_an_admin_key(routers: list[Router], pb: Any) -> None:
    for method in pb.DESCRIPTOR.services_by_name["Admin"].methods:
        call, request = getattr(routers[0].admin, method.name), getattr(pb, method.input_type.name)()
        start = call if method.server_streaming else call.future
        codes = [start(request, metadata=metadata).code() for metadata in ([], key("a"))]
        assert codes == [grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED], method.name


def test_routers_describe_themselves_and_the_model(routers: list[Router], pb: Any) -> None:
    first, second = (
        router.stub.GetModelInfo(pb.GetModelInfoRequest(model="m"), metadata=key("a")) for router in routers
    )
    assert first == second and first.weights_version
    assert first.image_token_id == json.loads((MODEL / "config.json").read_text())["boi_token_index"]
    version = routers[0].http.get("/version").json()["version"]
    for name in ("a", "ops"):
        info = routers[0].stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=key(name))
        assert (info.version, info.key_name, info.is_admin) == (version, name, name == "ops")
        assert (info.max_message_bytes, info.max_logprobs) == (32 << 20, 128)
