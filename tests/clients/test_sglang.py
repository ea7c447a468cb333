"""SGLang's own routes."""

import math
from statistics import fmean
from typing import Any

import pytest
from harness import Json, Server

TEXT = "The capital of France is"


def greedy(tokens: int | None, **options: Any) -> Json:
    return {"temperature": 0, "max_new_tokens": tokens} | options


def test_a_stream_is_cumulative(split: Server) -> None:
    ask = {"text": TEXT, "sampling_params": greedy(4), "return_logprob": True, "rid": "r"}
    whole, frames = split.post("/generate", **ask), split.stream("/generate", **ask)
    assert whole["text"].startswith(" Paris") and whole["meta_info"]["id"] == "r"
    assert [frame["output_ids"] for frame in frames] == [whole["output_ids"][:end] for end in range(1, 5)]
    assert [frame["meta_info"]["finish_reason"] for frame in frames] == [None] * 3 + [{"type": "length", "length": 4}]
    assert frames[-1]["text"] == whole["text"] and frames[-1]["meta_info"]["e2e_latency"] > 0
    assert frames[-1]["meta_info"]["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"]
    assert whole["meta_info"]["input_token_logprobs"] == []


def test_a_batch_takes_values_for_each_prompt(split: Server) -> None:
    ask = {"text": [TEXT, "One, two,"], "sampling_params": [greedy(1), greedy(3)], "return_logprob": [True, False]}
    replies = split.post("/generate", **ask, rid="b")
    metas = [reply["meta_info"] for reply in replies]
    summary = [(meta["id"], meta["completion_tokens"], "output_token_logprobs" in meta) for meta in metas]
    assert summary == [("b_0", 1, True), ("b_1", 3, False)]
    last = {frame["index"]: frame["text"] for frame in split.stream("/generate", **ask)}
    assert last == {index: reply["text"] for index, reply in enumerate(replies)}
    assert len(split.post("/generate", text=TEXT, sampling_params={"n": 3, "max_new_tokens": 1})) == 3


def test_every_score_equals_a_single_workers(split: Server, single: Server) -> None:
    prompt = split.tokenize(TEXT)
    ask = {
        "input_ids": prompt,
        "sampling_params": greedy(3),
        "logprob_start_len": 1,
        "top_logprobs_num": 2,
        "token_ids_logprob": [7, prompt[-1]],
    } | dict.fromkeys(["return_logprob", "return_text_in_logprobs", "return_entropy", "return_hidden_states"], True)
    meta, alone = (server.post("/generate", **ask)["meta_info"] for server in (split, single))
    for varying in ("id", "e2e_latency", "timings"):
        del meta[varying], alone[varying]
    assert meta == alone

    scores = meta["input_token_logprobs"]
    assert [entry[1] for entry in scores] == prompt[1:] and scores[0] == [None, prompt[1], " capital"]
    assert meta["normalized_prompt_logprob"] == pytest.approx(fmean(entry[0] for entry in scores[1:]))
    assert meta["input_top_logprobs"][0] is None and len(meta["input_top_logprobs"]) == len(scores)
    assert meta["input_token_ids_logprobs"][-1][1] == scores[-1]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert [[entry[1] for entry in asked] for asked in meta["output_token_ids_logprobs"]] == [[7, prompt[-1]]] * 3
    # The entropy is at least the surprise of the likeliest token.
    for entropy, likeliest in zip(meta["output_token_entropy"], meta["output_token_logprobs"], strict=True):
        assert -likeliest[0] <= entropy < math.log(49152)
    of_prompt, *of_tokens = meta["hidden_states"]
    assert (len(of_prompt), len(of_tokens), {len(state) for state in of_prompt + of_tokens}) == (len(prompt), 2, {576})


def test_scoring_without_generating(split: Server) -> None:
    ask = {"text": [f"{TEXT} Paris", f"{TEXT} soup"], "sampling_params": greedy(0), "return_logprob": True}
    right, wrong = split.post("/generate", **ask, logprob_start_len=4)
    assert (right["text"], right["output_ids"]) == ("", [])
    assert right["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert right["meta_info"]["normalized_prompt_logprob"] > wrong["meta_info"]["normalized_prompt_logprob"] + 3
    assert split.post("/generate", **ask, logprob_start_len=6)[0]["meta_info"]["input_token_logprobs"] == []
    assert split.refusal("/generate", **ask, logprob_start_len=7)["param"] == "logprob_start_len"


def test_stops(split: Server) -> None:
    trimmed = split.post("/generate", text=TEXT, sampling_params=greedy(8, stop="ris"))
    assert (trimmed["text"], trimmed["meta_info"]["finish_reason"]) == (" Pa", {"type": "stop", "matched": "ris"})
    assert (
        split.post("/generate", text=TEXT, sampling_params=greedy(8, stop="ris", no_stop_trim=True))["text"] == " Paris"
    )


def test_the_default_length_is_128_and_null_lifts_it(tiny: Server) -> None:
    context = tiny.http.get("/model_info").json()["context_length"]
    for prompt, params, length in [(1, {}, 128), (context - 3, {}, 3), (context - 130, {"max_new_tokens": None}, 130)]:
        reply = tiny.post("/generate", input_ids=[5] * prompt, sampling_params=params | {"ignore_eos": True})
        assert len(reply["output_ids"]) == length


@pytest.mark.parametrize("abort", [{"rid": "doomed"}, {"abort_all": True}], ids=str)
def test_abort(split: Server, abort: Json) -> None:
    with split.open_stream(
        "/generate", text=TEXT, rid="doomed", sampling_params=greedy(None, ignore_eos=True)
    ) as stream:
        next(stream)
        split.post("/abort_request", **abort)
        assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"


def test_information_and_health(split: Server) -> None:
    model = split.http.get("/get_model_info").json()
    assert model == split.http.get("/model_info").json()
    assert (model["served_model_name"], model["architectures"]) == ("m", ["LlamaForCausalLM"])
    server = split.http.get("/get_server_info").json()
    assert server == split.http.get("/server_info").json() and server["version"]
    assert [split.http.get(path).status_code for path in ("/health", "/health_generate", "/ready")] == [200] * 3
