"""The commands of docs/use/quick-start.md work as written, but for their ports and the model's folder."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from harness import BINARY, MODEL, PATIENCE, ROOT, Json

PAGE = (ROOT / "docs/use/quick-start.md").read_text()
PAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HTTP_PORT, ETCD_PORTS = "8000", ("12379", "12380")
STRICT = 'set -euo pipefail\ncurl() { command curl --silent --noproxy "*" "$@"; echo; }\n'


def script_of(heading: str) -> str:
    """The section's code blocks in order, as one shell script."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    script = STRICT
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
        assert language in ("sh", "python"), f"cannot run a block of {language}"
        script += code if language == "sh" else f"{sys.executable} - <<'EOF'\n{code}EOF\necho\n"
    return script


def run(heading: str, folder: Path) -> str:
    """Runs the section in `folder`, and gives what it printed."""
    with contextlib.ExitStack() as stack:
        sockets = {
            port: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for port in (HTTP_PORT, *ETCD_PORTS)
        }
        ports = {port: str(held.getsockname()[1]) for port, held in sockets.items()}
    script = re.sub(r"(?<=:)\d{4,5}\b", lambda port: ports[port[0]], script_of(heading)).replace(PAGE_MODEL, MODEL)

    programs = folder / "bin"
    programs.mkdir()
    (programs / "baton").symlink_to(BINARY.resolve())
    # Workers read BATON_PORT too, so only the router's commands are given the port.
    script = re.sub(r"^baton (serve|router) ", rf"baton \1 --port {ports[HTTP_PORT]} ", script, flags=re.MULTILINE)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")} | {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "no_proxy": "localhost,127.0.0.1",
        "BATON_URL": f"http://127.0.0.1:{ports[HTTP_PORT]}",
        "BATON_GRPC_PORT": "0",
        # A loaded machine must not make a worker look frozen.
        "BATON_WORKER_TIMEOUT_MS": "60000",
    }

    # Files, because a pipe would be held open by any server that the script leaves behind.
    printed = folder / "stdout.log"
    with printed.open("w") as output, (folder / "stderr.log").open("w") as errors:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=folder, env=variables, stdout=output, stderr=errors, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(3 * PATIENCE)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    logs = "\n".join(f"== {log.name}\n{log.read_text()}" for log in sorted(folder.glob("*.log")))
    assert shell.wait() == 0 and "panicked" not in logs and '"error":' not in printed.read_text(), logs
    return printed.read_text()


def choices_in(printed: str) -> list[Json]:
    return [json.loads(line)["choices"][0] for line in printed.splitlines() if '"choices"' in line]


def worker_row(printed: str, role: str) -> dict[str, str]:
    """That worker's row of `baton status`, by column."""
    rows = [re.split(r"\s{2,}", line) for line in printed.splitlines()]
    headings = next(row for row in rows if row[:2] == ["ID", "ROLE"])
    return dict(zip(headings, next(row for row in rows if row[1:2] == [role]), strict=True))


def test_one_machine(tmp_path: Path) -> None:
    printed = run("One machine", tmp_path)
    [choice] = choices_in(printed)
    assert "Paris" in choice["message"]["content"]
    assert [worker_row(printed, role)["STATE"] for role in ("prefill", "decode")] == ["ready", "ready"]


def test_a_cluster(tmp_path: Path) -> None:
    printed = run("A cluster", tmp_path)
    split, after_the_kill = choices_in(printed)
    assert "Paris" in split["text"] and after_the_kill["text"] == split["text"]
    assert worker_row(printed, "prefill")["SENT"] == worker_row(printed, "decode")["RECEIVED"] != "0 B"
