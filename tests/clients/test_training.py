"""A trainer's calls have the shapes that SGLang's and vLLM's clients read, and gRPC has the same calls."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import grpc
import pytest
from harness import FIXTURES, ROOT, Json, Server, serve

ASK: Json = {"input_ids": [5, 6, 7, 8], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("trained")
    shutil.copytree(FIXTURES / "llama3", folder / "step-100")
    flags = f"--kv-tokens 8192 --disaggregate always --weights-dir {folder} --weight-version start"
    with serve(folder, FIXTURES / "llama3", flags) as server:
        assert version(server) == "start"
        yield server


def version(server: Server) -> str:
    name: str = server.post("/generate", **ASK)["meta_info"]["weight_version"]
    assert server.http.get("/weight_info").json() == {"weight_version": name}
    return name


def test_sglangs_routes(trained: Server) -> None:
    assert trained.post("/pause_generation", mode="in_place")["status"] == "ok"
    assert [trained.http.get(path).status_code for path in ("/ready", "/health_generate")] == [200, 200]
    reply = trained.post("/update_weights_from_disk", model_path="step-100", weight_version="a", flush_cache=True)
    assert (reply["success"], reply["num_paused_requests"]) == (True, 0)
    assert trained.post("/continue_generation")["status"] == "ok"
    assert version(trained) == "a"
    reply = trained.post("/update_weight_version", new_version="b")
    assert (reply["success"], reply["new_version"], version(trained)) == (True, "b", "b")
    trained.post("/update_weights_from_disk", model_path="step-100", weight_version="c", keep_pause=True)
    assert trained.http.get("/is_paused").json() == {"is_paused": True}
    assert trained.http.post("/continue_generation").status_code == 200
    assert version(trained) == "c"


def test_vllms_routes(trained: Server) -> None:
    assert trained.post("/pause?mode=keep&clear_cache=False") == {"status": "paused"}
    assert trained.post("/update_weights", weight_dir="step-100", weight_version="d") == {"status": "ok"}
    assert trained.post("/resume") == {"status": "resumed"}
    assert version(trained) == "d"
    reply = trained.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": "step-100"})
    assert reply == {"results": [None]}
    assert re.fullmatch("[0-9a-f]{12}", version(trained))

    def cached() -> int:
        return trained.post("/generate", **ASK | {"input_ids": list(range(5, 45))})["meta_info"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    assert trained.post("/reset_prefix_cache?reset_running_requests=true") == {"success": True}
    assert cached() == 0


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/pause_generation", {"mode": "keep"}, "mode"),
        ("/pause?mode=retract", {}, "mode"),
        ("/pause", {"mode": "retract"}, "mode"),
        ("/pause_generation?mode=keep", {}, "mode"),
        ("/pause?model=one", {"model": "another"}, "model"),
        ("/sleep?level=3", {}, "level"),
        ("/sleep", {"level": 3}, "level"),
        ("/wake_up", {"tags": ["optimizer"]}, "tags"),
        ("/release_memory_occupation?tags=optimizer", {}, "tags"),
        ("/release_memory_occupation", {"tags": ["optimizer"]}, "tags"),
        ("/update_weights_from_disk", {"model_path": "step-100", "load_format": "pt"}, "load_format"),
        ("/update_weights_from_disk", {"model_path": "step-100", "weight_version": "a\nb"}, "weight_version"),
        ("/update_weight_version", {"new_version": ""}, "new_version"),
        ("/update_weights", {"update_info": {"names": []}}, "update_info"),
        ("/update_weights", {}, "weight_dir"),
        ("/collective_rpc", {"method": "anything"}, "method"),
    ],
)
def test_a_refusal_names_the_field_and_pauses_nothing(trained: Server, path: str, body: Json, field: str) -> None:
    assert trained.refusal(path, **body)["param"] == field
    assert trained.http.get("/is_paused").json() == {"is_paused": False}


def test_other_ways_to_send_weights_are_refused_by_name(trained: Server) -> None:
    for path in ("/update_weights_from_distributed", "/update_weights_from_tensor", "/init_weight_transfer_engine"):
        assert "/update_weights_from_disk" in trained.refusal(path)["message"]
    assert trained.refusal("/pause?model=absent", 404)["param"] == "model"
    assert trained.http.post("/pause", json={"model": "absent"}).status_code == 404


def test_grpc_has_the_same_calls(trained: Server, admin_type: Any, pb: ModuleType) -> None:
    with grpc.insecure_channel(trained.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        admin = admin_type(channel)
        assert admin.Pause(pb.PauseRequest(mode="MODE_RETRACT")).paused
        reply = admin.UpdateWeights(pb.UpdateWeightsRequest(path="step-100", weight_version="e"))
        assert (reply.weight_version, reply.workers) == ("e", 2)
        assert admin.ReleaseMemory(pb.MemoryRequest()).sleeping
        assert admin.ResumeMemory(pb.MemoryRequest(weights=True)).sleeping
        assert admin.ResumeMemory(pb.MemoryRequest(kv_cache=True)) == pb.TrainingState(paused=True, weight_version="e")
        assert not admin.Resume(pb.TrainingTarget()).paused
        assert admin.SetWeightVersion(pb.SetWeightVersionRequest(weight_version="f")).weight_version == "f"
        assert admin.ForgetUpdate(pb.TrainingTarget()) == admin.GetTrainingState(pb.TrainingTarget())
        refused = admin.UpdateWeights.future(pb.UpdateWeightsRequest(path=".."))
        assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert version(trained) == "f"


def test_the_manuals_calls_work(trained: Server) -> None:
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/use/training.md").read_text(), re.DOTALL)
    calls = [line for block in blocks for line in block.splitlines() if line.startswith("curl") and "lora" not in line]
    assert len(calls) >= 6
    for call in calls:
        command = call.replace("curl", "curl --fail-with-body -sS --noproxy '*'", 1)
        subprocess.run(["bash", "-c", command.replace("localhost:8000", trained.url)], check=True)
    assert version(trained) == "100"
