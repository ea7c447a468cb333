"""Work in a session of its own, so that a deadline can end it and all that it started."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path


@contextmanager
def session(work: Callable[[], object], log: Path) -> Iterator[BaseProcess]:
    def start() -> None:
        os.setsid()
        file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(file, 1)
        os.dup2(file, 2)
        work()

    # Forking is safe, since this process has no threads and never imports PyTorch.
    process = multiprocessing.get_context("fork").Process(target=start)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        # A process group would miss the workers of `baton serve`, which have their own.
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(OSError):
                if os.getsid(pid) == process.pid:
                    os.kill(pid, signal.SIGKILL)
        # A process that is stuck in the driver may outlive even that.
        process.join(timeout=2)
