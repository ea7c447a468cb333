"""An SGLang worker that computes nothing, to stand behind sglang-router.

python mock_http_worker.py PORT MODEL_FOLDER prefill|decode TOKEN_INTERVAL_MS
"""

import asyncio
import contextlib
import json
import re
import sys

from processes import MODEL_NAME, Json

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def completion(finish_reason: str | None) -> Json:
    choice = {"index": 0, "text": " ok", "logprobs": None, "finish_reason": finish_reason}
    return {"id": "0" * 32, "object": "text_completion", "created": 0, "model": MODEL_NAME, "choices": [choice]}


def whole(body: Json) -> bytes:
    data = json.dumps(body).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data)


def event(data: str) -> bytes:
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data.encode())


async def serve(port: int, folder: str, role: str, interval: float) -> None:
    # The router loads a tokenizer from the path reported here, and would ask the hub for any other name.
    paths = {"model_path": folder, "tokenizer_path": folder, "served_model_name": MODEL_NAME}
    about = whole(paths | {"is_generation": True, "dp_size": 1, "data": [{"id": MODEL_NAME, "object": "model"}]})
    answer, token = whole(completion("length")), event(json.dumps(completion(None)))
    end = event(json.dumps(completion("length"))) + event("[DONE]") + b"0\r\n\r\n"
    loop = asyncio.get_running_loop()

    async def stream(writer: asyncio.StreamWriter, tokens: int) -> None:
        if not interval:
            writer.write(STREAM_HEAD + token * (tokens - 1) + end)
            return
        writer.write(STREAM_HEAD)
        for _ in range(tokens - 1):
            # All streams step together, as in an engine's batch.
            await asyncio.sleep(interval - loop.time() % interval)
            writer.write(token)
        writer.write(end)

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            # "PRI" opens HTTP/2: the router is asking whether this is a gRPC worker.
            while not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"PRI "):
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1])) if length else b""
                request = json.loads(body or "{}")
                if request.get("stream"):
                    await stream(writer, request["max_tokens"] if role == "decode" else 1)
                else:
                    writer.write(answer if request else about)

    await (await asyncio.start_server(connection, "127.0.0.1", port, backlog=1024)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]) / 1000))
