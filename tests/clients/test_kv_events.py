"""KV events, as a subscriber written for vLLM reads them: with libzmq, and into msgspec's typed structs."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pytest
import zmq
from harness import FIXTURES, PATIENCE, eventually, serve

MODEL = FIXTURES / "llama3"
TOPIC = b"kv@pod@m"


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str | None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


class Batch(msgspec.Struct, array_like=True):
    ts: float
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]
    data_parallel_rank: int | None


class Index:
    """What a gateway would believe: each block's adapter, and its tokens from the start of the sequence."""

    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket
        self.blocks: dict[int, tuple[str | None, list[int]]] = {}
        self.messages: list[list[bytes]] = []
        self.kinds: set[type] = set()

    def read(self) -> None:
        topic, sequence, payload = message = self.socket.recv_multipart()
        assert topic == TOPIC
        assert not self.messages or int.from_bytes(sequence) == int.from_bytes(self.messages[-1][1]) + 1
        self.messages.append(message)
        for event in msgspec.msgpack.decode(payload, type=Batch).events:
            self.kinds.add(type(event))
            if isinstance(event, BlockStored):
                assert len(event.token_ids) == 16 * len(event.block_hashes) and event.block_size == 16
                before = [] if event.parent_block_hash is None else self.blocks[event.parent_block_hash][1]
                for count, block in enumerate(event.block_hashes, 1):
                    assert block not in self.blocks
                    self.blocks[block] = (event.lora_name, before + event.token_ids[: 16 * count])
            elif isinstance(event, BlockRemoved):
                for block in event.block_hashes:
                    del self.blocks[block]
            else:
                self.blocks.clear()

    def wait_for(self, tokens: list[int], adapter: str | None = None) -> None:
        while (adapter, tokens) not in self.blocks.values():
            self.read()


@pytest.fixture
def context() -> Iterator[zmq.Context]:
    context = zmq.Context()
    context.setsockopt(zmq.RCVTIMEO, int(1000 * PATIENCE))
    yield context
    context.destroy(linger=0)


@pytest.mark.parametrize("baton_binds", [True, False], ids=["subscriber connects", "subscriber binds"])
def test_events_follow_the_cache(tmp_path: Path, context: zmq.Context, baton_binds: bool) -> None:
    socket = context.socket(zmq.SUB)
    socket.subscribe("kv@")
    endpoint = "tcp://*:0" if baton_binds else f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
    config = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": "tcp://*:0", "topic": "kv@pod@m"}
    flags = f"--kv-tokens 256 --disaggregate always --adapters tuned={MODEL / 'adapters/attention'}"
    with serve(tmp_path, MODEL, f"{flags} --kv-events-config {json.dumps(config, separators=(',', ':'))}") as server:
        source = server.http.get("/kv_event_sources").json()["0"]
        assert source["replay_endpoint"].startswith("tcp://127.0.0.1:"), "* must mean the router's own --host"
        if baton_binds:
            socket.connect(source["endpoint"])
        index = Index(socket)

        def run(prompt: list[int], tokens: int = 2, **options: str) -> list[int]:
            ask = {"model": "m", "token_ids": prompt, "sampling_params": {"max_tokens": tokens, "ignore_eos": True}}
            return prompt + server.post("/inference/v1/generate", **ask | options)["choices"][0]["token_ids"]

        def flush() -> None:
            eventually(server.is_idle, "no page is held")
            assert server.http.post("/flush_cache").status_code == 200

        # A subscription takes effect a moment after it is made, and earlier events are not sent.
        probes = iter(range(2, 250))
        while not socket.poll(50):
            run([next(probes)] * 20)
        flush()
        while AllBlocksCleared not in index.kinds or socket.poll(0):
            index.read()

        secret, shared = [7, 8] * 20, list(range(10, 50))
        run(secret, cache_salt="private")
        # The answer's pages are on the decode worker alone, and count like the prompt's.
        index.wait_for(run(shared, 30)[:64])
        index.wait_for(run(shared + [1] * 10)[:48])
        index.wait_for(run(shared, model="tuned")[:32], "tuned")
        assert not any(tokens[:16] == secret[:16] for _, tokens in index.blocks.values())

        for first in (60, 61):
            index.wait_for(run([first] * 230)[:224])
        while (None, shared[:16]) in index.blocks.values():
            index.read()
        assert BlockRemoved in index.kinds
        flush()
        while index.blocks:
            index.read()

        dealer = context.socket(zmq.DEALER)
        dealer.connect(source["replay_endpoint"])
        dealer.send_multipart([b"", index.messages[0][1]])
        assert [dealer.recv_multipart() for _ in index.messages] == [[b"", *message] for message in index.messages]
        assert dealer.recv_multipart() == [b"", b"", b"\xff" * 8, b""]
