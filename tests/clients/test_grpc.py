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


def test_stop_regexes_and_bad_words(stub: Any, pb: Any) -> None:
    prompt = stub.Tokenize(pb.TokenizeRequest(text="The capital of France is")).token_ids

    def generate(**sampling: Any) -> Any:
        sampling |= {"temperature": 0, "max_tokens": 2}
        request = pb.GenerateRequest(token_ids=prompt, sampling=sampling, output={"text": True})
        return stub.GenerateUnary(request).choices[0]

    assert "Paris" in generate().text and "Paris" not in generate(bad_words=["Paris"]).text
    stopped = generate(stop_regex=["r[a-z]s"])
    assert (stopped.text, stopped.stop_text) == (" Pa", "r[a-z]s")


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


def test_a_large_result_comes_in_pieces_that_fit_a_client(tiny: Server, stub_type: Any, pb: Any) -> None:
    def results(limit: int, **output: bool) -> list[Any]:
        wanted = {"prompt_logprobs": {"top": 96, "token_ids": [90] * 1024}, "hidden_states": True} | output
        request = pb.GenerateRequest(token_ids=[*range(5, 85)] * 3, sampling={"max_tokens": 1}, output=wanted)
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", limit)]
        with grpc.insecure_channel(tiny.grpc_address, options) as channel:
            return [message.prompt for message in stub_type(channel).Generate(request) if message.HasField("prompt")]

    limit = 1_100_000
    [whole], pieces = results(-1), results(limit, prompt_in_pieces=True)
    assert whole.ByteSize() > 2 * limit and len(pieces) == 3
    assert pieces[1].logprobs_start == 1 + len(pieces[0].logprobs)
    assert [entry for piece in pieces for entry in piece.logprobs] == list(whole.logprobs)
    assert [state for piece in pieces for state in piece.hidden_states] == list(whole.hidden_states)


def test_embeddings_can_come_in_pieces(stub: Any, pb: Any) -> None:
    inputs = [{"token_ids": [token]} for token in range(5, 465)]
    first, last = stub.EmbedStream(pb.EmbedRequest(inputs=inputs))
    assert first.ByteSize() < 1_100_000 and not first.HasField("usage")
    assert len(first.embeddings) + len(last.embeddings) == last.usage.prompt_tokens == len(inputs)
    ends = stub.Embed(pb.EmbedRequest(inputs=[inputs[0], inputs[-1]])).embeddings
    assert [first.embeddings[0], last.embeddings[-1]] == list(ends)


def test_a_unary_call_gives_what_a_stream_with_running_usage_gives(stub: Any, pb: Any) -> None:
    sampling = {"max_tokens": 3, "n": 2, "seed": 4, "ignore_eos": True}
    output = {"logprobs": {"top": 1}, "prompt_logprobs": {}, "text": True, "running_usage": True}
    request = pb.GenerateRequest(token_ids=[5, 6, 7], sampling=sampling, output=output, request_id="u")
    (first, *rest), whole = stub.Generate(request), stub.GenerateUnary(request)
    assert first.usage.prompt_tokens == 3
    assert [message.usage.completion_tokens for message in rest] == [1, 2, 3, 4, 5, 6]
    assert [message.HasField("timings") for message in rest] == [False] * 5 + [True]
    assert (whole.request_id, whole.prompt, whole.usage) == ("u", first.prompt, rest[-1].usage)
    assert [choice.index for choice in whole.choices] == [0, 1] and whole.timings.first_token_ms > 0
    for choice in whole.choices:
        messages = [message for message in rest if message.index == choice.index]
        assert list(choice.token_ids) == [token for message in messages for token in message.token_ids]
        assert list(choice.logprobs) == [entry for message in messages for entry in message.logprobs]
        assert choice.text == "".join(message.text for message in messages)
        assert choice.finish_reason == pb.FINISH_REASON_LENGTH
    request.output.prompt_in_pieces = True
    assert stub.GenerateUnary.future(request).details().startswith("output.prompt_in_pieces: ")


