"""hold_thread.py TID: stops one thread of another process for as long as this one lives."""

import ctypes
import os
import signal
import sys

PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207


def main() -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        if libc.ptrace(request, int(sys.argv[1]), None, None) != 0:
            sys.exit(f"cannot trace the thread: {os.strerror(ctypes.get_errno())}")
    print("held", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
