"""Pinning, roles, adapters and metrics."""

from typing import Any

from harness import Json, Server, eventually

ASK: Json = {"prompt": [5, 6, 7, 8], "max_tokens": 4, "temperature": 0, "logprobs": 0, "ignore_eos": True}


def test_a_request_can_pin_a_worker(tiny: Server) -> None:
    for worker in tiny.workers():
        response = tiny.http.post("/v1/completions", json=ASK, headers={"x-baton-worker": worker["id"]})
        assert response.status_code == 200, response.text
        recent = tiny.http.get("/v1/cluster/requests").json()["requests"]
        [request] = [request for request in recent if request["request_id"] == response.json()["id"]]
        assert request[f"{worker['role']}_worker"] == worker["id"]
    refused = tiny.http.post("/v1/completions", json=ASK, headers={"x-baton-worker": "nobody"})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "worker")


def test_a_role_change(tiny: Server) -> None:
    def roles() -> dict[str, str]:
        return {worker["id"]: worker["role"] for worker in tiny.workers()}

    before = roles()
    worker = min(before)
    path = f"/v1/cluster/workers/{worker}/role"
    assert tiny.post(path, role="both") == {"role": "both"}
    assert roles() == before | {worker: "both"}
    assert tiny.refusal(path, role="boss")["param"] == "role"
    tiny.refusal("/v1/cluster/workers/nobody/role", 404, role="both")
    tiny.post(path, role=before[worker])


def test_an_adapter_is_a_model_while_it_is_loaded(tiny: Server) -> None:
    def logprobs(**options: Any) -> list[float]:
        return tiny.post("/v1/completions", **ASK, **options)["choices"][0]["logprobs"]["token_logprobs"]

    def models() -> list[tuple[str, str | None]]:
        return [(model["id"], model["parent"]) for model in tiny.http.get("/v1/models").json()["data"]]

    base = logprobs()
    tiny.post("/v1/load_lora_adapter", lora_name="tuned", lora_path="everything")
    assert models() == [("m", None), ("tuned", "m")]
    assert logprobs(model="tuned") == logprobs(lora_path="tuned") != base == logprobs(model="m")
    assert logprobs(model="m:tuned") == logprobs(model="tuned", lora_path="") == logprobs(model="tuned")
    for absent in ("m:absent", "absent:tuned"):
        tiny.refusal("/v1/completions", 404, **ASK, model=absent)
    params = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    reply = tiny.post(
        "/generate", input_ids=ASK["prompt"], sampling_params=params, return_logprob=True, lora_path="tuned"
    )
    assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == logprobs(model="tuned")
    tiny.refusal("/v1/load_lora_adapter", lora_name="outside", lora_path="../adapters/everything")
    tiny.post("/v1/unload_lora_adapter", lora_name="tuned")
    eventually(lambda: models() == [("m", None)], "the adapter is gone")
    assert tiny.refusal("/v1/completions", 404, **ASK, model="tuned")["param"] == "model"


def test_replies_are_counted_by_route_and_status(tiny: Server) -> None:
    def refused() -> int:
        series = 'baton_http_responses_total{route="/v1/completions",status="400"}'
        lines = tiny.http.get("/metrics").text.splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith(series))

    before = refused()
    tiny.refusal("/v1/completions", prompt=[])
    assert refused() == before + 1
