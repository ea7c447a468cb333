"""Checks Baton on this machine's GPU: correctness, batch invariance and speed."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import table
from .processes import session
from .run import BUNDLE, CHECKS, Run
from .sizes import LLAMA_8B, TINY
from .stages import STAGES

# Of 9 minutes, the rest is for cleaning up.
DEFAULT_SECONDS = 525
MOST_LOG_BYTES = 8 << 20
# Room for the two generated models, which take 19 GB.
WORK_BYTES = 24 << 30


def stage_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in STAGES]:
        raise argparse.ArgumentTypeError(f"there is no stage {unknown[0]!r}; choose from {','.join(STAGES)}")
    return [name for name in STAGES if name in names]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for report.jsonl, check.log and the machine code")
    add("--stages", type=stage_names, default=list(STAGES), metavar="LIST", help=f"some of {','.join(STAGES)}")
    add("--seconds", type=int, default=DEFAULT_SECONDS, metavar="N", help="the time for all (default: %(default)s)")
    add("--work", type=Path, metavar="DIR", help="keep the generated models and the kernel cache here")
    add("--emulate", action="store_true", help="run at tiny sizes on the stand-in driver, with no GPU")
    add("--strict", action="store_true", help="also fail if a check is skipped for lack of a package or a tool")
    args = parser.parse_args()
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    if not CHECKS.exists():
        parser.error(f"there is no {CHECKS}; run the check that scripts/gpu-bundle packs")
    try:
        for folder in filter(None, (args.out, args.work)):
            folder.mkdir(parents=True, exist_ok=True)
        for name in ("report.jsonl", "check.log"):
            (args.out / name).write_text("")
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    return args


def scratch_parent() -> str | None:
    """Memory if it has room, since writing 16 GB to a disk can take minutes."""
    memory = "/dev/shm"
    return memory if Path(memory).is_dir() and shutil.disk_usage(memory).free > 2 * WORK_BYTES else None


def allowance(names: list[str], index: int, total: float, left: float) -> float:
    """Up to three times a stage's share, as long as each later stage keeps half of its own."""
    shares = [STAGES[name].share for name in names]
    second = total / sum(shares)
    return max(min(3 * shares[index] * second, left - sum(shares[index + 1 :]) * second / 2), 0.0)


def run_stage(run: Run, seconds: float) -> None:
    def work() -> None:
        print(f"==== {run.stage}", flush=True)
        with run.attempt("stage"):
            STAGES[run.stage].work(run)

    start = time.monotonic()
    run.deadline = start + seconds
    with session(work, run.out / "check.log") as process:
        process.join(seconds)
        status = process.exitcode
    if status != 0:
        reason = f"it passed its deadline of {seconds:.0f} s" if status is None else f"it ended with {status}"
        run.judged("stage", False, reason=reason)
    records = [record for record in run.records() if record["stage"] == run.stage]
    if not records:
        run.judged("stage", False, reason="it reported nothing")
    run.measured("stage", seconds=time.monotonic() - start)
    print(table.stage_summary(run.stage, run.records()), flush=True)


def run_stages(run: Run, names: list[str], seconds: float) -> None:
    end = time.monotonic() + seconds
    for index, name in enumerate(names):
        run_stage(replace(run, stage=name), allowance(names, index, seconds, end - time.monotonic()))


def shorten(log: Path) -> None:
    if log.stat().st_size > MOST_LOG_BYTES:
        with open(log, "rb") as file:
            head = file.read(MOST_LOG_BYTES // 2)
            file.seek(-MOST_LOG_BYTES // 2, 2)
            tail = file.read()
        log.write_bytes(head + b"\n[...]\n" + tail)


def main() -> int:
    args = arguments()
    # The stages are in sessions of their own, so only an orderly exit ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ExitStack() as stack:
        work = args.work or stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-gpu-", dir=scratch_parent()))
        run = Run(args.out.resolve(), Path(work).resolve(), TINY if args.emulate else LLAMA_8B, args.emulate, "start")
        run.measured("bundle", version=(BUNDLE / "VERSION").read_text().strip(), python=sys.version)
        log = run.out / "check.log"
        stack.callback(shorten, log)

        # The models are written while the first stages run.
        layers = {"two layers": 2, "whole": run.sizes.model.layers}
        for count in {layers[model] for name in args.stages if (model := STAGES[name].model)}:
            stack.enter_context(session(partial(run.model, count), log))

        run_stages(run, args.stages, args.seconds)
        records = run.records()
        print("\n" + table.render(records, run.sizes, run.emulated), flush=True)

    failed = any(record["status"] == "failed" for record in records)
    lacking = any(record.get("lacking") for record in records)
    # With everything installed, a gap in the table means that it and a check disagree about a name.
    gaps = args.stages == list(STAGES) and table.has_gaps(records, run.sizes)
    return int(failed or (args.strict and (lacking or gaps)))
