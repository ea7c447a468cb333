"""OpenVINO GenAI's continuous batching behind streamed completions, since the library has no server of its own.

It always decodes greedily and to `max_tokens`, which is all that the benchmarks ask for.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import openvino_genai as genai
from mock_http_worker import STREAM_HEAD, event, whole
from processes import MODEL_NAME


@dataclass
class Answer:
    handle: Any
    writer: asyncio.StreamWriter
    prompt_tokens: int
    max_tokens: int
    tokens: int = 0


class Engine:
    def __init__(self, folder: str, threads: int, step_tokens: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 1, step_tokens
        # Its default stores keys and values in 8 bits, and the comparison is of 16.
        properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": "f16"}
        self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self.tokenizer = self.pipeline.get_tokenizer()
        self.answers: list[Answer] = []
        self.has_work = asyncio.Event()
        self.request_ids = itertools.count()

    def add(self, prompt: str, max_tokens: int, writer: asyncio.StreamWriter) -> None:
        ids = self.tokenizer.encode(prompt).input_ids
        settings = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True, apply_chat_template=False)
        handle = self.pipeline.add_request(next(self.request_ids), ids, settings)
        self.answers.append(Answer(handle, writer, ids.shape[1], max_tokens))
        self.has_work.set()

    async def run(self) -> None:
        while await self.has_work.wait():
            self.pipeline.step()
            self.answers = [answer for answer in self.answers if self.goes_on(answer)]
            if not self.answers:
                self.has_work.clear()
            # A connection takes several turns of the loop to become a request.
            for _ in range(8):
                await asyncio.sleep(0)

    def goes_on(self, answer: Answer) -> bool:
        if answer.writer.is_closing():
            answer.handle.cancel()
            return False
        while answer.handle.can_read():
            for token in (token for output in answer.handle.read().values() for token in output.generated_ids):
                answer.tokens += 1
                reason = "length" if answer.tokens == answer.max_tokens else None
                choice = {"index": 0, "text": f" {token}", "finish_reason": reason}
                answer.writer.write(event(json.dumps({"choices": [choice]})))
        if answer.tokens < answer.max_tokens:
            return True
        usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.tokens}
        answer.writer.write(event(json.dumps({"choices": [], "usage": usage})) + event("[DONE]") + b"0\r\n\r\n")
        return False


async def serve(args: argparse.Namespace) -> None:
    engine = Engine(args.folder, args.threads, args.step_tokens)

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                if length := re.search(rb"(?i)content-length: *([1-9]\d*)", head):
                    request = json.loads(await reader.readexactly(int(length[1])))
                    writer.write(STREAM_HEAD)
                    engine.add(request["prompt"], request["max_tokens"], writer)
                else:
                    writer.write(whole({"data": [{"id": MODEL_NAME, "object": "model"}]}))

    async with await asyncio.start_server(connection, args.host, args.port):
        await engine.run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the model, as `optimum-cli export openvino` wrote it")
    parser.add_argument("--host", required=True)
    for flag in ("--port", "--threads", "--step-tokens"):
        parser.add_argument(flag, type=int, required=True)
    asyncio.run(serve(parser.parse_args()))
