#!/usr/bin/env python3
"""Checks the workspace's structure: crates import only lower levels, modules form no circles, and types have one name."""

import graphlib
import re
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

LEVELS = [
    ["crates/json", "crates/kv"],
    ["crates/media", "crates/protocol", "crates/text"],
    ["crates/routing", "crates/sched", "crates/store", "crates/transport", "kernels/api"],
    ["crates/model", "crates/sim", "kernels/cpu", "kernels/cuda"],
    ["crates/engine", "crates/kv-events", "crates/wire"],
    ["crates/batch", "crates/bench", "crates/foreign", "crates/request"],
    ["crates/dialects"],
    ["services/router", "services/worker"],
    ["services/baton"],
]
# Up to this level, code has no asynchronous runtime and no protobuf.
LAST_PLAIN_LEVEL = 3
NOT_PLAIN = ("tokio", "tonic", "prost")
# Rust's custom gives each crate its own.
SHARED_NAMES = {"Error", "Result"}

ModulePath = tuple[str, ...]

NOISE = re.compile(r'//[^\n]*|r(#+)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.DOTALL)
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
DECLARATION = re.compile(r"^((?:#\[.*\]\n)*)(?:pub\S* )?mod (\w+);", re.MULTILINE)
USE = re.compile(r"^\s*(pub\S* )?use ([^;]+);", re.MULTILINE)
TYPE = re.compile(r"^(?:pub\S* )?(?:unsafe )?(?:struct|enum|trait|union|type) (\w+)", re.MULTILINE)
INHERENT_IMPL = re.compile(r"^impl(?![^{]* for )(?:<[^{]*?>)? (\w+)(?:<[^{]*>)? \{", re.MULTILINE)


@dataclass
class Module:
    file: Path
    # Without comments, literals, tests and `use` declarations.
    body: str
    imports: dict[str, list[str]] = field(default_factory=dict)
    # The paths that it depends on. What it only re-exports is not among them.
    uses: list[list[str]] = field(default_factory=list)


def flatten(tree: str) -> Iterator[tuple[str, list[str]]]:
    """Gives each name that a `use` declaration binds, with its path."""
    prefixes: list[list[str]] = [[]]
    for text, mark in re.findall(r"([^{},]*)([{},]|$)", tree):
        written, _, alias = text.partition(" as ")
        parts = re.findall(r"\w+", written)
        if mark == "{":
            prefixes.append(prefixes[-1] + parts)
            continue
        if parts:
            path = prefixes[-1] + ([] if parts == ["self"] else parts)
            yield alias.strip() or path[-1], path
        if mark == "}":
            prefixes.pop()


def read_modules(file: Path, path: ModulePath = ()) -> dict[ModulePath, Module]:
    source = NOISE.sub("", INLINE_TESTS.sub("", file.read_text()))
    module = Module(file, USE.sub("", source))
    module.uses = [written.split("::") for written in re.findall(r"\b[a-z_]\w*(?:::\w+)+", module.body)]
    words = set(re.findall(r"\w+", module.body))
    for public, tree in USE.findall(source):
        for name, imported in flatten(tree):
            module.imports[name] = imported
            if not public or name in words:
                module.uses.append(imported)
    modules = {path: module}
    folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
    for attributes, name in DECLARATION.findall(source):
        if "cfg(test)" not in attributes:
            child = folder / f"{name}.rs"
            modules |= read_modules(child if child.exists() else folder / name / "mod.rs", (*path, name))
    return modules


def defining_module(modules: dict[ModulePath, Module], start: ModulePath, path: list[str]) -> ModulePath:
    """Follows a path through re-exports. One that leaves the crate ends in the module that names it."""
    here = start
    for position, part in enumerate(path):
        if part == "crate":
            here = ()
        elif part == "super":
            here = here[:-1]
        elif (*here, part) in modules:
            here = (*here, part)
        elif (imported := modules[here].imports.get(part)) and imported[0] != part:
            is_local = imported[0] in ("crate", "super", "self") or (*here, imported[0]) in modules
            return defining_module(modules, here, imported + path[position + 1 :]) if is_local else start
        elif part != "self":
            break
    return here


def check_modules(modules: dict[ModulePath, Module]) -> Iterator[str]:
    # For each module, what its children import of each other. Its own items count as one more child.
    siblings: dict[ModulePath, dict[ModulePath, set[ModulePath]]] = defaultdict(lambda: defaultdict(set))
    for path, module in modules.items():
        for target in {defining_module(modules, path, used) for used in module.uses} - {path}:
            depth = next(depth for depth in range(len(path) + 1) if path[: depth + 1] != target[: depth + 1])
            siblings[path[:depth]][path[: depth + 1]].add(target[: depth + 1])
        for name in sorted(set(INHERENT_IMPL.findall(module.body)) & set(module.imports)):
            yield f"{module.file} adds methods to {name}, which another file defines"
    for graph in siblings.values():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            yield "a circle of imports: " + " -> ".join(str(modules[path].file) for path in reversed(error.args[1]))


def check_levels(crates: list[Path]) -> Iterator[str]:
    levels = {folder: level for level, folders in enumerate(LEVELS) for folder in folders}
    known = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["dependencies"]
    folders = {name: entry["path"] for name, entry in known.items() if isinstance(entry, dict) and "path" in entry}
    for crate in crates:
        if (level := levels.get(str(crate))) is None:
            yield f"{crate} has no level in .ci/structure.py"
            continue
        for name, entry in tomllib.loads((crate / "Cargo.toml").read_text()).get("dependencies", {}).items():
            if name in folders and levels.get(folders[name], len(LEVELS)) >= level:
                yield f"{crate} imports {folders[name]}, which is not at a lower level"
            if name.startswith(NOT_PLAIN) and level <= LAST_PLAIN_LEVEL:
                yield f"{crate} imports {name}, which only levels above {LAST_PLAIN_LEVEL} may"
            if isinstance(entry, dict) and "planted-bugs" in entry.get("features", []):
                yield f"{crate} would ship the planted bugs of {name}"


def problems() -> Iterator[str]:
    crates = sorted(file.parent for top in ("crates", "kernels", "services") for file in Path(top).rglob("Cargo.toml"))
    yield from check_levels(crates)
    definitions = defaultdict(list)
    for crate in crates:
        modules = read_modules(next(filter(Path.exists, [crate / "src/lib.rs", crate / "src/main.rs"])))
        yield from check_modules(modules)
        for module in modules.values():
            for name in set(TYPE.findall(module.body)) - SHARED_NAMES:
                definitions[name].append(str(module.file))
    for name, files in sorted(definitions.items()):
        if len(files) > 1:
            yield f"the type {name} is defined in {', '.join(files)}"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
