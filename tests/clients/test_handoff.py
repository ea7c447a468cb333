"""What a client sees of the handoff: nothing. Generation state, usage and text equal a single worker's."""

from typing import Any

import pytest
from harness import Json, Server, salt

STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who had three daughters. One day"
END = 2  # SmolLM2's <|im_end|>
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 6}}, "required": ["name"]}


def complete(server: Server, **options: Any) -> Json:
    ask = {"prompt": STORY, "temperature": 0, "max_tokens": 8, "logprobs": 2, "return_token_ids": True} | options
    return server.post("/v1/completions", **ask)


def same_on_both(split: Server, single: Server, **options: Any) -> list[Json]:
    ours, theirs = complete(split, **options), complete(single, **options, cache_salt=salt())
    assert ours["choices"] == theirs["choices"]
    assert ours["usage"]["completion_tokens"] == theirs["usage"]["completion_tokens"]
    return ours["choices"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 1},
        {"guided_json": SCHEMA, "max_tokens": 16},
        {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.3},
        {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "seed": 3},
        {"prompt": [500]},
    ],
    ids=str,
)
def test_generation_state_crosses_once(split: Server, single: Server, options: Json) -> None:
    [choice] = same_on_both(split, single, **options)
    assert len(choice["token_ids"]) == len(choice["logprobs"]["tokens"]) > 0


def test_a_first_token_that_ends_the_answer(split: Server, single: Server) -> None:
    [choice] = same_on_both(split, single, logit_bias={END: 100})
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [END], "stop")


def test_a_stop_string_across_the_first_two_tokens(split: Server, single: Server) -> None:
    first, second = complete(single)["choices"][0]["logprobs"]["tokens"][:2]
    stop = first[-1] + second[:2]
    [choice] = same_on_both(split, single, stop=stop)
    assert (choice["text"], len(choice["token_ids"]), choice["stop_reason"]) == (first[:-1], 2, stop)


def test_a_bad_word_of_several_tokens_loses_only_its_last(split: Server, single: Server) -> None:
    free = complete(single)["choices"][0]
    [choice] = same_on_both(split, single, bad_words=["".join(free["logprobs"]["tokens"][1:3])])
    assert choice["token_ids"][:2] == free["token_ids"][:2] and choice["token_ids"][2] != free["token_ids"][2]


def test_seeded_choices_differ_from_each_other_only(split: Server, single: Server) -> None:
    choices = same_on_both(split, single, temperature=1.5, seed=11, n=3)
    assert len({choice["text"] for choice in choices}) == 3


def test_echo_on_a_warm_cache_scores_the_whole_prompt(split: Server, single: Server) -> None:
    complete(split)
    [choice] = same_on_both(split, single, echo=True, max_tokens=2)
    assert len(choice["logprobs"]["token_logprobs"]) == len(choice["prompt_token_ids"]) + 2
    assert None not in choice["logprobs"]["token_logprobs"][1:]


def test_cached_tokens_are_those_that_nobody_computed(split: Server) -> None:
    def usage(**options: Any) -> Json:
        return complete(split, max_tokens=2, **options)["usage"]

    ours = salt()
    cold, warm = usage(cache_salt=ours, n=2), usage(cache_salt=ours)
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert 0 < warm["prompt_tokens_details"]["cached_tokens"] <= warm["prompt_tokens"] == cold["prompt_tokens"]
    assert usage(cache_salt=ours[:4], extra_key=ours[4:])["prompt_tokens_details"]["cached_tokens"] == 0
    options = {"include_usage": True, "continuous_usage_stats": True}
    ask = {"prompt": STORY, "temperature": 0, "max_tokens": 2, "cache_salt": ours, "stream_options": options}
    stream = split.stream("/v1/completions", **ask)
    assert [event["usage"]["completion_tokens"] for event in stream] == [1, 2, 2]
    assert stream[-1]["usage"] == warm
    assert split.http.post("/flush_cache").status_code == 200
    assert usage(cache_salt=ours)["prompt_tokens_details"]["cached_tokens"] == 0


TEXT = "né 🧑‍🚀 STO STOP 終"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, TEXT),
        ({"stop": "STOP"}, "né 🧑‍🚀 STO "),
        ({"stop": ["🚀", "STO"], "include_stop_str_in_output": True}, "né 🧑‍🚀"),
        ({"stop": ["STOPS", "終わり"]}, TEXT),
    ],
    ids=str,
)
def test_text_does_not_depend_on_streaming(split: Server, single: Server, options: Json, expected: str) -> None:
    ask = {"prompt": STORY, "temperature": 0, "max_tokens": 40, "guided_choice": [TEXT]} | options
    [choice] = same_on_both(split, single, **ask)
    pieces = [event["choices"][0]["text"] for event in split.stream("/v1/completions", **ask)]
    assert choice["text"] == "".join(pieces) == expected


def test_an_answer_cut_inside_a_character_or_a_stop_releases_what_was_held(split: Server) -> None:
    ask = {"prompt": "Say:", "temperature": 0, "guided_choice": ["🚀 STO"], "stop": "STOP"}
    ids = complete(split, **ask, max_tokens=20)["choices"][0]["token_ids"][:-1]
    for length in range(1, len(ids) + 1):
        pieces = [event["choices"][0]["text"] for event in split.stream("/v1/completions", **ask, max_tokens=length)]
        assert "".join(pieces) == split.post("/detokenize", tokens=ids[:length])["prompt"]
