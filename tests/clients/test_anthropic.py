"""The Messages API through the `anthropic` package, with every reply and event checked against that package's types."""

import base64
import json
import shutil
from collections.abc import Iterator
from typing import Any

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from harness import FIXTURES, PATIENCE, Json, Server, salt, serve

LLAVA = FIXTURES / "llava"
CONTEXT = 256
KEYS = [{"name": "ops", "key": "sk-ops", "admin": True}, {"name": "once", "key": "sk-once", "requests_per_minute": 1}]
# It shows all that it is given, in few tokens.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }};{% endfor %}\
{% for m in messages %}|{{ m.role }} {{ m.tool_call_id }}{{ m.reasoning_content }}:\
{% if m.content is string %}{{ m.content }}{% else %}\
{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}\
{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}\
{% if add_generation_prompt %}|{{ reasoning_effort }}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"""
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("find", "tell")]
CALL = '<tool_call>{"name": "find", "arguments": {"city": "Oslo"}}</tool_call>'
EVENT = pydantic.TypeAdapter[Any](RawMessageStreamEvent)


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A split pair with random weights, which tests make write what they need."""
    folder = tmp_path_factory.mktemp("anthropic")
    (folder / "keys.json").write_text(json.dumps(KEYS))
    (folder / "chat.jinja").write_text(TEMPLATE)
    # The fixture has no stop id, without which a grammar cannot end.
    model = shutil.copytree(LLAVA, folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 267}))
    flags = f"--kv-tokens 4096 --disaggregate always --keys {folder}/keys.json --chat-template {folder}/chat.jinja"
    with serve(folder, model, f"{flags} --reasoning-parser think --tool-call-parser hermes", "sk-ops") as server:
        yield server


def client(server: Server, key: str = "sk-ops") -> anthropic.Anthropic:
    transport = anthropic.DefaultHttpxClient(verify=server.tls, trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=transport)


def writing(text: str) -> Json:
    return {"structural_tag": {"format": {"type": "const_string", "value": text}}}


def without_our_fields(text: str) -> str:
    """Checks and removes the two fields that Anthropic's types lack, from a whole reply or an event."""
    reply = json.loads(text)
    if reply["type"] in ("message", "message_stop"):
        assert reply.pop("timings")["queue_ms"] >= 0
    if reply["type"] in ("message", "message_start"):
        assert reply.get("message", reply).pop("system_fingerprint")
    return json.dumps(reply)


def streamed(server: Server, **ask: Any) -> Message:
    """Checks a stream's events, and returns the message that the package makes of them."""
    with client(server).messages.stream(**ask) as stream:
        # Reading the body first leaves it for the package to read again.
        body = stream.response.read().decode()
        message = stream.get_final_message()
    names, open_block, blocks = [], None, 0
    for text in body.removesuffix("\n\n").split("\n\n"):
        name, data = text.removeprefix("event: ").split("\ndata: ")
        event = EVENT.validate_json(without_our_fields(data), strict=True, extra="forbid")
        assert event.type == name
        if name == "content_block_start":
            assert (open_block, event.index) == (None, blocks)
            open_block, blocks = blocks, blocks + 1
        elif name.startswith("content_block"):
            assert event.index == open_block
            open_block = None if name == "content_block_stop" else open_block
        else:
            assert open_block is None
            names.append((name, blocks))
    assert names == [("message_start", 0), ("message_delta", blocks), ("message_stop", blocks)]
    return message


def said(message: Message) -> list[Any]:
    """What a stream and a whole reply must agree on."""
    blocks = [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]
    return [blocks, message.stop_reason, message.stop_sequence]


def whole(server: Server, **ask: Any) -> Message:
    reply = client(server).messages.with_raw_response.create(**ask)
    return Message.model_validate_json(without_our_fields(reply.http_response.text), strict=True, extra="forbid")


def asking(extra: Json | None = None, **fields: Any) -> Json:
    ask = {"model": "m", "messages": HELLO, "max_tokens": 200} | fields
    return ask | {"extra_body": {"temperature": 0} | (extra or {})}


