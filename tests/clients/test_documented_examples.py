"""The shell examples of the pages about the APIs work as written."""

import re
import subprocess

import pytest
from harness import PATIENCE, ROOT, Server

PAGES = "".join((ROOT / f"docs/use/{page}.md").read_text() for page in ["api", "chat", "agents", "messages", "grpc"])
EXAMPLES = re.findall(r"```sh\n((?:curl|grpcurl) .*?)```", PAGES, re.DOTALL)
assert EXAMPLES
STRICT = 'set -e; curl() { command curl --silent --fail-with-body --noproxy "*" "$@"; }\n'


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: re.split(r"\s", example)[1])
def test_example(split: Server, example: str) -> None:
    script = example.replace("localhost:8000", split.url).replace("localhost:8001", split.grpc_address)
    ran = subprocess.run(["bash", "-c", STRICT + script], check=False, capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 0 and not re.search('"error":(?!null)', ran.stdout), ran.stdout + ran.stderr
