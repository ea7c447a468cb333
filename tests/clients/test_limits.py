"""Bad requests get a 4xx that names the field."""

import pytest
from harness import Json, Server

CHAT, COMPLETIONS, VLLM, SGLANG = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate", "/generate"
GOOD: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    COMPLETIONS: {"prompt": "Hi"},
    VLLM: {"token_ids": [5]},
    SGLANG: {"text": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/encode": {"text": "Hi"},
}
BAD: list[tuple[str, Json, str]] = [
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 1_000_000}]}, "messages"),
    (CHAT, {"max_completion_tokens": 2048}, "max_completion_tokens"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"temperature": "hot"}, "temperature"),
    (CHAT, {"temperature": 1e300}, "temperature"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 129}, "top_logprobs"),
    (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (
        CHAT,
        {"chat_template": "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}"},
        "messages",
    ),
    (CHAT, {"thinking": {"type": "enabled", "budget_tokens": -9}}, "thinking.budget_tokens"),
    (CHAT, {"custom_params": {"other": 9}}, "custom_params.other"),
    (CHAT, {"stop_regex": "a(?=b)"}, "stop_regex"),
    (CHAT, {"stop_regex": ["a"] * 33}, "stop_regex"),
    (CHAT, {"bad_words": ["a"] * 1025}, "bad_words"),
    (COMPLETIONS, {"thinking_token_budget": 9}, "thinking_token_budget"),
    (SGLANG, {"max_thinking_tokens": 9}, "max_thinking_tokens"),
    (SGLANG, {"sampling_params": {"stop_regex": "a*"}}, "sampling_params.stop_regex"),
    (CHAT, {"return_meta_info": True}, "return_meta_info"),
    (CHAT, {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}, "media_io_kwargs"),
    (CHAT, {"stream_options": {"include_usage": 2}}, "stream_options.include_usage"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": [5, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [5, -1]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [5] * 2049}, "prompt"),
    (COMPLETIONS, {"prompt": "x" * 20_000_000}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 33, "n": 128}, "n"),
    (COMPLETIONS, {"logprobs": -2}, "logprobs"),
    (COMPLETIONS, {"n": 0}, "n"),
    (COMPLETIONS, {"n": 129}, "n"),
    (COMPLETIONS, {"top_p": 0}, "top_p"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
    (COMPLETIONS, {"stop": ["a"] * 65}, "stop"),
    (COMPLETIONS, {"stop": "a" * 1025}, "stop"),
    (COMPLETIONS, {"logit_bias": {"49152": 1}}, "logit_bias"),
    (COMPLETIONS, {"n": 128, "logprobs": 128, "max_tokens": 2000}, "logprobs"),
    (COMPLETIONS, {"request_id": "a\nb"}, "request_id"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (VLLM, {"token_ids": []}, "token_ids"),
    (VLLM, {"sampling_params": []}, "sampling_params"),
    (VLLM, {"sampling_params": {"top_k": -2}}, "sampling_params.top_k"),
    (VLLM, {"sampling_params": {"bad_words": [""]}}, "sampling_params.bad_words"),
    (VLLM, {"sampling_params": {"regex": "a"}, "reasoning_ended": False}, "reasoning_ended"),
    (SGLANG, {"sampling_params": {"regex": "a"}, "require_reasoning": True}, "require_reasoning"),
    (SGLANG, {"bidir_prefix_len": 1}, "bidir_prefix_len"),
    (SGLANG, {"text": ["a", ""]}, "text[1]"),
    (SGLANG, {"input_ids": [5]}, "text"),
    (SGLANG, {"text": ["a", "b"], "rid": ["same", "same"]}, "rid"),
    (SGLANG, {"sampling_params": [{}, {}]}, "sampling_params"),
    (SGLANG, {"sampling_params": {"max_tokens": 1}}, "sampling_params.max_tokens"),
    (SGLANG, {"sampling_params": {"max_new_tokens": 2048}}, "sampling_params.max_new_tokens"),
    (SGLANG, {"image_data": "aGk="}, "image_data"),
    (SGLANG, {"custom_logit_processor": "code"}, "custom_logit_processor"),
    ("/v1/embeddings", {"input": []}, "input"),
    ("/v1/embeddings", {"input": [[5], [6], [49152]]}, "input[2]"),
    ("/v1/embeddings", {"dimensions": 8}, "dimensions"),
    ("/v1/embeddings", {"embed_dtype": "fp8_e4m3"}, "embed_dtype"),
    ("/v1/embeddings", {"padding": "max_length"}, "padding"),
    ("/encode", {"dimensions": 8}, "dimensions"),
    ("/encode", {"embedding_truncate": "END"}, "embedding_truncate"),
]


@pytest.mark.parametrize(("path", "change", "field"), BAD, ids=[f"{path} {field}" for path, _, field in BAD])
def test_a_bad_field_is_named(split: Server, path: str, change: Json, field: str) -> None:
    error = split.refusal(path, **GOOD[path] | change)
    assert (error["param"], error["type"], error["code"]) == (field, "invalid_request_error", 400)
    assert error["message"].startswith(f"{field}: ") and len(error["message"]) < 2000


def test_options_that_are_off_or_harmless_are_accepted(split: Server) -> None:
    off = {"suffix": None, "best_of": 1, "use_beam_search": False, "bad_words": [], "stop": None, "logit_bias": {}}
    reply = split.post(COMPLETIONS, prompt="Hi", max_tokens=1, user="me", not_yet_invented={"a": 1}, **off)
    assert reply["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "JSON object"),
        (b"[]", 400, "JSON object"),
        (b"{", 400, "not valid JSON"),
        (b"{}", 400, "prompt: is required"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', 400, "duplicate field `prompt`"),
        (b'{"prompt": "a"} {}', 400, "not valid JSON"),
        (b'{"x":' + b"[" * 64 + b"]" * 64 + b"}", 400, "deeper than 64"),
        (b'{"x":[' + b"0," * 2_000_000 + b"0]}", 413, "values"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_body(split: Server, body: bytes, status: int, reason: str) -> None:
    response = split.http.post(COMPLETIONS, content=body)
    assert response.status_code == status and reason in response.json()["error"]["message"]


def test_unknown_routes_and_methods_get_the_same_shape(split: Server) -> None:
    for response, status in [(split.http.get("/nothing"), 404), (split.http.get(CHAT), 405)]:
        assert response.status_code == response.json()["error"]["code"] == response.json()["code"] == status


def test_the_largest_batch_and_the_longest_sequence_are_served(tiny: Server) -> None:
    prompts = [[5, 6 + index % 50] for index in range(2048)]
    choices = tiny.post(COMPLETIONS, prompt=prompts, max_tokens=2, temperature=0)["choices"]
    assert [choice["token_ids"] for choice in choices] == [choices[index % 50]["token_ids"] for index in range(2048)]
    context = tiny.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert tiny.post(COMPLETIONS, prompt=[5] * (context - 1), max_tokens=1)["usage"]["total_tokens"] == context
    assert tiny.refusal(COMPLETIONS, prompt=[5] * context, max_tokens=1)["param"] == "max_tokens"
