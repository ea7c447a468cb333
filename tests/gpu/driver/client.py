"""A client for a server on loopback, light enough to keep up with hundreds of streams."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from .run import Failure, Record


@asynccontextmanager
async def request(port: int, path: str, body: Record | None = None) -> AsyncIterator[asyncio.StreamReader]:
    """Gives the reply's body, which in HTTP/1.0 comes without chunk framing."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
    try:
        method, data = ("POST", json.dumps(body)) if body else ("GET", "")
        headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        writer.write(f"{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{data}".encode())
        status = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        if status != "200":
            raise Failure(f"{path} answered {status}: {(await reader.read(500)).decode(errors='replace')}")
        yield reader
    finally:
        writer.close()


async def get(port: int, path: str) -> bytes:
    async with request(port, path) as reader:
        return await reader.read()


async def stream(port: int, path: str, body: Record) -> AsyncGenerator[Record, None]:
    """One event for each token. Closing it hangs up."""
    async with request(port, path, body | {"stream": True, "temperature": 0, "ignore_eos": True}) as reader:
        async for line in reader:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                event = json.loads(line[6:])
                if "error" in event:
                    raise Failure(f"{path} streamed an error: {event['error']}")
                yield event["choices"][0]
    raise Failure(f"the stream from {path} was cut short")
