"""`baton doctor`, and NVIDIA's sanitizer and profiler around the Rust checks."""

import csv
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from subprocess import PIPE, STDOUT

from .run import BATON, Failure, Record, Run

SANITIZERS = ("memcheck", "racecheck", "synccheck")
# Few enough that a kernel is replayed only a few times.
METRICS = (
    "gpu__time_duration.sum",
    "dram__bytes_read.sum",
    "dram__bytes_write.sum",
    "lts__t_bytes.sum",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "launch__registers_per_thread",
)
# What the tools say where the driver or a sandbox keeps them from the GPU.
REFUSALS = ("Device not supported", "ERR_NVGPUCTRPERM", "Failed to initialize the profiler")


def output_of(run: Run, command: list[str]) -> tuple[int | None, str]:
    """The status is None if the stage's time ran out. What was written until then is kept."""
    variables, seconds = run.environment(), run.seconds_left() - 2
    try:
        done = subprocess.run(command, env=variables, timeout=seconds, stdout=PIPE, stderr=STDOUT, check=False)
        status, output = done.returncode, done.stdout
    except subprocess.TimeoutExpired as late:
        status, output = None, late.stdout or b""
    text = output.decode(errors="replace")
    print(text, flush=True)
    return status, text


def doctor(run: Run) -> None:
    """Its problems with networks do not matter here, and those with CUDA fail the next check."""
    run.measured("doctor", lines=output_of(run, [str(BATON), "doctor"])[1].splitlines())


def under(run: Run, check: str, tool: list[str], command: list[str]) -> str | None:
    """Returns the output of a clean run under the tool, or None if the check is skipped."""
    if run.emulated:
        require_clean(*output_of(run, command))
        run.skipped(check, f"{tool[0]} needs a GPU; its workload ran without it", lacking=False)
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    program = shutil.which(tool[0]) or shutil.which(toolkit / "bin" / tool[0])
    if program is None:
        run.skipped(check, f"{tool[0]} is not installed", lacking=True)
        return None
    status, output = output_of(run, [str(program), *tool[1:], *command])
    if refusal := next((words for words in REFUSALS if words in output), None):
        run.skipped(check, f"{tool[0]} cannot use this GPU: {refusal}", lacking=True)
        return None
    require_clean(status, output)
    return output


def require_clean(status: int | None, output: str) -> None:
    failures = [line for line in output.splitlines() if '"status":"failed"' in line]
    if status != 0 or failures:
        ending = "it ran out of time" if status is None else f"it ended with {status}"
        raise Failure(f"{ending}: {(failures or output.strip().splitlines() or [''])[-1]}")


def sanitize(run: Run) -> None:
    """Without the self-test, so that only Baton's own kernels run, in the one process."""
    workload = run.command("accuracy", *run.fixtures(run.sizes.sanitized_fixtures), self_test=False)

    def check(name: str) -> None:
        tool = ["compute-sanitizer", "--tool", name, "--error-exitcode", "86", "--print-limit", "20"]
        with run.attempt(name):
            if (output := under(run, name, tool, workload)) is not None:
                summaries = [line for line in output.splitlines() if " SUMMARY: " in line]
                run.judged(name, bool(summaries), summaries=summaries)

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, SANITIZERS))


def ncu(run: Run, model: Path) -> None:
    tool = ["ncu", "--clock-control", "none", "--target-processes", "application-only", "--metrics", ",".join(METRICS)]
    tool += ["--csv", "--print-units", "base"]
    # Each launch takes a fraction of a second here, so the middle load is left out.
    first, _, last = run.sizes.streams
    run = replace(run, sizes=replace(run.sizes, streams=(first, last)))
    with run.attempt("ncu"):
        if (output := under(run, "ncu", tool, run.command("launches", model))) is not None:
            run.measured("ncu", launches=launches(output))


def launches(output: str) -> list[Record]:
    """From ncu's CSV, which has a line for each launch and metric."""
    found: dict[str, Record] = {}
    for line in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        launch = {"kernel": line["Kernel Name"], "grid": line.get("Grid Size"), "block": line.get("Block Size")}
        found.setdefault(line["ID"], launch)[line["Metric Name"]] = line["Metric Value"].replace(",", "")
    if not found:
        raise Failure("ncu profiled no kernel")
    return list(found.values())
