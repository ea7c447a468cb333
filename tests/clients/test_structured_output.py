"""Constraints, under every dialect's spelling."""

import datetime
import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from harness import Json, Server

ASK: Json = {"messages": [{"role": "user", "content": "Name a city."}], "temperature": 0, "max_tokens": 60}
SCHEMA: Json = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
GBNF = 'root ::= "Oslo" | "Lima"'


def answer(server: Server, spelling: Json) -> str:
    choice = server.post("/v1/chat/completions", **ASK, **spelling)["choices"][0]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def test_every_spelling_of_a_schema_gives_one_answer(split: Server) -> None:
    [text] = {
        answer(split, spelling)
        for spelling in [
            {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}},
            {"structured_outputs": {"json": SCHEMA}},
            {"guided_json": SCHEMA},
            {"json_schema": json.dumps(SCHEMA)},
        ]
    }
    jsonschema.validate(json.loads(text), SCHEMA)
    ids = split.post("/tokenize", messages=ASK["messages"])["tokens"]
    sglang = split.post(
        "/generate", input_ids=ids, sampling_params={"temperature": 0, "json_schema": json.dumps(SCHEMA)}
    )
    params = {"temperature": 0, "structured_outputs": {"json": SCHEMA}}
    vllm = split.post("/inference/v1/generate", token_ids=ids, sampling_params=params, output_mode="text")
    assert sglang["text"] == vllm["choices"][0]["text"] == text


@pytest.mark.parametrize(
    "spelling",
    [
        {"structured_outputs": {"regex": "Oslo|Lima"}},
        {"structured_outputs": {"choice": ["Oslo", "Lima"]}},
        {"structured_outputs": {"grammar": 'start: "Oslo" | "Lima"'}},
        {"guided_regex": "Oslo|Lima"},
        {"guided_choice": ["Oslo", "Lima"]},
        {"guided_grammar": GBNF},
        {"regex": "Oslo|Lima", "ignore_eos": True},
        {"ebnf": GBNF},
        {"structural_tag": json.dumps({"format": {"type": "regex", "pattern": "Oslo|Lima"}})},
    ],
    ids=str,
)
def test_other_constraints(split: Server, spelling: Json) -> None:
    assert answer(split, spelling) in ("Oslo", "Lima")


def test_any_object(split: Server) -> None:
    # The bias closes the object at once, which this model would take long to do.
    closing = {"logit_bias": {split.tokenize("}")[0]: 100}}
    for spelling in ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}):
        assert isinstance(json.loads(answer(split, spelling | closing)), dict)


def test_whitespace_is_bounded_or_as_asked(split: Server) -> None:
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    eager = {"logit_bias": {split.tokenize("\n")[0]: 100}}
    assert json.loads(answer(split, {"guided_json": schema} | eager)) == [1, 1]
    tight = {"structured_outputs": {"json": schema, "disable_any_whitespace": True}}
    assert not re.search(r"\s", answer(split, tight | eager))


def test_the_openai_package_parses_into_a_class(split: Server) -> None:
    class Verdict(pydantic.BaseModel):
        is_city: bool

    reply = split.openai.chat.completions.parse(model="m", response_format=Verdict, **ASK)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


class Circle(pydantic.BaseModel, extra="forbid"):
    kind: Literal["circle"] = "circle"


class Square(pydantic.BaseModel, extra="forbid"):
    kind: Literal["square"] = "square"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


def test_what_pydantic_writes_is_served(split: Server) -> None:
    class Drawing(pydantic.BaseModel, extra="forbid"):
        shape: Annotated[Circle | Square, pydantic.Field(discriminator="kind")]
        colours: set[Colour]
        sides: dict[Literal["top", "left"], bool]
        file: Path
        day: datetime.date
        word: Annotated[str, pydantic.Field(pattern=r"^\bcat\b$")]

    closing = {split.tokenize(text)[0]: 100 for text in ('"', "}")}
    ask = ASK | {"max_tokens": 120, "logit_bias": closing, "guided_json": Drawing.model_json_schema()}
    Drawing.model_validate_json(split.post("/v1/chat/completions", **ask)["choices"][0]["message"]["content"])

    class Tagged(pydantic.BaseModel):
        tags: set[str]

    refusal = split.refusal("/v1/chat/completions", **ASK, guided_json=Tagged.model_json_schema())
    assert "#/properties/tags: `uniqueItems`" in refusal["message"]


@pytest.mark.parametrize(
    ("spelling", "field"),
    [
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"ebnf": "root ::= missing"}, "ebnf"),
        ({"regex": "a" * 300_000}, "regex"),
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "structured_outputs.json"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"guided_regex": "a", "ebnf": GBNF}, "guided_regex"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_reaches_no_worker(split: Server, spelling: Json, field: str) -> None:
    assert split.refusal("/v1/chat/completions", **ASK, **spelling, stream=True, request_id="bad")["param"] == field
    rows = [row for row in split.http.get("/v1/cluster/requests").json()["requests"] if row["request_id"] == "bad"]
    assert {(row["outcome"], row["prefill_worker"], row["decode_worker"]) for row in rows} == {("invalid", "", "")}
