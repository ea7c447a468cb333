"""Hatchling's hook, which puts the `baton` program into the wheel. BATON_BINARY names one that is already built."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# As the scripts build it. Any other choice would compile the dependencies again.
BUILD = ["cargo", "build", "--release", "--locked", "--workspace", "--bin", "baton"]


def platform_tag() -> str:
    """The program links only with the C library, and needs one as new as this machine's."""
    library, version = platform.libc_ver()
    if library != "glibc":
        raise RuntimeError("Baton's wheel can be built only on Linux with glibc")
    return f"manylinux_{'_'.join(version.split('.')[:2])}_{platform.machine()}"


class ProgramHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(tag=f"py3-none-{platform_tag()}", pure_python=False)
        binary = os.environ.get("BATON_BINARY") or self.compile()
        self.scratch = tempfile.TemporaryDirectory()
        stripped = os.path.join(self.scratch.name, "baton")
        subprocess.run(["install", "--strip", binary, stripped], check=True)
        build_data["shared_scripts"][stripped] = "baton"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()

    def compile(self) -> str:
        try:
            subprocess.run(BUILD, cwd=self.root, check=True)
        except FileNotFoundError:
            raise RuntimeError("cargo is missing: run scripts/wheel, which installs the build tools") from None
        return str(Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"), "release/baton"))
