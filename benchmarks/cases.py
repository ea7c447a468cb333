"""The table: for each case, what is measured on which server, and the rows that follow from it."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from processes import Json

PEERS_2T = {"llama.cpp": "llama-2t", "vLLM": "vllm-2t"}
MIXED_RUNS = {
    "Baton, split": "baton-split",
    "Baton, default (auto)": "baton",
    "Baton, one worker": "baton-2t",
    "llama.cpp": "llama-2t",
    "llama.cpp, chunks of 128": "llama-chunked",
    "vLLM": "vllm-2t",
    "vLLM, chunks of 128": "vllm-chunked",
}


@dataclass
class Row:
    work: str
    ours: str
    against: str = ""
    result: float = math.nan
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None

    def cells(self) -> list[str]:
        bound = self.at_most if self.at_least is None else self.at_least
        target = "" if bound is None else f"{'≤' if self.at_least is None else '≥'} {bound:g}{self.unit}"
        if math.isnan(self.result):
            return [self.work, self.ours, self.against, "", target, "" if bound is None else "not run"]
        met = (self.at_least or -math.inf) <= self.result <= (self.at_most or math.inf)
        verdict = "" if bound is None else "yes" if met else "**no**"
        return [self.work, self.ours, self.against, number(self.result) + self.unit, target, verdict]


def number(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.{(abs(value) < 100) + (abs(value) < 10)}f}"


class Figures:
    """Results by `server/probe`. One that is missing reads as NaN, and each read is noted."""

    def __init__(self, results: Json, model: Path) -> None:
        self.results = results
        self.wanted: dict[str, None] = {}
        self.weight_bytes = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        config = json.loads((model / "config.json").read_text())
        hidden, heads, layers = (config[key] for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
        head_size = config.get("head_dim") or hidden // heads
        projected = 2 * (heads + config.get("num_key_value_heads", heads)) * head_size + 3 * config["intermediate_size"]
        self.layer_flops = 2 * layers * hidden * projected
        self.head_flops = 2 * hidden * config["vocab_size"]
        self.position_flops = 4 * layers * heads * head_size
        self.position_bytes = 4 * layers * config.get("num_key_value_heads", heads) * head_size

    def __call__(self, measurement: str, path: str = "tokens_per_s") -> float:
        self.wanted[measurement] = None
        value = self.results.get(measurement)
        for key in path.split("."):
            value = (value or {}).get(key)
        return math.nan if value is None else float(value)

    def prefill_gflop(self, tokens: int) -> float:
        """For each token of a prompt: the layers, causal attention, and the output head once."""
        return float(self.layer_flops + self.position_flops * tokens / 2 + self.head_flops / tokens) / 1e9


def best(values: dict[str, float], pick: Callable[..., str] = max) -> tuple[str, float]:
    known = {name: value for name, value in values.items() if not math.isnan(value)} or {"no peer": math.nan}
    name = pick(known, key=known.get)
    return name, known[name]


def versus(work: str, ours: float, peer: tuple[str, float], unit: str = "tok/s", **target: float) -> Row:
    against = f"{peer[0]} {number(peer[1])}"
    return Row(work, f"{number(ours)} {unit}", against, ours / peer[1], "x", **target)


def share(work: str, used: float, limit: float, unit: str, at_least: float) -> Row:
    return Row(work, f"{number(used)} {unit}", f"peak {number(limit)}", 100 * used / limit, "%", at_least)


def slower(f: Figures, work: str, measurement: str, task: str, baseline: str, at_most: float | None) -> Row:
    ours, base, ratio = (f(measurement, task + key) for key in ("value", "baseline", "ratio"))
    return Row(
        work, f"{number(ours)} tok/s", f"{baseline} {number(base)}", 100 - 100 * ratio, "% slower", None, at_most
    )


def prefill(f: Figures) -> Iterator[Row]:
    work, ours = "Prefill 512, 1 thread", f("baton-1t/prefill")
    yield share(work, ours * f.prefill_gflop(512), f("baton-1t/roofline1", "float_gflop_per_s"), "GFLOP/s", 70)
    yield versus(work, ours, ("llama.cpp", f("llama-1t/prefill")), at_least=1.7)
    peer = best({name: f(f"{server}/prefill") for name, server in PEERS_2T.items()})
    yield versus("Prefill 512, 2 threads", f("baton-2t/prefill"), peer, at_least=1.4)
    used = f("baton-2t/long_prefill") * f.prefill_gflop(4096)
    yield share("Prefill 4,096, 2 threads", used, f("baton-2t/roofline2", "float_gflop_per_s"), "GFLOP/s", 60)


def decode(f: Figures) -> Iterator[Row]:
    for threads, name in ((1, "1 thread"), (2, "2 threads")):
        work, ours = f"Decode, 1 stream, {name}", f(f"baton-{threads}t/decode")
        bandwidth = f(f"baton-{threads}t/roofline{threads}", "read_gb_per_s")
        yield share(work, ours * f.weight_bytes / 1e9, bandwidth, "GB/s", 85)
        yield versus(work, ours, ("llama.cpp", f(f"llama-{threads}t/decode")), at_least=1.3)
    yield versus(work, ours, ("vLLM", f("vllm-2t/decode")))


def batch(f: Figures) -> Iterator[Row]:
    work, ours = "Decode, 32 streams, 1 thread", f("baton-1t/batch_decode")
    # Each answer of 64 tokens also pays for a prompt of 8.
    gflop = ((f.layer_flops + f.position_flops * 36) * 71 / 64 + f.head_flops) / 1e9
    yield share(work, ours * gflop, f("baton-1t/roofline1", "float_gflop_per_s"), "GFLOP/s", 50)
    yield versus(work, ours, ("llama.cpp", f("llama-1t/batch_decode")), at_least=3)
    work, ours = "Decode, 32 streams, 2 threads", f("baton-2t/batch_decode")
    yield versus(work, ours, ("llama.cpp", f("llama-2t/batch_decode")), at_least=3)
    yield versus(work, ours, ("vLLM", f("vllm-2t/batch_decode")))


def mixed(f: Figures) -> Iterator[Row]:
    def runs(path: str) -> tuple[float, float, dict[str, float]]:
        values = {name: f(f"{server}/mixed", path) for name, server in MIXED_RUNS.items()}
        peers = {name: value for name, value in values.items() if not name.startswith("Baton")}
        return values["Baton, split"], values["Baton, one worker"], peers

    for work, path, unit, pick, target in (
        ("Mixed load, output", "output_tokens_per_s", "tok/s", max, {"at_least": 2.0}),
        ("Mixed load, p99 gap", "token_gap_ms.p99", "ms", min, {"at_most": 0.25}),
        ("Mixed load, first token p50", "first_token_ms.p50", "ms", min, {"at_most": 1.5}),
    ):
        split, single, peers = runs(path)
        yield versus(work, split, best(peers, pick), unit, **target)
        yield versus(work, split, ("our one worker", single), unit)
    p50, p99 = (f("baton-split/mixed", f"token_gap_ms.{name}") for name in ("p50", "p99"))
    yield versus("Mixed load, p99 gap", p99, ("our p50", p50), "ms", at_most=2)


def handoff(f: Figures) -> Iterator[Row]:
    split, single, ratio = (f("baton-split/handoff", key) for key in ("value", "baseline", "ratio"))
    work = "First token of 1,024, split"
    yield Row(work, f"{number(split)} ms", f"one worker {number(single)}", 100 * ratio - 100, "% more", None, 2)


def transfer(f: Figures) -> Iterator[Row]:
    for path in ("tcp", "ucx/sysv", "ucx/tcp"):
        ours, bare, ratio = (f("alone/transfer", f"{path}.{key}") for key in ("gb_per_s", "bare_gb_per_s", "ratio"))
        yield Row(f"Page transfer, {path}", f"{number(ours)} GB/s", f"bare copy {number(bare)}", 100 * ratio, "%", 85)


def router(f: Figures) -> Iterator[Row]:
    for work, mock, probe in (
        ("Router CPU, a request", "instant", "per_request"),
        ("Router CPU, a token, all at once", "instant", "per_burst_token"),
        ("Router CPU, a token, every 20 ms", "paced", "per_paced_token"),
    ):
        ours, peer = (f(f"{name}-{mock}/{probe}", "cpu_us") for name in ("router", "sglang"))
        yield versus(work, ours, ("sglang-router", peer), "µs", at_most=1)
    yield Row("Router memory, 10,000 streams", "", "", f("router-slow/open_streams", "pss_mb"), " MB", None, 300)


def startup(f: Figures) -> Iterator[Row]:
    for work, key, unit, bound in (
        ("Start to first token", "first_token_s", " s", 1),
        ("Idle CPU", "cpu_percent", "%", 1),
        ("Idle memory, PSS", "pss_mb", " MB", round(2 * f.weight_bytes / 1e6 + 150)),
    ):
        peers = ", ".join(f"{name} {number(f(f'{server}/idle', key))}" for name, server in PEERS_2T.items())
        yield Row(work, "", peers, f("baton/idle", key), unit, None, bound)


def int8(f: Figures) -> Iterator[Row]:
    ours = f("baton-int8/decode")
    yield versus("int8 decode", ours, ("our 16 bits", f("baton-2t/decode")), at_least=1.6)
    yield versus("int8 decode", ours, ("llama.cpp Q8_0", f("llama-q8/decode")), at_least=1)
    yield versus("int8 prefill 512", f("baton-int8/prefill"), ("llama.cpp Q8_0", f("llama-q8/prefill")), at_least=1)
    ours, exact = (f(f"{server}/perplexity", "value") for server in ("baton-int8", "baton-2t"))
    yield Row(
        "int8 perplexity", number(ours), f"our 16 bits {number(exact)}", 100 * ours / exact - 100, "% more", None, 1
    )


def speculation(f: Figures, name: str) -> Iterator[Row]:
    measurement = f"baton-{name}/speculation"
    ours, plain = (f(measurement, f"copy.{key}") for key in ("value", "baseline"))
    yield versus(f"Speculation, {name}, copying", ours, ("without", plain), at_least=1.8)
    yield slower(f, f"Speculation, {name}, a story", measurement, "story.", "without", 3)


def sampling(f: Figures) -> Iterator[Row]:
    yield slower(f, "Sampling with top-p and logprobs", "baton-2t/sampling", "", "greedy", None)


def grammar(f: Figures) -> Iterator[Row]:
    for work, task in (("JSON schema, one long string", "string."), ("JSON schema, records", "records.")):
        yield slower(f, work, "baton-2t/grammar", task, "unconstrained", 5)


def cache(f: Figures) -> Iterator[Row]:
    for work, measurement, at_least in (
        ("First token of 2,000, repeated", "baton-split/repeated_prompt", 20),
        ("First token of 2,000, from disk", "alone/from_disk", 8),
    ):
        cold, warm = f(measurement, "cold_ms"), f(measurement, "warm_ms")
        yield Row(work, f"{number(warm)} ms", f"cold {number(cold)}", cold / warm, "x sooner", at_least)
    yield Row("Its bytes moved again", "", "", f("baton-split/repeated_prompt", "moved_percent"), "%", None, 5)


CASES: dict[str, Callable[[Figures], Iterator[Row]]] = {
    **{case.__name__: case for case in (prefill, decode, batch, mixed, handoff, transfer, router, startup, int8)},
    "ngram": lambda f: speculation(f, "ngram"),
    "draft": lambda f: speculation(f, "draft"),
    **{case.__name__: case for case in (sampling, grammar, cache)},
}
