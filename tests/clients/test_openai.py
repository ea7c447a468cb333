"""OpenAI's routes, through the `openai` package."""

import json
import math
from typing import Any

import jsonschema
import openai
import pytest
from harness import Json, Server, salt

# The package has deprecated completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY: Json = {"model": "m", "temperature": 0}
WEATHER: Any = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Köln"]}}, "required": ["city"]},
    },
}
CLOCK: Any = {"type": "function", "function": {"name": "clock"}}


def test_models(split: Server) -> None:
    assert [(model.id, model.max_model_len) for model in split.openai.models.list()] == [("m", 2048)]
    assert split.openai.models.retrieve("m").id == "m"
    with pytest.raises(openai.NotFoundError) as refused:
        split.openai.chat.completions.create(model="other", messages=QUESTION)
    assert refused.value.param == "model"


def test_a_streamed_chat_is_the_whole_one_with_a_chunk_for_each_token(split: Server) -> None:
    ask = GREEDY | {"messages": QUESTION, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = split.openai.chat.completions.create(**ask, extra_body={"cache_salt": salt()})
    *chunks, last = split.openai.chat.completions.create(
        **ask, extra_body={"cache_salt": salt()}, stream=True, stream_options={"include_usage": True}
    )
    choice, pieces = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert "Paris" in choice.message.content
    assert "".join(piece.delta.content for piece in pieces) == choice.message.content
    assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
    assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) == whole.usage.completion_tokens
    first = choice.logprobs.content[0]
    assert (first.token, first.logprob) == (first.top_logprobs[0].token, first.top_logprobs[0].logprob)
    assert bytes(first.bytes).decode() == first.token and len(first.top_logprobs) == 2
    for timings in (whole.timings, last.timings):
        assert 0 < timings["prefill_ms"] <= timings["first_token_ms"] and timings["decode_ms"] > 0


def test_content_parts_are_the_same_prompt_as_a_string(split: Server) -> None:
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert split.post("/tokenize", messages=parts) == split.post("/tokenize", messages=QUESTION)


def test_chat_options_shape_the_prompt(split: Server) -> None:
    def prompt(**options: Any) -> str:
        reply = split.post("/v1/chat/completions", max_tokens=1, return_token_ids=True, **options)
        return split.post("/detokenize", tokens=reply["prompt_token_ids"])["prompt"]

    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert prompt(messages=QUESTION).endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert prompt(messages=QUESTION, add_generation_prompt=False).endswith("France?<|im_end|>\n")
    assert prompt(messages=begun, continue_final_message=True).endswith("assistant\nIt is")
    template = {"messages": QUESTION, "chat_template": "{{ mood }} {{ enable_thinking }}"}
    assert prompt(**template, chat_template_kwargs={"mood": "größt"}, enable_thinking=False) == "größt False"