def answer(server: Server, extra: Json | None = None, **fields: Any) -> Message:
    """Asks for a whole reply and for a stream."""
    ask = asking(extra, **fields)
    message, other = whole(server, **ask), streamed(server, **ask)
    assert (said(other), other.usage.output_tokens) == (said(message), message.usage.output_tokens)
    return message


def assert_same_prompt(server: Server, chat: Json, **fields: Any) -> None:
    """The two requests must have equally many tokens, and leave a model with random weights no room to differ."""
    options = {"max_tokens": 8, "temperature": 0, "cache_salt": salt(), "ignore_eos": True}
    expected = server.post("/v1/chat/completions", **chat, **options)
    reply = server.post("/v1/messages?beta=true", **fields, **options)
    tokens, message = expected["usage"]["prompt_tokens"], expected["choices"][0]["message"]
    assert server.post("/v1/messages/count_tokens?beta=true", **fields) == {"input_tokens": tokens}
    assert reply["usage"]["cache_read_input_tokens"] == (tokens - 1) // 16 * 16
    assert reply["usage"]["input_tokens"] == (tokens - 1) % 16 + 1
    text = "".join(block.get("text") or block["thinking"] for block in reply["content"])
    assert text == message.get("reasoning", "") + (message["content"] or "") != ""


def test_blocks_come_in_the_order_in_which_they_were_written(server: Server) -> None:
    message = answer(server, writing(f"So é.{CALL}{CALL}Done."), tools=TOOLS)
    call = {"type": "tool_use", "name": "find", "input": {"city": "Oslo"}}
    texts = [{"type": "text", "text": text} for text in ("So é.", "Done.")]
    assert said(message) == [[texts[0], call, call, texts[1]], "tool_use", None]
    assert len({block.id for block in message.content if block.type == "tool_use"}) == 2
    assert (message.id[:4], message.model) == ("msg_", "m")


def test_a_budget_ends_the_thinking_which_a_signature_can_carry(server: Server) -> None:
    [letter] = server.post("/tokenize", prompt="x", add_special_tokens=False)["tokens"][-1:]
    extra, thinking = writing("Yes") | {"logit_bias": {letter: 100}}, {"type": "enabled", "budget_tokens": 5}
    shown = answer(server, extra, thinking=thinking)
    omitted = answer(server, extra, thinking=thinking | {"display": "omitted"})
    for message, letters in [(shown, 5), (omitted, 0)]:
        thought, text = said(message)[0]
        assert (thought["thinking"].count("x"), text["text"].strip()) == (letters, "Yes") and thought["signature"]
        assert message.usage.output_tokens_details and message.usage.output_tokens_details.thinking_tokens >= 5
        reasoning, content = said(shown)[0][0]["thinking"], text["text"]
        chat = [*HELLO, {"role": "assistant", "reasoning": reasoning, "content": content}, *HELLO]
        handed_back = {"role": "assistant", "content": [thought, text]}
        assert_same_prompt(server, {"messages": chat}, messages=[*HELLO, handed_back, *HELLO])