def test_tokenize_gives_a_chats_prompt(split: Server, stub: Any, pb: Any) -> None:
    def tokenize(**chat: Any) -> list[int]:
        return list(stub.Tokenize(pb.TokenizeRequest(chat=json.dumps(chat))).token_ids)

    plain = {"model": "m", "messages": [{"role": "user", "content": "Grüße"}]}
    template = "{{ greeting }} {{ name }} {{ tools | tojson }} {{ messages[0].content }}"
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    rich = plain | {"chat_template": template, "tools": tools, "chat_template_kwargs": {"name": "Ada"}}
    for chat in (plain, rich):
        reply = split.post("/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
        assert tokenize(**chat) == reply["prompt_token_ids"]
    text = stub.Detokenize(pb.DetokenizeRequest(token_ids=tokenize(**rich))).text
    assert text == f"Hello Ada {json.dumps(tools)} Grüße"

    for fields, start in [
        ({"chat": "[]"}, "chat: the body must be"),
        ({"chat": '{"messages": []}'}, "chat.messages: must not be empty"),
        ({"chat": json.dumps(plain), "text": "Hi"}, "chat: give either"),
        ({"chat": json.dumps(plain), "model": "other"}, "chat.model: differs"),
    ]:
        refused = stub.Tokenize.future(pb.TokenizeRequest(**fields))
        assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT and refused.details().startswith(start)


def test_the_tokenizers_files_come_in_pieces(split: Server, stub: Any, pb: Any) -> None:
    pieces = list(stub.GetTokenizer(pb.GetTokenizerRequest()))
    assert "tokenizer_config.json" in {piece.name for piece in pieces}
    parts = [piece.data for piece in pieces if piece.name == "tokenizer.json"]
    assert len(parts) > 1
    assert [json.loads(b"".join(parts))["model"]["vocab"]["Hello"]] == split.tokenize("Hello")


def test_adapters_and_their_weights_versions(tiny: Server, stub_type: Any, admin_type: Any, pb: Any) -> None:
    with grpc.insecure_channel(tiny.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, admin = stub_type(channel), admin_type(channel)

        def version(model: str) -> str:
            return stub.GetModelInfo(pb.GetModelInfoRequest(model=model)).weights_version

        admin.LoadAdapter(pb.LoadAdapterRequest(name="over-grpc", path="attention"))
        versions = [version("m"), version("over-grpc")]
        again = pb.LoadAdapterRequest(name="over-grpc", path="everything")
        assert admin.LoadAdapter.future(again).details().startswith("name: ")
        again.replace = True
        admin.LoadAdapter(again)
        versions.append(version("over-grpc"))
        assert len(set(versions)) == 3 and all(versions)
        assert all("over-grpc" in worker.adapters for worker in admin.GetLoads(pb.GetLoadsRequest()).workers)
        admin.UnloadAdapter(pb.UnloadAdapterRequest(name="over-grpc"))
        assert admin.UnloadAdapter.future(pb.UnloadAdapterRequest(name="over-grpc")).code() == grpc.StatusCode.NOT_FOUND
        assert stub.GetTokenizer(pb.GetTokenizerRequest()).details() == "model: has no tokenizer"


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
    assert not info.HasField("image_token_id")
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
        ({"sampling": {"stop_regex": ["("]}}, grpc.StatusCode.INVALID_ARGUMENT, "sampling.stop_regex"),
        (
            {"sampling": {"thinking_token_budget": 0}},
            grpc.StatusCode.INVALID_ARGUMENT,
            "sampling.thinking_token_budget",
        ),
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

    services = ["baton.v1.Admin", "baton.v1.Inference", "grpc.health.v1.Health"]
    assert grpcurl(split.grpc_address, "list").split() == services
    ask = {"token_ids": [5, 6], "sampling": {"temperature": 0, "max_tokens": 3}}
    printed = grpcurl("-d", json.dumps(ask), split.grpc_address, "baton.v1.Inference/Generate")
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    expected = split.post("/inference/v1/generate", token_ids=ask["token_ids"], sampling_params=ask["sampling"])
    assert [token for message in messages for token in message["tokenIds"]] == expected["choices"][0]["token_ids"]
