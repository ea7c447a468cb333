#!/usr/bin/env python3
"""Measure Baton beside the peers it is pointed at, and print the table. See docs/reference/performance.md.

Servers run one after another. Results add up in OUT/results.json, so the table can also be filled in pieces.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

import cases
import probes
import router_probes
from cases import MIXED_RUNS, Figures
from default_cases import DEFAULT_CASES
from processes import Json, Server
from setups import Lab

CASES = DEFAULT_CASES | cases.CASES
# In the order in which they run on one server: `idle` must see it fresh.
PROBES: dict[str, Callable[[Lab, Server], Json]] = {
    "idle": probes.idle,
    "beside_one_worker": probes.beside_one_worker,
    "roofline1": lambda lab, _: probes.roofline(lab, 1),
    "roofline2": lambda lab, _: probes.roofline(lab, 2),
    "decode": probes.decode,
    "prefill": probes.prefill,
    "long_prefill": probes.long_prefill,
    "long_context": probes.long_context,
    "beside_int8": probes.beside_int8,
    "batch_decode": probes.batch_decode,
    "mixed": probes.mixed,
    "handoff": probes.handoff,
    "repeated_prompt": probes.repeated_prompt,
    "sampling": probes.sampling,
    "grammar": probes.grammar,
    "speculation": probes.speculation,
    "perplexity": probes.perplexity,
    "per_request": router_probes.per_request,
    "per_burst_token": router_probes.per_burst_token,
    "per_paced_token": router_probes.per_paced_token,
    "open_streams": router_probes.open_streams,
}
# These start what they need. They are named `alone/PROBE`.
ALONE: dict[str, Callable[[Lab], Json]] = {
    "from_disk": probes.from_disk,
    "memory": probes.memory,
    "restart": probes.restart,
    "transfer": probes.transfer,
}


def existing(text: str) -> Path:
    path = Path(shutil.which(text) or text).absolute()
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    target = Path(__file__).resolve().parent.parent / "target"
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)} (default: all)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--draft-model", type=existing, help="the folder of a smaller model, for the case `draft`")
    add("--baton", type=existing, default=str(target / "release/baton"))
    add("--llama-server", type=existing, help="llama.cpp's server, built natively")
    add("--ik-server", type=existing, help="ik_llama.cpp's server, built natively")
    add("--gguf", type=existing, help="the model in 16 bits, for llama.cpp and ik_llama.cpp")
    add("--gguf-q8", type=existing, help="the model in Q8_0, for llama.cpp")
    add("--vllm-python", type=existing, help="a Python that has vLLM's CPU build")
    add("--openvino-python", type=existing, help="a Python that has openvino-genai")
    add("--openvino-model", type=existing, help="the model in FP16, for OpenVINO")
    add("--sglang-python", type=existing, help="a Python that has sglang-router")
    add("--mixed-seconds", type=int, default=15, help="how long each mixed load is measured")
    add("--mixed-rate", type=float, default=1 / 3, help="its long prompts a second, which the cores must keep up with")
    add("--only", nargs="*", default=["*"], metavar="SERVER/PROBE", help="measure only these, as in 'baton*/decode'")
    add("--out", type=Path, default=target / "benchmarks", help="a folder for the results of one model")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if not Path(args.model).is_dir():
        args.model = subprocess.check_output([args.baton, "download", args.model], text=True).strip()
    args.model = Path(args.model).absolute()
    return args


def measure(lab: Lab, name: str, wanted: list[str], record: Callable[[str, Json], None]) -> None:
    if name == "alone":
        for probe in wanted:
            record(f"{name}/{probe}", ALONE[probe](lab))
    elif starting := lab.server(name):
        with starting as server:
            for probe in filter(wanted.__contains__, PROBES):
                record(f"{name}/{probe}", PROBES[probe](lab, server))


def plot(lab: Lab, results: Json) -> None:
    files = []
    for label, server in MIXED_RUNS.items():
        if report := results.get(f"{server}/mixed"):
            files.append(lab.scratch / f"{server}.json")
            files[-1].write_text(json.dumps(report | {"label": label}))
    if files:
        command = [str(lab.baton), "bench", "--compare", ",".join(map(str, files))]
        subprocess.run([*command, "--plot", lab.out / "mixed.svg"], check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    args = arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # The peers and the roofline probe are given two threads, whereas the default takes every core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    args.out.mkdir(parents=True, exist_ok=True)
    saved = args.out / "results.json"
    results: Json = json.loads(saved.read_text()) if saved.exists() else {"model": str(args.model)}
    if results["model"] != str(args.model):
        sys.exit(f"{saved} holds results for {results['model']}; choose another --out")
    figures = Figures(results, args.model)

    def table() -> str:
        rows = [row.cells() for case in args.cases or CASES for row in CASES[case](figures)]
        head = [["Work", "Baton", "Against", "Result", "Target", "Met"], ["---"] * 6]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in head + rows)

    def record(measurement: str, figure: Json) -> None:
        results[measurement] = figure
        saved.write_text(json.dumps(results, indent=1))
        print(f"measured {measurement}", file=sys.stderr)

    # The rows themselves say what must be measured.
    table()
    plan: dict[str, list[str]] = {}
    for measurement in figures.wanted:
        if any(fnmatch.fnmatch(measurement, pattern) for pattern in args.only):
            server, probe = measurement.split("/")
            plan.setdefault(server, []).append(probe)

    failed = False
    with tempfile.TemporaryDirectory() as args.scratch, contextlib.suppress(KeyboardInterrupt):
        args.scratch = Path(args.scratch)
        lab = Lab(**{field.name: getattr(args, field.name) for field in fields(Lab)})
        for server, wanted in plan.items():
            try:
                measure(lab, server, wanted, record)
            except (OSError, EOFError, RuntimeError, subprocess.SubprocessError):
                traceback.print_exc()
                failed = True
        plot(lab, results)
    print(table())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
