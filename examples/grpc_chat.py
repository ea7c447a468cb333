"""Streams the answer to a chat over gRPC. It needs `pip install grpcio grpcio-tools`."""

import json
import os
import sys
from pathlib import Path

import grpc

# This compiles the proto at the start. A larger program would run protoc when it is built.
sys.path.append(str(Path(__file__).resolve().parents[1] / "proto"))
pb, services = grpc.protos_and_services("baton/v1/inference.proto")

with grpc.insecure_channel(os.environ.get("BATON_GRPC", "localhost:8001")) as channel:
    baton = services.InferenceStub(channel)
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    prompt = baton.Tokenize(pb.TokenizeRequest(chat=json.dumps(chat))).token_ids

    request = pb.GenerateRequest(token_ids=prompt, sampling={"temperature": 0, "max_tokens": 32}, output={"text": True})
    for message in baton.Generate(request):
        print(message.text, end="", flush=True)
    print(f"\n{message.usage.prompt_tokens} prompt tokens, {message.usage.completion_tokens} generated")
