"""The cases for `baton serve` with no flags: beside the best peer, and beside one worker that has every core."""

from collections.abc import Callable, Iterator

from cases import Figures, Row, best, number, share, versus

PEERS = {"llama.cpp": "llama", "ik_llama.cpp": "ik", "OpenVINO": "openvino", "vLLM": "vllm"}


def best_peer(f: Figures, measurement: str, path: str = "tokens_per_s") -> tuple[str, float]:
    return best({name: f(f"{family}-{measurement}", path) for name, family in PEERS.items()})


def default(f: Figures) -> Iterator[Row]:
    peak, bandwidth = (f("baton/roofline2", key) for key in ("float_gflop_per_s", "read_gb_per_s"))
    for tokens, probe, path in ((512, "prefill", "tokens_per_s"), (4096, "long_context", "prefill_per_s")):
        work, ours = f"Prefill {tokens:,}", f(f"baton/{probe}", path)
        yield share(work, ours * f.prefill_gflop(tokens), peak, "GFLOP/s", 85)
        yield versus(work, ours, best_peer(f, f"long/{probe}", path), at_least=1.5)
    for tokens, probe in ((128, "decode"), (4096, "long_context")):
        work, ours = f"One stream at {tokens:,} tokens", f(f"baton/{probe}")
        yield share(work, ours * (f.weight_bytes + tokens * f.position_bytes) / 1e9, bandwidth, "GB/s", 90)
        yield versus(work, ours, best_peer(f, f"long/{probe}"), at_least=1.3)
    lead = 3 if "bf16" in f.results.get("baton/roofline2", {}).get("isa", "") else 1.8
    yield versus("32 streams", f("baton/batch_decode"), best_peer(f, "batch/batch_decode"), at_least=lead)


def default_int8(f: Figures) -> Iterator[Row]:
    for work, task, at_least in (("int8 prefill 512", "prefill", 1.5), ("int8, one stream", "stream", 1.7)):
        ours, base, ratio = (f("baton/beside_int8", f"{task}.{key}") for key in ("value", "baseline", "ratio"))
        yield Row(work, f"{number(ours)} tok/s", f"our 16 bits {number(base)}", ratio, "x", at_least)


def default_mixed(f: Figures) -> Iterator[Row]:
    runs = {name: f"{family}-mixed" for name, family in PEERS.items()}
    runs |= {f"{name}, chunks of 128": f"{family}-chunked" for name, family in PEERS.items()}
    for work, path, unit, pick, target in (
        ("Mixed load, output", "output_tokens_per_s", "tok/s", max, {"at_least": 2.0}),
        ("Mixed load, p99 gap", "token_gap_ms.p99", "ms", min, {"at_most": 0.25}),
        ("Mixed load, longest gap", "token_gap_ms.max", "ms", min, {}),
        ("Mixed load, first token p50", "first_token_ms.p50", "ms", min, {"at_most": 1.2}),
    ):
        peer = best({name: f(f"{server}/mixed", path) for name, server in runs.items()}, pick)
        yield versus(work, f("baton/mixed", path), peer, unit, **target)


def splitting(f: Figures) -> Iterator[Row]:
    for work, task in (("A lone prompt of 512", "prompt"), ("A lone stream, each token", "stream")):
        ours, base, ratio = (f("baton/beside_one_worker", f"{task}.{key}") for key in ("value", "baseline", "ratio"))
        yield Row(work, f"{number(ours)} ms", f"one worker {number(base)}", ratio, "x", None, 1.1)
    single = ("one worker", f("alone/memory", "single_mb"))
    yield versus("Memory after both, PSS", f("alone/memory", "pair_mb"), single, "MB", at_most=1.2)
    cold, warm = f("alone/restart", "cold_ms"), f("alone/restart", "warm_ms")
    yield Row("A worker's restart", f"{number(warm)} ms", f"first start {number(cold)}", warm / cold)


DEFAULT_CASES: dict[str, Callable[[Figures], Iterator[Row]]] = {
    case.__name__: case for case in (default, default_int8, default_mixed, splitting)
}
