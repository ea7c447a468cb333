"""vLLM's own routes, and a model without a tokenizer."""

from harness import Server

GENERATE = "/inference/v1/generate"


def test_tokenize_and_back(split: Server) -> None:
    text = "Grüße, <|im_end|> 世界"
    reply = split.post("/tokenize", prompt=text, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) and reply["max_model_len"] == 2048
    assert "<|im_end|>" in reply["token_strs"]
    assert split.post("/detokenize", tokens=reply["tokens"])["prompt"] == text
    assert split.post("/tokenize", prompt=" a" * 3000)["count"] == 3000


def test_tokens_in_and_out(split: Server, single: Server) -> None:
    prompt = split.tokenize("The quick brown fox")
    params = {"max_tokens": 4, "n": 2, "seed": 1, "logprobs": 2, "prompt_logprobs": 1, "ignore_eos": True}
    ask = {"token_ids": prompt, "sampling_params": params, "request_id": "r1"}
    whole, alone = split.post(GENERATE, **ask), single.post(GENERATE, **ask)
    assert (whole["choices"], whole["prompt_logprobs"]) == (alone["choices"], alone["prompt_logprobs"])
    assert (whole["request_id"], whole["usage"]["completion_tokens"]) == ("r1", 8)
    assert whole["prompt_logprobs"][0] is None
    for token, scores in zip(prompt[1:], whole["prompt_logprobs"][1:], strict=True):
        assert str(token) in scores and 1 in [score["rank"] for score in scores.values()]

    *frames, last = split.stream(GENERATE, **ask, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert frames[0]["prompt_logprobs"] == whole["prompt_logprobs"]
    for choice in whole["choices"]:
        pieces = [frame["choices"][0] for frame in frames if frame["choices"][0]["index"] == choice["index"]]
        assert [piece["token_ids"] for piece in pieces] == [[token] for token in choice["token_ids"]]
        assert pieces[-1]["finish_reason"] == choice["finish_reason"] == "length"
        named = [(entry["token"], entry["token_id"]) for entry in choice["logprobs"]["content"]]
        assert named == [(f"token_id:{token}", token) for token in choice["token_ids"]]


def test_abort_ends_a_stream_cleanly(split: Server) -> None:
    ask = {"token_ids": [5, 6], "sampling_params": {"ignore_eos": True}, "request_id": "doomed"}
    with split.open_stream(GENERATE, **ask) as stream:
        next(stream)
        split.post("/abort_requests", request_ids=["doomed", "unknown"])
        assert list(stream)[-1]["choices"][0]["finish_reason"] == "abort"
    assert split.refusal("/abort_requests")["param"] == "request_ids"


def test_a_model_without_a_tokenizer_serves_ids(tiny: Server) -> None:
    prompt, params = [5, 6, 7], {"temperature": 0, "ignore_eos": True}
    ids = tiny.post(GENERATE, token_ids=prompt, sampling_params=params | {"max_tokens": 5})["choices"][0]["token_ids"]
    sglang = tiny.post("/generate", input_ids=prompt, sampling_params=params | {"max_new_tokens": 5})
    assert len(ids) == 5 and sglang["output_ids"] == ids and "text" not in sglang
    assert tiny.post("/v1/completions", prompt=prompt, max_tokens=5, **params)["choices"][0]["token_ids"] == ids
    for path, body, field in [
        ("/v1/completions", {"prompt": "text"}, "prompt"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "text"}]}, "messages"),
        (GENERATE, {"token_ids": prompt, "sampling_params": {"stop": ["a"]}}, "sampling_params.stop"),
        ("/generate", {"input_ids": prompt, "sampling_params": {"regex": "a"}}, "sampling_params.regex"),
        ("/detokenize", {"tokens": prompt}, "tokens"),
    ]:
        error = tiny.refusal(path, **body)
        assert error["param"] == field and "tokenizer" in error["message"]
