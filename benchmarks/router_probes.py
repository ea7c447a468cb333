"""What a router costs before workers that compute nothing. Only the router's own process is counted."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable

from probes import words
from processes import MODEL_NAME, Json, Server
from setups import Lab

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

OPEN_STREAMS = 10_000


def request(prompt_words: int, max_tokens: int, stream: bool) -> bytes:
    options = {"max_tokens": max_tokens, "stream": stream, "ignore_eos": True}
    body = json.dumps({"model": MODEL_NAME, "prompt": words(prompt_words)} | options).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    return head + b"content-length: %d\r\n\r\n%s" % (len(body), body)


async def send(connection: Connection, message: bytes) -> bytes:
    connection[1].write(message)
    head = await connection[0].readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise OSError(head + await connection[0].read(300))
    return head


async def exchange(connection: Connection, message: bytes) -> None:
    length = re.search(rb"(?i)content-length: *(\d+)", await send(connection, message))
    body = await (connection[0].readexactly(int(length[1])) if length else connection[0].readuntil(b"\r\n0\r\n\r\n"))
    if b'"length"' not in body[-2000:]:
        raise OSError(f"an answer did not run to its end: {body[-300:]!r}")


def connect(server: Server) -> Awaitable[Connection]:
    return asyncio.open_connection("127.0.0.1", server.port, limit=1 << 24)


def cpu_us(server: Server, clients: int, rounds: int, make: Callable[[], bytes]) -> float:
    """The router's CPU time for each request, over kept-alive connections."""
    messages = [[make() for _ in range(rounds)] for _ in range(clients)]

    async def client(own: list[bytes]) -> None:
        connection = await connect(server)
        for message in own:
            await exchange(connection, message)
        connection[1].close()

    async def run() -> None:
        await asyncio.wait_for(asyncio.gather(*map(client, messages)), 120)

    before = server.cpu_seconds()
    asyncio.run(run())
    return 1e6 * (server.cpu_seconds() - before) / (clients * rounds)


def per_request(_: Lab, server: Server) -> Json:
    """A prompt of 1 KB and an answer of two tokens, the shortest that needs both workers."""
    cpu_us(server, 32, 10, lambda: request(200, 2, False))
    return {"cpu_us": cpu_us(server, 32, 200, lambda: request(200, 2, False))}


def per_burst_token(_: Lab, server: Server) -> Json:
    return {"cpu_us": cpu_us(server, 32, 10, lambda: request(8, 1000, True)) / 1000}


def per_paced_token(_: Lab, server: Server) -> Json:
    return {"cpu_us": cpu_us(server, 128, 1, lambda: request(8, 200, True)) / 200}


def open_streams(_: Lab, server: Server) -> Json:
    async def run() -> float:
        opening = asyncio.Semaphore(200)

        async def hold() -> Connection:
            async with opening:
                connection = await connect(server)
                await send(connection, request(32, 1000, True))
            await connection[0].readuntil(b"data:")
            return connection

        connections = await asyncio.wait_for(asyncio.gather(*(hold() for _ in range(OPEN_STREAMS))), 120)
        await asyncio.sleep(2)
        memory = server.pss_mb()
        for _, writer in connections:
            writer.close()
        return memory

    return {"pss_mb": asyncio.run(run())}