def test_reasoning_is_kept_apart_from_content(split: Server) -> None:
    ask = GREEDY | {"messages": QUESTION, "max_tokens": 6, "chat_template": "{{ messages[0].content }}\n<think>\n"}
    ask["logit_bias"] = {split.tokenize(" hmm")[0]: 100}

    def message(**options: Any) -> Json:
        return split.post("/v1/chat/completions", **ask, **options)["choices"][0]["message"]

    text = message(separate_reasoning=False)["content"].strip()
    apart = message()
    assert text and apart["content"] == ""
    assert apart["reasoning"].strip() == apart["reasoning_content"].strip() == text
    deltas = [event["choices"][0]["delta"] for event in split.stream("/v1/chat/completions", **ask)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == apart["reasoning"]
    assert message(include_reasoning=False) == {"role": "assistant", "content": ""}


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_demanded_tool_call_is_made(split: Server, tool_choice: Any) -> None:
    ask = GREEDY | {"messages": QUESTION, "tools": [WEATHER, CLOCK], "tool_choice": tool_choice, "max_tokens": 80}
    choice = split.openai.chat.completions.create(**ask, parallel_tool_calls=False).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.id and call.function.name in (["weather", "clock"] if tool_choice == "required" else ["weather"])
    schema = WEATHER["function"]["parameters"] if call.function.name == "weather" else {"const": {}}
    jsonschema.validate(json.loads(call.function.arguments), schema)
    with split.openai.chat.completions.stream(**ask, parallel_tool_calls=False) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == (call.function.name, call.function.arguments)


def test_calls_in_the_text_are_parsed(split: Server) -> None:
    calls = [{"name": "weather", "arguments": {"city": "Köln"}}, {"name": "clock", "arguments": {}}]
    text = "Wait." + "".join(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in calls)
    # The model is too small to call tools by itself, so it is told what to write.
    dictated = {"type": "structural_tag", "format": {"type": "const_string", "value": text}}
    ask = GREEDY | {"messages": QUESTION, "tools": [WEATHER, CLOCK], "response_format": dictated, "max_tokens": 200}

    def found(**options: Any) -> tuple[str, list[Json]]:
        message = split.openai.chat.completions.create(**ask, **options).choices[0].message
        made = [call.function for call in message.tool_calls or []]
        return message.content, [{"name": call.name, "arguments": json.loads(call.arguments)} for call in made]

    assert found() == ("Wait.", calls)
    assert found(parallel_tool_calls=False) == ("Wait.", calls[:1])
    assert found(tool_choice="none") == (text, [])


def test_a_requests_template_variables_override_the_servers(split: Server) -> None:
    ask = {"messages": QUESTION, "chat_template": "{{ greeting }} {{ name }}"}
    assert split.post("/tokenize", **ask)["tokens"] == split.tokenize("Hello you")
    assert split.post("/tokenize", **ask, chat_template_kwargs={"name": "me"})["tokens"] == split.tokenize("Hello me")


def leaning_to(server: Server, text: str) -> Json:
    return {"logit_bias": {server.tokenize(text)[0]: 100}}


def test_a_strict_tool_is_enforced_once_a_call_begins(split: Server) -> None:
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    ask = GREEDY | {"messages": QUESTION, "max_tokens": 12}
    plain, enforced = (split.openai.chat.completions.create(**ask, tools=[tool]) for tool in (WEATHER, strict))
    assert enforced.choices[0].message.content == plain.choices[0].message.content

    # The model goes on with what the prompt repeats.
    repeated = '<tool_call>\n{"name": "other", "arguments": {"city": 1}}\n</tool_call>\n' * 5
    ask |= {"max_tokens": 80, "parallel_tool_calls": False, "messages": [{"role": "user", "content": repeated}]}
    ask["extra_body"] = {"chat_template": "{{ messages[0].content }}"}
    [call] = split.openai.chat.completions.create(**ask, tools=[strict]).choices[0].message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    [call, *_] = split.openai.chat.completions.create(**ask, tools=[WEATHER]).choices[0].message.tool_calls
    assert call.function.name == "other"


def test_tools_go_with_a_response_format(split: Server) -> None:
    schema = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
    answer = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema | {"additionalProperties": False}}}
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    ask = GREEDY | {"messages": QUESTION, "tools": [strict], "response_format": answer, "max_tokens": 80}
    ask["parallel_tool_calls"] = False
    called = split.openai.chat.completions.create(**ask, **leaning_to(split, "<")).choices[0]
    assert called.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(called.message.tool_calls[0].function.arguments), WEATHER["function"]["parameters"])
    answered = split.openai.chat.completions.create(**ask, **leaning_to(split, "{")).choices[0]
    assert (answered.finish_reason, answered.message.tool_calls) == ("stop", None)
    jsonschema.validate(json.loads(answered.message.content), schema)


def test_allowed_tools_narrow_the_choice(split: Server) -> None:
    def allowing(mode: str, name: str) -> Json:
        tools = [{"type": "function", "function": {"name": name}}]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    ask = GREEDY | {"messages": QUESTION, "tools": [WEATHER, CLOCK], "max_tokens": 80, "parallel_tool_calls": False}
    for name in ("weather", "clock"):
        message = split.openai.chat.completions.create(**ask, tool_choice=allowing("required", name)).choices[0].message
        assert [call.function.name for call in message.tool_calls] == [name]
    free = split.openai.chat.completions.create(**ask | {"max_tokens": 4}, tool_choice=allowing("auto", "clock"))
    assert free.choices[0].message.content
    custom = {"type": "custom", "custom": {"name": "shell"}}
    for wrong, field, reason in [
        ({"tool_choice": allowing("auto", "absent")}, "tool_choice", "not in `tools`"),
        ({"tool_choice": allowing("always", "clock")}, "tool_choice.allowed_tools.mode", "`auto` or `required`"),
        ({"tool_choice": custom}, "tool_choice", "custom tools"),
        ({"tools": [custom]}, "tools[0].type", "custom tools"),
    ]:
        refusal = split.refusal("/v1/chat/completions", **ask | wrong)
        assert (refusal["param"], reason in refusal["message"]) == (field, True), refusal


