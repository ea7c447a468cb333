"""`baton.v1`, through a client generated from `proto/` and through grpcurl."""

import json
import queue
import shutil
import subprocess
from pathlib import Path
from typing import Any

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from harness import FIXTURES, PATIENCE, Server, serve


def test_generate_gives_what_http_gives(split: Server, single: Server, stub: Any, pb: Any) -> None:
    prompt = list(stub.Tokenize(pb.TokenizeRequest(text="The quick brown fox")).token_ids)
    sampling = {"max_tokens": 5, "n": 2, "seed": 9, "ignore_eos": True}
    output = {"logprobs": {"top": 2}, "prompt_logprobs": {}, "prompt_logprobs_start": 2, "entropy": True, "text": True}
    first, *rest = stub.Generate(pb.GenerateRequest(token_ids=prompt, sampling=sampling, output=output, request_id="g"))
    assert (first.request_id, first.prompt.logprobs_start) == ("g", 2)
    assert [entry.token_id for entry in first.prompt.logprobs] == prompt[2:]
    assert [message.HasField("usage") for message in rest] == [False] * 9 + [True]
    assert (rest[-1].usage.prompt_tokens, rest[-1].usage.completion_tokens) == (len(prompt), 10)
    assert rest[-1].timings.first_token_ms > 0

    params = sampling | {"logprobs": 2}
    for choice in single.post("/inference/v1/generate", token_ids=prompt, sampling_params=params)["choices"]:
        messages = [message for message in rest if message.index == choice["index"]]
        assert [token for message in messages for token in message.token_ids] == choice["token_ids"]
        expected = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert [message.logprobs[0].logprob for message in messages] == pytest.approx(expected, rel=1e-6)
        assert all(len(message.entropy) == 1 and len(message.logprobs[0].top) == 2 for message in messages)
        assert messages[-1].finish_reason == pb.FINISH_REASON_LENGTH
        text = stub.Detokenize(pb.DetokenizeRequest(token_ids=choice["token_ids"], skip_special_tokens=True)).text
        assert "".join(message.text for message in messages) == text


def test_constraints_and_stops(stub: Any, pb: Any) -> None:
    ask = {"token_ids": [5, 6], "constraint": {"choice": {"values": ["red wine"]}}, "output": {"text": True}}
    messages = list(stub.Generate(pb.GenerateRequest(**ask, sampling={"stop": ["win"]})))
    assert "".join(message.text for message in messages) == "red "
    assert (messages[-1].finish_reason, messages[-1].stop_text) == (pb.FINISH_REASON_STOP, "win")


def test_the_text_keeps_its_stop_only_if_asked(stub: Any, pb: Any) -> None:
    def text(**output: bool) -> str:
        sampling = {"logit_bias": {2: 100}}
        messages = stub.Generate(pb.GenerateRequest(token_ids=[5], sampling=sampling, output={"text": True} | output))
        return "".join(message.text for message in messages)

    assert text(include_stop_str_in_output=True) == text(skip_special_tokens=False) == ""
    assert text(include_stop_str_in_output=True, skip_special_tokens=False) == "<|im_end|>"


def test_embed(split: Server, stub: Any, pb: Any) -> None:
    reply = stub.Embed(pb.EmbedRequest(inputs=[{"token_ids": [5, 6, 7]}, {"token_ids": [8]}]))
    expected = split.post("/encode", input_ids=[[5, 6, 7], [8]])
    for ours, theirs in zip(reply.embeddings, expected, strict=True):
        assert list(ours.values) == pytest.approx(theirs["embedding"], rel=1e-6)
    assert reply.usage.prompt_tokens == 4
    assert stub.Embed.future(pb.EmbedRequest(inputs=[{"token_ids": [5]}, {}])).details().startswith("inputs[1]: ")


def test_what_is_said_of_the_prompt_can_come_in_pieces(stub: Any, pb: Any) -> None:
    def results(**output: int) -> list[Any]:
        wanted = {"prompt_logprobs": {}, "hidden_states": True} | output
        messages = stub.Generate(pb.GenerateRequest(token_ids=range(5, 12), sampling={"max_tokens": 1}, output=wanted))
        return [message.prompt for message in messages if message.HasField("prompt")]

    [whole], pieces = results(), results(prompt_positions_per_message=3)
    assert [(piece.logprobs_start, len(piece.hidden_states)) for piece in pieces] == [(1, 3), (4, 3), (7, 1)]
    assert [entry for piece in pieces for entry in piece.logprobs] == list(whole.logprobs)
    assert [state for piece in pieces for state in piece.hidden_states] == list(whole.hidden_states)


