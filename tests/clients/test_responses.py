"""/v1/responses through the `openai` package. Every reply and event is checked strictly against the package's types."""

import base64
import json
import shutil
from collections.abc import Iterator
from typing import Any

import openai
import pydantic
import pytest
from harness import FIXTURES, Json, Server, eventually, salt, serve
from openai.types.responses import Response, ResponseStreamEvent

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# The template shows all that it is given, so that two conversations have equal tokens only if they are equal.
TEMPLATE = """{{ tools | tojson if tools }}{% for message in messages %}
{{ message.role }} {{ message.tool_call_id }} {{ message.reasoning_content }}:
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}
{{- message.tool_calls | tojson if message.tool_calls }}{% endfor %}{# developer #}"""
PICTURE = "data:image/png;base64," + base64.b64encode((FIXTURES / "llava/wide.png").read_bytes()).decode()

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Look outside.", "strict": False, "parameters": CITY}
MAPS = {"type": "namespace", "name": "maps", "description": "An atlas.", "tools": [WEATHER | {"name": "find"}]}
NOTE = {"type": "custom", "name": "note"}
PATCH_GRAMMAR = """start: "*** Add " name LF line~2 "*** End" LF?
name: /[a-z]{1,3}/
line: "+" /["\\\\a]{1,4}/ LF -> added
%import common.LF"""
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
# Codex sends these with every request.
CODEX = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-session",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    """A generated model that takes images. Grammars decide what it says."""
    folder = tmp_path_factory.mktemp("responses")
    model = shutil.copytree(FIXTURES / "llava", folder / "model")
    config = json.loads((model / "config.json").read_text())
    # A grammar ends with a stop id, and this one is past the tokenizer's tokens.
    config["text_config"] |= {"max_position_embeddings": 4096, "eos_token_id": 271}
    (model / "config.json").write_text(json.dumps(config))
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = f"--kv-tokens 8192 --disaggregate always --chat-template {folder / 'template.jinja'}"
    with serve(folder, model, f"{flags} --reasoning-parser think --tool-call-parser hermes") as server:
        yield server
        eventually(server.is_idle, "no request runs and no page is held")


def unknown_keys(value: Any) -> set[str]:
    if isinstance(value, list):
        return set().union(*map(unknown_keys, value))
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra or ()) | unknown_keys([getattr(value, name) for name in type(value).model_fields])
    return set()


def checked(parsed: Any) -> None:
    # The API itself has `store`, and a `status` for custom calls, though the package's types lack them.
    ours = {"store", "status", "timings", "verify_steps", "accepted_draft_tokens", "system_fingerprint"}
    assert unknown_keys(parsed) <= ours


def events_of(server: Server, **body: Any) -> list[Json]:
    response = server.http.post("/v1/responses", json=body | {"stream": True})
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    events = []
    for number, text in enumerate(response.text.removesuffix("\n\n").split("\n\n")):
        name, data = text.removeprefix("event: ").split("\ndata: ")
        events.append(json.loads(data))
        assert (events[-1]["type"], events[-1]["sequence_number"]) == (name, number)
    return events


def replay(events: list[Json]) -> Json:
    """Checks that the events come in the API's order and add up to the last one's response, and gives that."""
    for event in events:
        checked(EVENT.validate_json(json.dumps(event), strict=True))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response, middle = events[-1]["response"], events[2:-1]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert [event["output_index"] for event in middle] == sorted(event["output_index"] for event in middle)
    assert {event["output_index"] for event in middle} == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        added, *inner, done = (event for event in middle if event["output_index"] == index)
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert (added["item"]["id"], added["item"]["status"], done["item"]) == (item["id"], "in_progress", item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        holder = item
        if "content" in item:
            (holder,), (opened, *inner, closed) = item["content"], inner
            assert (opened["type"], opened["part"]) == ("response.content_part.added", holder | {"text": ""})
            assert (closed["type"], closed["part"]) == ("response.content_part.done", holder)
        name, key = {
            "reasoning": ("reasoning_text", "text"),
            "message": ("output_text", "text"),
            "function_call": ("function_call_arguments", "arguments"),
            "custom_tool_call": ("custom_tool_call_input", "input"),
        }[item["type"]]
        *deltas, whole = inner
        assert all(event["type"] == f"response.{name}.delta" for event in deltas)
        assert whole["type"] == f"response.{name}.done"
        assert "".join(event["delta"] for event in deltas) == whole[key] == holder[key]
    return response


def said(response: Json) -> list[tuple[Any, ...]]:
    """Gives the output without its ids."""

    def gist(item: Json) -> tuple[Any, ...]:
        if "content" in item:
            return item["type"], item["content"][0]["text"]
        return item["type"], item.get("namespace"), item["name"], item.get("arguments", item.get("input"))

    return [gist(item) for item in response["output"]]


def respond(server: Server, **body: Any) -> Json:
    """Asks for a whole response and for a stream, which must agree."""
    body = {"input": "Hi", "temperature": 0, "max_output_tokens": 400} | body
    whole, streamed = server.post("/v1/responses", **body), replay(events_of(server, **body))
    checked(Response.model_validate_json(json.dumps(whole), strict=True))
    assert (said(whole), whole["status"]) == (said(streamed), streamed["status"])
    assert whole["usage"]["output_tokens"] == streamed["usage"]["output_tokens"]
    return whole


def unthinking(server: Server) -> Json:
    """A grammar lets reasoning come first, and the random model would never end that."""
    # `<think>` parts from a call's `<tool_call>` at the `h`.
    return {"logit_bias": dict.fromkeys(server.tokenize("<h"), -100)}


def scripted(server: Server, text: str) -> Json:
    """Has the model write `text`, which is then parsed as a free answer would be."""
    return {"structural_tag": {"format": {"type": "const_string", "value": f"\n{text}"}}} | unthinking(server)


def call(name: str, **arguments: str) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_reasoning_text_and_each_kind_of_call_come_in_order(server: Server) -> None:
    note = 'Say "hé"\n\\ 😀'
    calls = call("weather", city="Oslo") + call("maps__find", city="Paris") + call("note", input=note)
    script = scripted(server, f"<think>Look it up.</think>One moment.{calls}Asked.")
    response = respond(server, tools=[WEATHER, MAPS, NOTE], instructions="Be brief.", **CODEX, **script)
    assert said(response) == [
        ("reasoning", "Look it up."),
        ("message", "One moment."),
        ("function_call", None, "weather", '{"city": "Oslo"}'),
        ("function_call", "maps", "find", '{"city": "Paris"}'),
        ("custom_tool_call", None, "note", note),
        ("message", "Asked."),
    ]
    assert len({item.get("call_id") for item in response["output"][2:5]}) == 3
    assert (response["tools"], response["instructions"]) == ([WEATHER, MAPS, NOTE], "Be brief.")
    usage = response["usage"]
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


def test_a_conversation_in_the_shape_of_codex_has_the_tokens_of_its_chat(server: Server) -> None:
    def message(role: str, text: str) -> Json:
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return {"type": "message", "role": role, "content": [part]}

    def chat_call(id: str, name: str) -> Json:
        return {"id": id, "type": "function", "function": {"name": name, "arguments": '{"city":"Oslo"}'}}

    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    items = [
        message("developer", "Ask first."),
        {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE, "detail": "auto"}]},
        message("user", "Where is this?"),
        thought | {"encrypted_content": None},
        message("assistant", "Looking."),
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call", "call_id": "b", "namespace": "maps", "name": "find", "arguments": '{"city":"Oslo"}'},
        {"type": "function_call_output", "call_id": "a", "output": "Snow."},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "North."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "from another server"},
        {"type": "custom_tool_call", "call_id": "c", "name": "note", "input": "a\nb"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "Noted."},
        message("developer", "Now answer."),
    ]
    noting = {"id": "c", "type": "function", "function": {"name": "note", "arguments": '{"input": "a\\nb"}'}}
    calls = [chat_call("a", "weather"), chat_call("b", "maps__find")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Ask first."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
        {"role": "user", "content": "Where is this?"},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Snow."},
        {"role": "tool", "tool_call_id": "b", "content": "North."},
        {"role": "assistant", "tool_calls": [noting]},
        {"role": "tool", "tool_call_id": "c", "content": "Noted."},
        {"role": "developer", "content": "Now answer."},
    ]
    function = {"name": "weather", "description": "Look outside.", "parameters": CITY, "strict": False}
    common = {"cache_salt": salt(), "temperature": 0, "max_tokens": 8}
    tools = [{"type": "function", "function": function}]
    chat = server.post("/v1/chat/completions", messages=messages, tools=tools, **common)
    response = server.post("/v1/responses", instructions="Be brief.", input=items, tools=[WEATHER], **CODEX, **common)
    usage = response["usage"]
    assert usage["input_tokens"] == chat["usage"]["prompt_tokens"]
    assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] <= 16
    assert said(response) == [("message", chat["choices"][0]["message"]["content"])]


def test_a_custom_tool_keeps_to_its_grammar(server: Server) -> None:
    digits = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": r'\d{3}"'},
    }
    options = {"tools": [PATCH, MAPS | {"tools": [digits]}], "temperature": 1, "seed": 1} | unthinking(server)
    with_patch = respond(server, tool_choice={"type": "custom", "name": "patch"}, **options)
    ((*tool, patch),) = said(with_patch)
    head, first, second, end = patch.splitlines()
    assert tool == ["custom_tool_call", None, "patch"] and head.startswith("*** Add ") and end == "*** End"
    assert all(line[0] == "+" and set(line[1:]) <= set('"\\a') for line in (first, second))

    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "pin"}]}
    ((*tool, pin),) = said(respond(server, tool_choice=allowed, parallel_tool_calls=False, **options))
    assert tool == ["custom_tool_call", "maps", "pin"] and pin[:3].isdigit() and pin[3:] == '"'


def test_the_packages_helpers_parse_structured_output_and_follow_a_stream(server: Server) -> None:
    class Verdict(pydantic.BaseModel):
        yes: bool

    request: Json = {"model": "m", "input": "Is it?", "text_format": Verdict, "extra_body": unthinking(server)}
    whole = server.openai.responses.parse(temperature=0, **request)
    with server.openai.responses.stream(temperature=0, **request) as stream:
        assert isinstance(whole.output_parsed, Verdict)
        assert stream.get_final_response().output_parsed == whole.output_parsed


def test_a_response_that_runs_out_of_tokens_is_incomplete(server: Server) -> None:
    script = scripted(server, "So." + call("note", input="word " * 100))
    # Metadata this large is written on a thread, after a first try in place.
    response = respond(server, tools=[NOTE], max_output_tokens=90, metadata={"a": "b" * 200_000}, **script)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert response["output"][1]["input"].startswith("word ")
    in_chats_words = server.post("/v1/responses", input="Hi", max_completion_tokens=2, ignore_eos=True)
    assert (in_chats_words["status"], in_chats_words["usage"]["output_tokens"]) == ("incomplete", 2)


def test_a_stream_tells_of_a_full_context_in_a_failed_response(server: Server) -> None:
    created, failed = events_of(server, model="m", input="word " * 9000, **CODEX)
    error = failed["response"]["error"]
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert error["code"] == "context_length_exceeded" and error["message"].startswith("input: ")
    # The API sends this code and Codex reads it, but the package's list of codes lacks it.
    error["code"] = "invalid_prompt"
    for event in (created, failed):
        checked(EVENT.validate_json(json.dumps(event), strict=True))
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        server.openai.responses.create(model="m", input="word " * 9000)


def test_what_is_not_served_is_refused_with_what_to_do_instead(server: Server) -> None:
    def user(part: Json) -> Json:
        return {"input": [{"role": "user", "content": [part]}]}

    broken = PATCH | {"format": PATCH["format"] | {"definition": "start: nothing"}}
    bad_picture = user({"type": "input_image", "image_url": {"url": 1}})
    for body, field, advice in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "send the whole conversation"),
        ({"background": True}, "background", "use `stream`"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "`instructions`"),
        ({"truncation": "auto"}, "truncation", "shorten `input`"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"n": 2}, "n", "must be 1"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "messages", "not supported"),
        ({"reasoning": "none"}, "reasoning", "an `effort`"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "fruit"}}}}, "text.format", "type"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "tools[1].type", "declare a `function`"),
        ({"tools": ["weather"]}, "tools[0].type", "declare a `function`"),
        ({"tools": [MAPS, WEATHER | {"name": "maps__find"}]}, "tools[1].name", "another tool"),
        ({"tools": [broken]}, "tools", "`nothing` is not defined"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not in `tools`"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": ["Hi"]}, "input[0]", "object"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "in place of its id"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "`web_search_call` is not served"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "string"),
        (user({"type": "input_image", "file_id": "file_1"}), "input[0].content[0].image_url", "stores no files"),
        (user({"type": "input_file", "file_data": ""}), "input[0].content[0].type", "send a file as text"),
        (bad_picture | {"instructions": "Look."}, "input[0]", "must be a string"),
    ]:
        error = server.refusal("/v1/responses", **{"input": "Hi", "stream": True} | body)
        assert error["param"] == field and advice in error["message"], (body, error)
