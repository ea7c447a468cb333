"""The parts of the driver that a clean emulated run does not reach: failures, NVIDIA's tools, and speeds."""

import os
import select
import signal
import subprocess
from dataclasses import replace

import pytest
from driver import main, table, tools
from driver.run import Run
from driver.sizes import LLAMA_8B
from driver.stages import STAGES, Stage


@pytest.fixture
def run(tmp_path):
    (tmp_path / "report.jsonl").touch()
    return Run(tmp_path, tmp_path, LLAMA_8B, emulated=False)


def test_a_stage_that_raises_dies_or_is_silent_fails_and_the_next_one_runs(run, monkeypatch):
    works = {
        "raises": lambda _: 1 / 0,
        "dies": lambda _: os.kill(os.getpid(), signal.SIGKILL),
        "silent": lambda _: None,
        "works": lambda run: run.judged("sum", True),
    }
    for name, work in works.items():
        monkeypatch.setitem(STAGES, name, Stage(work, 1))
    main.run_stages(run, list(works), 600)
    outcomes = [(r["stage"], r["status"], r.get("reason")) for r in run.records() if r["status"] != "measured"]
    assert outcomes == [
        ("raises", "failed", "ZeroDivisionError: division by zero"),
        ("dies", "failed", "it ended with -9"),
        ("silent", "failed", "it reported nothing"),
        ("works", "passed", None),
    ]


def test_a_deadline_ends_a_stage_and_what_it_started(run, monkeypatch):
    reader, writer = os.pipe()

    def hang(_):
        subprocess.run(["sleep", "600"], pass_fds=[writer], process_group=0, check=False)

    monkeypatch.setitem(STAGES, "hangs", Stage(hang, 1))
    main.run_stages(run, ["hangs"], 1)
    os.close(writer)
    assert run.records()[0]["reason"] == "it passed its deadline of 1 s"
    assert select.select([reader], [], [], 60)[0], "the child still holds the pipe"


def test_stages_that_all_overrun_each_get_time_and_end_within_the_whole():
    names, left = list(STAGES), 540.0
    for index, name in enumerate(names):
        seconds = main.allowance(names, index, 540, left)
        assert seconds >= STAGES[name].share / 2
        left -= seconds
    assert left >= 0


def fake_tool(run, monkeypatch, name, output, status):
    (run.work / name).write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\nexit {status}\n")
    (run.work / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{run.work}:{os.environ['PATH']}")
    monkeypatch.setattr(Run, "seconds_left", lambda _: 60)


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        ("========= ERROR SUMMARY: 0 errors", 0, "passed"),
        ("========= ERROR SUMMARY: 2 errors", 86, "failed"),
        ('{"check":"accuracy","status":"failed"}\n========= ERROR SUMMARY: 0 errors', 0, "failed"),
        ("", 0, "failed"),
        ("========= Error: Device not supported.", 86, "skipped"),
    ],
)
def test_only_a_clean_run_under_the_sanitizer_passes(run, monkeypatch, output, status, expected):
    fake_tool(run, monkeypatch, "compute-sanitizer", output, status)
    tools.sanitize(replace(run, sizes=replace(run.sizes, sanitized_fixtures=())))
    assert [record["status"] for record in run.records()] == [expected] * len(tools.SANITIZERS)


def test_the_profilers_lines_are_gathered_by_launch(run, monkeypatch):
    output = """==PROF== Connected to process 7
"ID","Kernel Name","Block Size","Grid Size","Metric Name","Metric Unit","Metric Value"
"0","norm","(256, 1, 1)","(4, 1, 1)","gpu__time_duration.sum","ns","2,304"
"0","norm","(256, 1, 1)","(4, 1, 1)","dram__bytes_read.sum","byte","512"
"1","norm","(256, 1, 1)","(1, 1, 1)","gpu__time_duration.sum","ns","900"
"""
    fake_tool(run, monkeypatch, "ncu", output, 0)
    tools.ncu(run, run.work)
    first, second = run.records()[0]["launches"]
    assert (first["gpu__time_duration.sum"], first["dram__bytes_read.sum"]) == ("2304", "512")
    assert second["grid"] == "(1, 1, 1)"


def test_the_table_judges_speeds_on_a_gpu_and_hides_emulated_ones(run):
    run.measured("bandwidth", bytes_a_second=3e12)
    run.measured("decode step", by="baton", streams=1, seconds=0.005)
    run.measured("decode step", by="baton", streams=32, seconds=0.008)
    run.measured("decode step", by="no graphs", streams=1, seconds=0.00625)
    for name in run.sizes.model.matrices():
        for rows in run.sizes.product_rows:
            run.measured("product", by="pytorch", format="bf16", matrix=name, rows=rows, seconds=1.0)
            run.measured("product", by="baton", format="bf16", matrix=name, rows=rows, seconds=1.0 + (rows == 64))

    def shown(emulated):
        return " ".join(table.render(run.records(), run.sizes, emulated).split())

    assert "Decode, 1 x 1,024 200 tok/s 168 tok/s met transformers not measured, ceiling 198 tok/s" in shown(False)
    assert "without overlap not measured without graphs 160 tok/s" in shown(False)
    assert "Decode, 32 x 1,024 4,000 tok/s 4,200 tok/s MISSED" in shown(False)
    assert "worst row count 0.50x 0.95x MISSED" in shown(False)
    assert table.has_gaps(run.records(), run.sizes)
    assert not any(word in shown(True) for word in (" met ", "MISSED", "4,000", "0.50x", "3.00 TB/s"))