def test_abort_and_cancel(stub: Any, pb: Any) -> None:
    endless = pb.GenerateRequest(token_ids=[5, 6], sampling={"ignore_eos": True})
    aborted, cancelled = stub.Generate(endless), stub.Generate(endless)
    request_id = next(aborted).request_id
    next(cancelled)
    assert stub.Abort(pb.AbortRequest(request_ids=[request_id])).aborted == 1
    assert list(aborted)[-1].finish_reason == pb.FINISH_REASON_ABORT
    assert cancelled.cancel()


def test_model_info_and_health(stub: Any, pb: Any, channel: grpc.Channel) -> None:
    info = stub.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.name, info.vocab_size, info.max_model_len, info.has_tokenizer) == ("m", 49152, 2048, True)
    assert list(stub.ListModels(pb.ListModelsRequest()).models) == [info]
    for service in ("", "baton.v1.Inference"):
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=service), PATIENCE)
        assert any(reply.status == health_pb2.HealthCheckResponse.SERVING for reply in watch)
        watch.cancel()


def test_watches_and_reflection_do_not_hold_up_a_stop(tmp_path: Path) -> None:
    flags = "--prefill 0 --decode 0 --both 1 --kv-tokens 4096 --shutdown-timeout-seconds 3600"
    status = health_pb2.HealthCheckResponse
    with (
        serve(tmp_path, FIXTURES / "llama3", flags) as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        requests = [health_pb2.HealthCheckRequest(service=name) for name in ("", "baton.v1.Inference", "absent")]
        assert health.Check.future(requests[2]).code() == grpc.StatusCode.NOT_FOUND
        watches = [health.Watch(request, PATIENCE) for request in requests]
        assert [next(watch).status for watch in watches] == [status.SERVING, status.SERVING, status.SERVICE_UNKNOWN]
        questions: queue.Queue[bytes | None] = queue.Queue()
        list_services = b"\x3a\x00"
        questions.put(list_services)
        reflect = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
        reflection = reflect(iter(questions.get, None), PATIENCE)
        assert b"baton.v1.Inference" in next(reflection)

        server.process.terminate()
        assert [[reply.status for reply in watch] for watch in watches] == [[status.NOT_SERVING]] * 2 + [[]]
        assert server.process.wait(PATIENCE / 2) == 0
        questions.put(None)


@pytest.mark.parametrize(
    ("fields", "code", "field"),
    [
        ({"token_ids": []}, grpc.StatusCode.INVALID_ARGUMENT, "token_ids"),
        ({"token_ids": [49152]}, grpc.StatusCode.INVALID_ARGUMENT, "token_ids"),
        ({"sampling": {"temperature": float("nan")}}, grpc.StatusCode.INVALID_ARGUMENT, "sampling.temperature"),
        ({"constraint": {"regex": "("}}, grpc.StatusCode.INVALID_ARGUMENT, "constraint"),
        ({"images": [{"data": b"x"}]}, grpc.StatusCode.INVALID_ARGUMENT, "images"),
        ({"model": "other"}, grpc.StatusCode.NOT_FOUND, "model"),
    ],
    ids=str,
)
def test_an_error_names_its_field(stub: Any, pb: Any, fields: Any, code: grpc.StatusCode, field: str) -> None:
    with pytest.raises(grpc.RpcError) as refused:
        next(stub.Generate(pb.GenerateRequest(**{"token_ids": [5]} | fields)))
    assert (refused.value.code(), refused.value.details().split(":")[0]) == (code, field)


def test_grpcurl_needs_only_reflection(split: Server) -> None:
    assert shutil.which("grpcurl"), "grpcurl is not on the PATH"

    def grpcurl(*arguments: str) -> str:
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True, timeout=PATIENCE)

    assert grpcurl(split.grpc_address, "list").split() == ["baton.v1.Inference", "grpc.health.v1.Health"]
    ask = {"token_ids": [5, 6], "sampling": {"temperature": 0, "max_tokens": 3}}
    printed = grpcurl("-d", json.dumps(ask), split.grpc_address, "baton.v1.Inference/Generate")
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    expected = split.post("/inference/v1/generate", token_ids=ask["token_ids"], sampling_params=ask["sampling"])
    assert [token for message in messages for token in message["tokenIds"]] == expected["choices"][0]["token_ids"]