def test_each_way_to_stop_has_its_reason(server: Server) -> None:
    text = [{"type": "text", "text": "One "}]
    assert said(answer(server, writing("One "))) == [text, "end_turn", None]
    assert said(answer(server, writing("One two"), stop_sequences=["no", "tw"])) == [text, "stop_sequence", "tw"]
    assert said(answer(server, max_tokens=0)) == [[], "max_tokens", None]
    short = answer(server, {"ignore_eos": True}, max_tokens=3)
    assert (short.stop_reason, short.usage.output_tokens) == ("max_tokens", 3)
    full = answer(server, {"ignore_eos": True, "cache_salt": salt()}, max_tokens=32_000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == CONTEXT


def test_a_whole_reply_keeps_the_text_of_a_broken_call(server: Server) -> None:
    message = whole(server, **asking(writing(CALL), tools=TOOLS, stop_sequences=["lo"]))
    assert said(message)[0] == [{"type": "tool_use", "name": "find", "input": {"INVALID_JSON": '{"city": "Os'}}]


def test_tool_choice_and_a_schema_bind_the_model(server: Server) -> None:
    def blocks(extra: Json | None = None, **fields: Any) -> list[Json]:
        return said(answer(server, extra, **fields))[0]

    named = blocks(tools=TOOLS, tool_choice={"type": "tool", "name": "tell"})
    assert named == [{"type": "tool_use", "name": "tell", "input": {"city": "Oslo"}}]
    [call] = blocks(tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert call["input"] == {"city": "Oslo"}
    assert blocks(writing(CALL), tools=TOOLS, tool_choice={"type": "none"}) == [{"type": "text", "text": CALL}]
    schema = CITY | {"additionalProperties": False}
    [text] = blocks(output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(text["text"]) == {"city": "Oslo"}


def test_what_claude_code_sends_is_an_ordinary_chat(server: Server) -> None:
    def text(text: str) -> Json:
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}

    use = {"type": "tool_use", "id": "a", "name": "find", "input": {"z": 1, "a": [2]}}
    foreign = {"type": "thinking", "thinking": "H", "signature": "another server's"}
    omitted = {"type": "thinking", "thinking": "", "signature": "BatonThinkV1bQ=="}
    redacted = {"type": "redacted_thinking", "data": "?"}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [text("No"), text("city")]}
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"z":1,"a":[2]}'}}
    chat = [
        {"role": "system", "content": "Code.\nWell."},
        {"role": "user", "content": [text("Go"), text(" on")]},
        {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No\ncity"},
        {"role": "user", "content": "Again"},
        {"role": "system", "content": "Hurry"},
    ]
    function = {"name": "find", "description": "Finds", "parameters": CITY}
    assert_same_prompt(
        server,
        {"messages": chat, "tools": [{"type": "function", "function": function}], "reasoning_effort": "max"},
        system=[text(f"x-anthropic-billing-header: cc_version=2.1; cch={salt()};"), text("Code."), text("Well.")],
        messages=[
            {"role": "user", "content": "Go"},
            {"role": "user", "content": [text(" on")]},
            {"role": "assistant", "content": [redacted, foreign, omitted, text("So"), use]},
            {"role": "user", "content": [result, text("Again")]},
            {"role": "system", "content": [text("Hurry")]},
        ],
        tools=[{"name": "find", "description": "Finds", "input_schema": CITY, "eager_input_streaming": True}],
        thinking={"type": "adaptive"},
        output_config={"effort": "max"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "u"},
        betas=["claude-code-20250219"],
    )


def test_images_and_documents_reach_the_model_and_are_counted(server: Server) -> None:
    data = base64.b64encode((LLAVA / "wide.png").read_bytes()).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    chat = [{"role": "user", "content": [part, {"type": "text", "text": "TD"}]}]
    assert_same_prompt(server, {"messages": chat}, messages=[{"role": "user", "content": [image, document]}])
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    chat.insert(0, {"role": "tool", "tool_call_id": "a", "content": ""})
    assert_same_prompt(server, {"messages": chat}, messages=[{"role": "user", "content": [result, document]}])


def test_a_last_message_of_the_assistant_is_continued(server: Server) -> None:
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert_same_prompt(server, {"messages": messages, "continue_final_message": True}, messages=messages)
    assert_same_prompt(server, {"messages": HELLO}, messages=[*HELLO, {"role": "assistant", "content": []}])


def refusal(kind: type[anthropic.APIStatusError], call: Any, **ask: Any) -> Any:
    with pytest.raises(kind) as caught:
        call(**({"model": "m", "messages": HELLO} | ask))
    return ErrorResponse.model_validate_json(caught.value.response.text, strict=True, extra="forbid").error


def test_bad_requests_are_refused_by_their_own_field(server: Server) -> None:
    def user(block: Any) -> Json:
        return {"messages": [{"role": "user", "content": [block]}]}

    use = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    messages = client(server).messages
    for field, ask in {
        "messages": {"messages": []},
        "messages[0].role": {"messages": [{"role": "tool", "content": "a"}]},
        "messages[0].content": {"messages": [{"role": "user", "content": 7}]},
        "messages[0].content[0].type": user(use),
        "messages[0].content[0].text": user({"type": "text"}),
        "messages[0].content[0].source.type": user({"type": "document", "source": {"type": "base64", "data": ""}}),
        "messages[0].content[0].tool_use_id": user({"type": "tool_result"}),
        "messages[1]": {"messages": [*HELLO, {"role": "assistant", "content": [use]}]},
        "system[0].type": {"system": [{"type": "image"}]},
        "tools[0].type": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "tools[0].input_schema": {"tools": [{"name": "f"}]},
        "tool_choice": {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}},
        "context_management.edits": {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
        "mcp_servers": {"mcp_servers": [{"name": "a"}]},
        "chat_template": {"chat_template": "{{ messages }}"},
        "logprobs": {"logprobs": True},
    }.items():
        created = refusal(anthropic.BadRequestError, messages.create, max_tokens=1, stream=True, extra_body=ask)
        assert created == refusal(anthropic.BadRequestError, messages.count_tokens, extra_body=ask)
        assert (created.type, created.message.split(": ")[0]) == ("invalid_request_error", field)
    for field, ask in {
        "max_tokens": {"max_tokens": None},
        "n": {"n": 2},
        "thinking.type": {"thinking": {"type": "off"}},
        "output_config.format": {"output_config": {"format": {"schema": {"type": "nothing"}}}},
        "prompt is too long": {"system": "word " * CONTEXT},
    }.items():
        error = refusal(anthropic.BadRequestError, messages.create, max_tokens=1, extra_body=ask)
        assert error.message.split(": ")[0] == field
    long = messages.count_tokens(model="m", messages=[{"role": "user", "content": "word " * CONTEXT}])
    assert long.input_tokens > CONTEXT


def test_keys_and_limits_refuse_in_anthropics_shape(server: Server) -> None:
    client(server, "sk-once").messages.create(**asking(max_tokens=1))
    for key, model, kind, name in [
        ("wrong", "m", anthropic.AuthenticationError, "authentication_error"),
        ("sk-once", "m", anthropic.RateLimitError, "rate_limit_error"),
        ("sk-ops", "claude", anthropic.NotFoundError, "not_found_error"),
    ]:
        messages = client(server, key).messages
        assert refusal(kind, messages.create, model=model, max_tokens=1).type == name
        assert refusal(kind, messages.count_tokens, model=model).type == name
    undecodable = server.http.post("/v1/messages/count_tokens", content=b"{}", headers={"content-encoding": "br"})
    assert (undecodable.status_code, undecodable.json()["type"]) == (415, "error")
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        wrong_method = server.http.get(path)
        assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")
        ErrorResponse.model_validate_json(wrong_method.text, strict=True, extra="forbid")


def test_the_openapi_document_describes_replies_and_errors(server: Server) -> None:
    document = server.http.get("/openapi.json").json()
    operation = document["paths"]["/v1/messages"]["post"]
    body = {"messages": HELLO, "tools": TOOLS, "max_tokens": 200} | writing("So" + CALL)
    for described, value in [
        (operation["requestBody"], body),
        (operation["responses"]["200"], server.post("/v1/messages", **body)),
        (operation["responses"]["default"], server.http.post("/v1/messages", json={}).json()),
    ]:
        schema = described["content"]["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)


def test_an_agent_finishes_a_task_that_needs_two_calls(granite: Server) -> None:
    def tool(name: str, description: str, parameter: str) -> Json:
        schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
        return {"name": name, "description": description, "input_schema": schema}

    tools = [tool("find_city", "Find the city where a person lives", "person")]
    tools.append(tool("get_weather", "Get the weather in a city", "city"))
    results = {"find_city": "Oslo", "get_weather": "Snow, -7 degrees"}
    task = "Find the city where Ada lives, then get the weather in that city."
    messages: list[Any] = [{"role": "user", "content": task}]
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    calls, last_prompt = [], 0
    for _ in range(3):
        message = streamed(granite, **asking(messages=messages, tools=tools, tool_choice=one_call, max_tokens=64))
        cached = message.usage.cache_read_input_tokens or 0
        assert cached >= last_prompt - 16
        last_prompt = cached + message.usage.input_tokens
        uses = [block for block in message.content if block.type == "tool_use"]
        calls += [(use.name, use.input) for use in uses]
        answers = [{"type": "tool_result", "tool_use_id": use.id, "content": results[use.name]} for use in uses]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": answers}]
    assert calls == [("find_city", {"person": "Ada"}), ("get_weather", {"city": "Oslo"})]
    assert message.stop_reason == "end_turn" and "-7" in said(message)[0][0]["text"]
