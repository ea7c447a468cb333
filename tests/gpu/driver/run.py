"""What a stage works with: the report, Baton's programs, the generated models and its deadline."""

import fcntl
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .sizes import Sizes

Record = dict[str, Any]

BUNDLE = Path(__file__).resolve().parent.parent
BATON = BUNDLE / "bin/baton"
CHECKS = BUNDLE / "bin/baton-gpu-checks"
# The stand-in poses as an H100 behind a driver for CUDA 13.
STAND_IN = {
    "STAND_IN_CAPABILITY": "90",
    "STAND_IN_DRIVER_VERSION": "13000",
    "STAND_IN_DEVICES": "1",
    "STAND_IN_MEMORY_MB": "2048",
}


class Failure(Exception):
    """Its message says all that is known, so it needs no traceback."""


@dataclass
class Run:
    out: Path
    work: Path
    sizes: Sizes
    emulated: bool
    stage: str = ""
    # On the clock of `time.monotonic`.
    deadline: float = 0.0

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.1)

    def write(self, record: Record) -> None:
        line = json.dumps({"stage": self.stage, "emulated": self.emulated} | record) + "\n"
        # In one call, so that neither another thread nor a deadline splits the line.
        with open(self.out / "report.jsonl", "ab", buffering=0) as report:
            report.write(line.encode())

    def records(self) -> list[Record]:
        lines = (self.out / "report.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def measured(self, check: str, **details: object) -> None:
        self.write({"check": check, "status": "measured"} | details)

    def judged(self, check: str, passed: bool, **details: object) -> None:
        self.write({"check": check, "status": "passed" if passed else "failed"} | details)

    def skipped(self, check: str, reason: str, *, lacking: bool) -> None:
        """`lacking` means that the check applies, and would run if something were installed."""
        self.write({"check": check, "status": "skipped", "reason": reason, "lacking": lacking})

    def has(self, check: str, *modules: str) -> bool:
        """Reports the check as skipped unless the Python modules are installed."""
        missing = [name for name in modules if importlib.util.find_spec(name) is None]
        if missing:
            self.skipped(check, f"{sys.executable} has no {' or '.join(missing)}", lacking=True)
        return not missing

    @contextmanager
    def attempt(self, check: str, **details: object) -> Iterator[None]:
        """Reports an exception as a failure, so that the rest of the stage still runs."""
        try:
            yield
        except Failure as failure:
            self.judged(check, False, reason=str(failure), **details)
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            self.judged(check, False, reason=f"{type(error).__name__}: {error}", **details)

    def environment(self) -> dict[str, str]:
        """For Baton's programs only: a PyTorch built for CUDA could not start on the stand-in's libraries."""
        # Settings that are meant for a real cluster on this host must not reach the checks.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
        variables["BATON_KERNEL_SOURCES"] = os.environ.get("BATON_KERNEL_SOURCES", str(BUNDLE / "kernels"))
        variables["XDG_CACHE_HOME"] = str(self.work / "cache")
        if self.emulated:
            folders = [str(BUNDLE / "stand-in"), os.environ.get("LD_LIBRARY_PATH", "")]
            variables |= STAND_IN | {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}
        return variables

    def command(self, *arguments: object, self_test: bool = True) -> list[str]:
        flags = ["--sizes", json.dumps(asdict(self.sizes)), *(["--self-test", BATON] if self_test else [])]
        return [str(part) for part in (CHECKS, *flags, *arguments)]

    def checks(self, name: str, *arguments: object, self_test: bool = True) -> None:
        """Runs one of the Rust checks. Its results go into the report as they come, so a hang loses none."""
        command, last_words = self.command(name, *arguments, self_test=self_test), ""
        pipes: Record = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, env=self.environment(), **pipes) as process:
            for line in process.stdout or ():
                if line.startswith('{"check":'):
                    self.write(json.loads(line))
                else:
                    print(line, end="", flush=True)
                    # A backtrace may follow the error.
                    if not last_words.startswith("Error:"):
                        last_words = line.strip() or last_words
        if process.returncode != 0:
            self.judged(name, False, reason=f"ended with {process.returncode}: {last_words}")

    def fixtures(self, patterns: Sequence[str]) -> list[Path]:
        folders = [folder for pattern in patterns for folder in sorted((BUNDLE / "fixtures").glob(pattern))]
        if len(folders) < len(patterns):
            raise Failure(f"{BUNDLE / 'fixtures'} lacks some of {patterns}")
        return folders

    def model(self, layers: int) -> Path:
        """A checkpoint with random weights. It is written once, and whoever needs it meanwhile waits."""
        folder = self.work / f"llama-{self.sizes.model.hidden}x{layers}"
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                draft = folder.with_suffix(".draft")
                shutil.rmtree(draft, ignore_errors=True)
                command = self.command("generate", draft, layers)
                done = subprocess.run(command, capture_output=True, text=True, check=False)
                if done.returncode != 0:
                    raise Failure(f"cannot write a model into {self.work}: {done.stderr.strip()}")
                draft.rename(folder)
        return folder
