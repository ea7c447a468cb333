"""Bodies, paths and headers as clients other than OpenAI's send them, and the options of vLLM and SGLang."""

import base64
import gzip
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import grpc
import pytest
from harness import FIXTURES, Json, Server, eventually, serve

KEY, PAGE = "key-51c0", "http://localhost:5173"
MAX_BODY, WIDTH, VOCABULARY, CONTEXT = 200_000, 64, 272, 256
CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HI = [{"role": "user", "content": "Hi"}]
ASK = {"prompt": [5, 6], "max_tokens": 2, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    flags = (
        f"--kv-tokens 4096 --disaggregate always --api-key {KEY} --root-path /llm --allow-origins {PAGE}/"
        f" --max-body-bytes {MAX_BODY} --max-logprobs -1 --served-model-name other --trust-request-chat-template"
    )
    with serve(tmp_path_factory.mktemp("spellings"), FIXTURES / "llava", flags, KEY) as server:
        yield server


def test_numbers_and_booleans_may_be_floats_or_texts(server: Server) -> None:
    def choices(number: Any, yes: Any) -> Any:
        counts = {"max_tokens": 3, "top_k": 40, "n": 2, "seed": 7, "logprobs": 1, "min_tokens": 1, "priority": -1}
        options = {name: number(value) for name, value in counts.items()}
        return server.post(COMPLETIONS, prompt=[5, 6], stop_token_ids=[number(9)], echo=yes, **options)["choices"]

    assert choices(int, True) == choices(float, 1) == choices(str, "true")
    assert server.post(CHAT, messages=HI, temperature="0.7", max_tokens=2.0, stream="false")["usage"]["total_tokens"]
    params = {"max_new_tokens": 2.0, "ignore_eos": True}
    reply = server.post("/generate", input_ids=[5.0, 6.0], sampling_params=params, top_logprobs_num=1.0)
    assert len(reply["output_ids"]) == 2
    refusal = server.refusal(COMPLETIONS, prompt=[5], max_tokens=2.5)
    assert refusal["param"] == "max_tokens" and "whole number" in refusal["message"]


def test_a_byte_order_mark_and_half_an_emoji_are_read(server: Server) -> None:
    body = b"\xef\xbb\xbf" + json.dumps({"prompt": "a\ud83d \ude00 😀 \\ud83d"}).encode()
    assert server.http.post("/tokenize", content=body).json()["tokens"] == server.tokenize("a\ufffd \ufffd 😀 \\ud83d")


def test_a_body_may_be_gzipped_within_the_same_limit(server: Server) -> None:
    def send(content: bytes, coding: str) -> Any:
        return server.http.post(COMPLETIONS, content=content, headers={"content-encoding": coding})

    largest = json.dumps(ASK).encode().ljust(MAX_BODY)
    expected = server.post(COMPLETIONS, **ASK)["choices"]
    assert send(gzip.compress(largest), "GZIP").json()["choices"] == expected
    assert send(largest, "UTF-8").json()["choices"] == expected
    assert send(gzip.compress(largest + b" "), "gzip").status_code == 413
    assert "not valid gzip" in send(gzip.compress(largest)[:-9], "gzip").json()["message"]
    assert send(largest, "none").status_code == 200
    refused = send(largest, "br")
    assert (refused.status_code, refused.headers["accept-encoding"]) == (415, "gzip")


def test_a_grpc_message_may_be_gzipped_within_the_same_limit(server: Server, stub_type: Any, pb: Any) -> None:
    key = [("authorization", f"Bearer {KEY}")]
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)], grpc.Compression.Gzip) as channel:
        tokenize = stub_type(channel).Tokenize
        for text in ("", "ab " * 999):
            assert list(tokenize(pb.TokenizeRequest(text=text), metadata=key).token_ids) == server.tokenize(text)
        refused = tokenize.future(pb.TokenizeRequest(text="a" * MAX_BODY), metadata=key)
        assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT and "larger than" in refused.details()
        assert tokenize.future(pb.TokenizeRequest(), metadata=[("x-request-id", "keyless-call")]).exception()
    eventually(lambda: "keyless-call" in server.log.read_text(), "the refusal is logged")


def test_routes_answer_below_the_root_path_and_with_stray_slashes(server: Server) -> None:
    keyless = server.client(None)
    for root in ("", "/llm"):
        for path in ("/v1/models", "/v1/models/", "/v1//models", "/v1/models/m"):
            assert (server.http.get(root + path).status_code, keyless.get(root + path).status_code) == (200, 401)
        assert [keyless.get(root + path).status_code for path in ("/health", "/", "/status/main.js")] == [200] * 3
        assert server.http.post(f"{root}{COMPLETIONS}/", json=ASK).status_code == 200
        assert server.http.get(root + COMPLETIONS).json()["code"] == 405
        assert server.http.get(f"{root}/model_info/?model=absent").json()["param"] == "model"
    assert keyless.get("/llm").headers["location"] == "/llm/"
    assert [server.http.get(path).status_code for path in ("/llmhealth", "/llm/llm/health")] == [404, 404]