def test_a_batch_is_its_prompts_one_by_one(split: Server) -> None:
    prompts = ["One, two,", "Roses are"]
    ask = {"model": "m", "max_tokens": 4, "n": 2, "seed": 5}
    alone = [
        choice.text for prompt in prompts for choice in split.openai.completions.create(**ask, prompt=prompt).choices
    ]
    ids = [split.tokenize(prompt) for prompt in prompts]
    for batch in (prompts, ids):
        reply = split.openai.completions.create(**ask, prompt=batch)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    streamed = [""] * 4
    for chunk in split.openai.completions.create(**ask, prompt=prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone


def test_echo_scores_a_prompt_as_generating_it_did(split: Server) -> None:
    prompt = "The capital of France is"
    made = split.openai.completions.create(**GREEDY, prompt=prompt, max_tokens=3, logprobs=1).choices[0]
    echoed = split.openai.completions.create(**GREEDY, prompt=prompt + made.text, max_tokens=0, echo=True, logprobs=1)
    choice = echoed.choices[0]
    assert (choice.text, choice.finish_reason, echoed.usage.completion_tokens) == (prompt + made.text, "length", 0)
    scores = choice.logprobs
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[-3:] == made.logprobs.token_logprobs
    assert scores.text_offset == [len("".join(scores.tokens[:index])) for index in range(len(scores.tokens))]


def test_text_offsets_count_characters_and_not_what_the_text_lacks(split: Server) -> None:
    ask = {
        "prompt": "漢字 is",
        "echo": True,
        "logprobs": 0,
        "max_tokens": 2,
        "ignore_eos": True,
        "logit_bias": {2: 100},
    }
    choice = split.post("/v1/completions", **ask, return_tokens_as_token_ids=True)["choices"][0]
    assert choice["text"] == "漢字 is" and len(choice["logprobs"]["tokens"]) > 5
    assert choice["logprobs"]["text_offset"][0] == 0 and choice["logprobs"]["text_offset"][-3:] == [2, 5, 5]


def test_bias_and_lengths(split: Server) -> None:
    def complete(**options: Any) -> Json:
        return split.post("/v1/completions", **GREEDY, prompt="Hello", return_token_ids=True, **options)["choices"][0]

    [end] = split.tokenize("<|im_end|>")
    assert len(complete(ignore_eos=True)["token_ids"]) == 16
    assert complete(max_tokens=2, logit_bias={"500": 100})["token_ids"] == [500, 500]
    late = complete(logit_bias={end: 100}, min_tokens=3)
    assert (late["token_ids"].index(end), late["finish_reason"], late["matched_stop"]) == (3, "stop", end)
    assert (
        complete(logit_bias={end: 100}, max_tokens=2, ignore_eos=True, skip_special_tokens=False)["text"]
        == "<|im_end|>" * 2
    )
    stopped = complete(logit_bias={"500": 100}, stop_token_ids=[500])
    assert (stopped["text"], stopped["token_ids"], stopped["stop_reason"]) == ("", [500], 500)


def test_the_callers_id_names_the_reply(split: Server) -> None:
    raw = split.openai.completions.with_raw_response
    reply = raw.create(**GREEDY, prompt="Hi", max_tokens=1, extra_headers={"X-Request-Id": "from-header"})
    assert reply.headers["x-request-id"] == reply.parse().id == "from-header"
    assert split.post("/v1/completions", prompt="Hi", max_tokens=1, request_id="größer")["id"] == "größer"
    recent = split.http.get("/v1/cluster/requests").json()["requests"]
    assert "from-header" in [request["request_id"] for request in recent]


def test_embeddings(split: Server) -> None:
    texts = ["A cat sat.", "Interest rates rose."]
    floats = split.openai.embeddings.create(model="m", input=texts, encoding_format="float")
    # Left to itself, the package asks for base64.
    decoded = split.openai.embeddings.create(model="m", input=[split.tokenize(text) for text in texts])
    for plain, packed in zip(floats.data, decoded.data, strict=True):
        assert plain.embedding == pytest.approx(packed.embedding, rel=1e-6)
        assert math.hypot(*plain.embedding) == pytest.approx(1, abs=1e-4)
    assert floats.data[0].embedding != floats.data[1].embedding
    assert [reply["embedding"] for reply in split.post("/encode", text=texts)] == [row.embedding for row in floats.data]


def test_the_openapi_document_describes_real_requests_and_replies(split: Server) -> None:
    document = split.http.get("/openapi.json").json()

    def validator(content: Json) -> jsonschema.Draft202012Validator:
        schema = content["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": document["components"]})

    sampling = {"max_tokens": 2, "logprobs": 1, "prompt_logprobs": 1}
    for path, body in {
        "/v1/chat/completions": {"messages": QUESTION, "max_tokens": 2, "logprobs": True},
        "/v1/completions": {"prompt": ["a", "b"], "echo": True, **sampling},
        "/v1/responses": {"input": QUESTION, "max_output_tokens": 2},
        "/v1/embeddings": {"input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b", {"text": "c"}]},
        "/v1/score": {"text_1": "a", "text_2": ["b", "c"]},
        "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": sampling},
        "/generate": {"text": "a b", "sampling_params": {"max_new_tokens": 2}, "return_logprob": True},
        "/tokenize": {"prompt": "a"},
    }.items():
        operation = document["paths"][path]["post"]
        validator(operation["requestBody"]).validate(body)
        assert not validator(operation["requestBody"]).is_valid(body | {"model": 1})
        validator(operation["responses"]["200"]).validate(split.post(path, **body))
