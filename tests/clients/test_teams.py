"""Named keys: their limits, models and priorities, on each route and through the real clients."""

import json
import re
from collections.abc import Iterator
from typing import Any

import grpc
import openai
import pytest
from harness import FIXTURES, Json, Server, serve

MODEL = FIXTURES / "llama3"
IDS = [5, 6, 7, 8]
# Each test spends the allowance of its own keys. A request a minute refills too slowly to matter.
TEAMS: dict[str, Json] = {
    "ops": {"admin": True},
    "plain": {},
    "one-request": {"requests_per_minute": 1, "tokens_per_minute": 1_000_000},
    "one-call": {"requests_per_minute": 1},
    "three-requests": {"requests_per_minute": 3},
    "three-at-once": {"max_concurrent_requests": 3},
    "few-tokens": {"tokens_per_minute": 30},
    "unbounded": {"tokens_per_minute": 24},
    "settled": {"tokens_per_minute": 100},
    "base": {"models": ["m"]},
    "tuned": {"models": ["one"]},
    "adapters": {"models": ["m:*"]},
    "urgent": {"min_priority": -5},
    "patient": {"min_priority": 5},
    "counted": {"tokens_per_minute": 1000},
}
ROUTES: dict[str, Json] = {
    "/v1/completions": {"prompt": IDS, "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
    "/v1/embeddings": {"input": IDS},
    "/inference/v1/generate": {"token_ids": IDS, "sampling_params": {"max_tokens": 1}},
    "/generate": {"input_ids": IDS, "sampling_params": {"max_new_tokens": 1}},
    "/encode": {"input_ids": IDS},
}
CONVERSIONS: dict[str, Json] = {"/tokenize": {"prompt": "Hi"}, "/detokenize": {"tokens": IDS}}


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("teams")
    entries = [{"name": name, "key": f"sk-{name}"} | settings for name, settings in TEAMS.items()]
    (folder / "keys.json").write_text(json.dumps(entries, indent="\t"))
    adapter = min((MODEL / "adapters").iterdir())
    flags = f"--kv-tokens 8192 --keys {folder}/keys.json --api-key sk-flag --adapters one={adapter},two={adapter}"
    with serve(folder, MODEL, flags, key="sk-ops") as server:
        yield server
    assert "sk-" not in server.log.read_text()


@pytest.fixture
def rpc(server: Server, stub_type: Any) -> Iterator[Any]:
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield stub_type(channel)


def bearer(name: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer sk-{name}")]


def post(server: Server, name: str, path: str, headers: Json | None = None, **fields: Any) -> Any:
    return server.client(f"sk-{name}").post(path, json=(ROUTES | CONVERSIONS)[path] | fields, headers=headers)


def completions(server: Server, name: str) -> Any:
    return server.openai.with_options(api_key=f"sk-{name}").completions


def test_openai_client_gets_its_headers_and_its_error(server: Server) -> None:
    client = completions(server, "one-request")
    headers = client.with_raw_response.create(model="m", prompt=IDS, max_tokens=2).headers
    assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-remaining-requests"]) == ("1", "0")
    assert headers["x-ratelimit-limit-tokens"] == "1000000"
    assert re.fullmatch(r"1m0s|\d+s", headers["x-ratelimit-reset-requests"])

    with pytest.raises(openai.RateLimitError, match="requests_per_minute") as refusal:
        client.create(model="m", prompt=IDS, max_tokens=2, stream=True)
    assert (refusal.value.type, refusal.value.code) == ("rate_limit_error", "rate_limit_exceeded")
    assert 1 <= int(refusal.value.response.headers["retry-after"]) <= 60
    assert refusal.value.response.headers["x-ratelimit-remaining-requests"] == "0"
    assert "x-ratelimit-limit-requests" not in post(server, "plain", "/v1/completions").headers


def test_one_limit_covers_every_route_and_grpc(server: Server, rpc: Any, pb: Any) -> None:
    embed = pb.EmbedRequest(inputs=[{"token_ids": IDS}])
    _, call = rpc.Embed.with_call(embed, metadata=bearer("one-call"))
    assert dict(call.initial_metadata())["x-ratelimit-remaining-requests"] == "0"
    for path in ROUTES | CONVERSIONS:
        response = post(server, "one-call", path)
        assert (response.status_code, response.json()["code"]) == (429, 429), path
    for attempt in [
        lambda: rpc.Embed(embed, metadata=bearer("one-call")),
        lambda: list(rpc.Generate(pb.GenerateRequest(token_ids=IDS), metadata=bearer("one-call"))),
        lambda: rpc.Tokenize(pb.TokenizeRequest(text="Hi"), metadata=bearer("one-call")),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            attempt()
        metadata = dict(refusal.value.trailing_metadata())
        assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert int(metadata["retry-after"]) >= 1 and metadata["x-ratelimit-limit-requests"] == "1"
    assert server.client("sk-one-call").post("/abort_request", json={"rid": "none"}).status_code == 200


@pytest.mark.parametrize("name", ["three-requests", "three-at-once", "few-tokens"])
def test_a_batch_or_n_past_the_limit_can_never_fit(server: Server, name: str) -> None:
    for fields in [{"n": 4}, {"prompt": [IDS] * 4}, {"prompt": [IDS] * 2, "n": 2}]:
        response = post(server, name, "/v1/completions", max_tokens=7, **fields)
        assert response.status_code == 429 and "can never fit" in response.text
        assert response.headers["x-should-retry"] == "false" and "retry-after" not in response.headers
    assert post(server, name, "/v1/completions", max_tokens=7, n=3).status_code == 200


def test_tokens_are_settled_to_what_was_used(server: Server) -> None:
    for used in (5, 10):
        response = post(server, "settled", "/v1/completions", max_tokens=80, logit_bias={9: 100}, stop_token_ids=[9])
        assert response.json()["usage"]["total_tokens"] == 5
        assert int(response.headers["x-ratelimit-remaining-tokens"]) >= 100 - used


def test_a_request_with_no_max_tokens_ends_at_a_minutes_tokens(server: Server, rpc: Any, pb: Any) -> None:
    request = pb.GenerateRequest(token_ids=IDS, sampling={"ignore_eos": True, "n": 2})
    last = list(rpc.Generate(request, metadata=bearer("unbounded")))[-1]
    assert (last.usage.completion_tokens, last.finish_reason) == (20, pb.FINISH_REASON_LENGTH)
    refused = post(server, "unbounded", "/v1/completions", max_tokens=20)
    assert refused.status_code == 429 and "retry-after" in refused.headers


@pytest.mark.parametrize(("name", "seen"), [("base", ["m"]), ("tuned", ["one"]), ("adapters", ["one", "two"])])
def test_other_models_do_not_exist(server: Server, rpc: Any, pb: Any, name: str, seen: list[str]) -> None:
    http = server.client(f"sk-{name}")
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == seen
    assert len(rpc.ListModels(pb.ListModelsRequest(), metadata=bearer(name)).models) == len(seen)
    assert post(server, name, "/v1/completions", model=seen[0]).status_code == 200
    unnamed = post(server, name, "/v1/completions").json()
    assert unnamed["model"] == seen[0] if len(seen) == 1 else unnamed["param"] == "model"

    absent = post(server, name, "/v1/completions", model="absent").json()["message"]
    assert absent.endswith(f"serves: {', '.join(seen)}")
    for hidden in [model for model in ["m", "one", "two", "m:two"] if model.removeprefix("m:") not in seen]:
        responses = [post(server, name, path, model=hidden) for path in ROUTES | CONVERSIONS]
        responses += [post(server, name, path, lora_path=hidden) for path in ["/generate", "/v1/completions"]]
        responses += [http.get(path + hidden) for path in ["/v1/models/", "/model_info?model=", "/server_info?model="]]
        expected = (404, absent.replace("absent", hidden))
        assert {(response.status_code, response.json()["message"]) for response in responses} == {expected}
        with pytest.raises(grpc.RpcError) as refusal:
            rpc.GetModelInfo(pb.GetModelInfoRequest(model=hidden), metadata=bearer(name))
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize(("name", "bound"), [("plain", 0), ("urgent", -5), ("patient", 5)])
def test_a_priority_past_the_bound_is_refused_by_name(server: Server, rpc: Any, pb: Any, name: str, bound: int) -> None:
    for path in ROUTES:
        sign = -1 if path in ("/generate", "/encode") else 1
        refused = post(server, name, path, priority=sign * (bound - 1))
        assert (refused.status_code, refused.json()["param"]) == (403, "priority"), path
        assert f"than {sign * bound} " in refused.json()["message"]
        assert post(server, name, path, {"x-vllm-priority": str(bound - 1)}).json()["param"] == "x-vllm-priority"
        # This model has no chat template.
        if path not in ("/v1/chat/completions", "/v1/responses"):
            assert post(server, name, path, priority=sign * bound).is_success and post(server, name, path).is_success
    with pytest.raises(grpc.RpcError) as refusal:
        request = pb.EmbedRequest(inputs=[{"token_ids": IDS}], scheduling={"priority": bound - 1})
        rpc.Embed(request, metadata=bearer(name))
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert refusal.value.details().startswith("scheduling.priority")


def test_only_admin_keys_administer_and_named_keys_do_not_pin(server: Server, rpc: Any, pb: Any) -> None:
    statuses = [server.client(key).get("/v1/cluster/requests").status_code for key in (None, "sk-plain", "sk-flag")]
    assert statuses == [401, 403, 403]
    worker = server.workers()[0]["id"]
    pinned = [post(server, name, "/v1/completions", {"x-baton-worker": worker}) for name in ("plain", "ops", "flag")]
    assert [response.status_code for response in pinned] == [403, 200, 200]
    with pytest.raises(grpc.RpcError) as refusal:
        request = pb.EmbedRequest(inputs=[{"token_ids": IDS}], scheduling={"workers": [worker]})
        rpc.Embed(request, metadata=bearer("plain"))
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_usage_is_counted_by_name_and_shown_only_to_its_key_and_to_admins(server: Server) -> None:
    prompt = list(range(20, 60))
    for model in ["m", "m", "one"]:
        post(server, "counted", "/v1/completions", prompt=prompt, max_tokens=3, ignore_eos=True, model=model)
    post(server, "counted", "/v1/completions", prompt=prompt, max_tokens=50, n=20, request_id="refused")
    for number in range(3):
        post(server, "counted", "/v1/completions", model=f"made-up-{number}")
    post(server, "plain", "/v1/completions")
    assert server.client(None).get("/health_generate").is_success

    def series(key: str | None) -> list[str]:
        return sorted(re.findall(r"^baton_key_(.*)", server.client(key).get("/metrics").text, re.MULTILINE))

    assert [line for line in series("sk-counted") if not line.endswith(" 0")] == [
        'cached_tokens_total{key="counted",model="m"} 32',
        'generated_tokens_total{key="counted",model="m"} 9',
        'prompt_tokens_total{key="counted",model="m"} 120',
        'refused_tokens_total{key="counted",model="m"} 1040',
        'requests_total{key="counted",model="(unknown)",outcome="invalid"} 3',
        'requests_total{key="counted",model="m",outcome="done"} 3',
        'requests_total{key="counted",model="m",outcome="rate_limited"} 1',
    ]
    assert series(None) == [] and set(series("sk-counted")) < set(series("sk-ops"))
    assert 'generated_tokens_total{key="(probe)",model="m"} 1' in series("sk-ops")
    recent = server.http.get("/v1/cluster/requests").json()["requests"]
    (refused,) = [request for request in recent if request["request_id"] == "refused"]
    assert (refused["key"], refused["outcome"], refused["refused_tokens"]) == ("counted", "rate_limited", 1040)