def test_only_the_named_origin_may_call_from_a_browser(server: Server, tiny: Server) -> None:
    def preflight(server: Server, origin: str) -> Any:
        wishes = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-any"}
        return server.client(None).options(CHAT, headers={"origin": origin} | wishes)

    allowed = preflight(server, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert allowed.headers["access-control-allow-headers"] == "authorization,x-any"
    for refused in (preflight(server, "http://localhost:5174"), preflight(tiny, PAGE)):
        assert "access-control-allow-origin" not in refused.headers
    for origin, status in [(PAGE, 401), ("http://localhost:5174", 403)]:
        reply = server.client(None).get("/llm/v1/models", headers={"origin": origin, "sec-fetch-site": "cross-site"})
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (status, origin == PAGE)


def test_a_refusal_is_logged_under_its_id(server: Server) -> None:
    replies = {
        "stale-key": server.client("old").post(COMPLETIONS, json=ASK, headers={"x-request-id": "stale-key"}),
        "bad-json": server.http.post(COMPLETIONS, content="{", headers={"x-request-id": "bad-json"}),
        "bad-value": server.http.post(COMPLETIONS, json=ASK | {"n": 0, "request_id": "bad-value"}),
    }
    eventually(lambda: "bad-value" in server.log.read_text(), "the last refusal is logged")
    for name, reply in replies.items():
        [line] = [line for line in server.log.read_text().splitlines() if name in line]
        assert reply.headers["x-request-id"] == name and f'"{reply.status_code}"' in line and COMPLETIONS in line


def test_litellm_and_langchain_can_tell_that_the_context_is_full(server: Server) -> None:
    for ask in ({"prompt": [5] * (CONTEXT + 1)}, {"prompt": "a " * CONTEXT}, {"prompt": [5], "max_tokens": CONTEXT}):
        message = server.refusal(COMPLETIONS, **ask)["message"]
        assert f"this model's maximum context length is {CONTEXT}" in message and "context_length_exceeded" in message


def test_a_grammar_on_a_model_with_no_stop_id_says_so(server: Server) -> None:
    assert "no stop id" in server.refusal(COMPLETIONS, prompt=[5, 6], regex="ab")["message"]


def test_a_model_answers_to_each_of_its_names(server: Server) -> None:
    assert [model.id for model in server.openai.models.list()] == ["m", "other"]
    assert server.post(COMPLETIONS, **ASK, model="other")["model"] == "m"


def test_embedding_options(server: Server) -> None:
    def embed(**options: Any) -> Any:
        return server.post(EMBEDDINGS, input=[5, 6, 7], **options)["data"][0]["embedding"]

    plain = embed()
    assert (
        embed(dimensions=WIDTH) == server.post("/encode", input_ids=[5, 6, 7], dimensions=WIDTH)["embedding"] == plain
    )
    for value_type, endianness, layout in [
        ("float32", "big", ">f"),
        ("float16", "native", "<e"),
        ("float16", "big", ">e"),
    ]:
        packed = base64.b64decode(embed(encoding_format="base64", embed_dtype=value_type, endianness=endianness))
        assert [value for (value,) in struct.iter_unpack(layout, packed)] == pytest.approx(plain, abs=5e-4)
    halves = base64.b64decode(embed(encoding_format="base64", embed_dtype="bfloat16"))
    widened = [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", halves)]
    assert widened == pytest.approx(plain, rel=2**-8)

    raw = embed(normalize=False)
    length = math.hypot(*raw)
    assert raw == embed(use_activation=False) and length > 2
    assert [value / length for value in raw] == pytest.approx(plain, abs=1e-6)


def test_the_whole_vocabulary_can_be_scored_if_the_operator_allows_it(server: Server, split: Server) -> None:
    reply = server.post(CHAT, messages=HI, max_tokens=1, logprobs=True, top_logprobs=-1, prompt_logprobs=-1)
    scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    assert len(scores) == len(reply["prompt_logprobs"][1]) == VOCABULARY
    assert sum(map(math.exp, scores)) == pytest.approx(1, abs=1e-4)
    assert "--max-logprobs" in split.refusal(COMPLETIONS, **ASK, logprobs=-1)["message"]


def test_the_tokenizer_takes_batches_and_replies_to_both_dialects(split: Server) -> None:
    texts = ["a", "b<|im_end|>"]
    for prefix in ("", "/v1"):
        reply = split.post(f"{prefix}/tokenize", prompt=texts)
        assert (reply["tokens"], reply["count"]) == ([split.tokenize(text) for text in texts], [1, 2])
        assert split.post(f"{prefix}/detokenize", tokens=reply["tokens"]) == {"prompt": texts, "text": ["a", "b"]}
    assert split.post("/v1/detokenize", tokens=reply["tokens"], skip_special_tokens=False)["text"] == texts
    assert split.post("/v1/detokenize", tokens=[])["text"] == ""


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, "//"),
        ({"reasoning_effort": "low"}, "True/True/low"),
        ({"reasoning": {"effort": "none"}}, "False/False/none"),
        ({"reasoning": {"enabled": True}}, "True/True/"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "False/False/high"),
        ({"enable_thinking": True, "chat_template_kwargs": {"thinking": False}}, "True/False/"),
    ],
    ids=str,
)
def test_each_way_to_ask_for_thinking_reaches_the_template(server: Server, options: Json, shown: str) -> None:
    template = "{{ enable_thinking }}/{{ thinking }}/{{ reasoning_effort }}"
    reply = server.post(CHAT, messages=HI, max_tokens=1, chat_template=template, return_prompt_text=True, **options)
    assert reply["prompt_text"].lower() == shown.lower()
