"""The summary of each stage, and the closing table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from .run import Record
from .sizes import Sizes

# For a Llama-3.1-8B shape in bfloat16 on an H100. Decoding is in tokens a second, for each number of streams.
PRODUCT_TARGET = 0.95
INT4_TARGET = 2.5
PREFILL_ATTENTION_TARGET = 1.0
DECODE_ATTENTION_TARGET = 0.8
PREFILL_TARGET = 38_000
DECODE_TARGETS = (168, 4_200, 12_400)

TIMES, SHARE, RATE = "{:.2f}x", "{:.0%}", "{:,.0f} tok/s"
GAP = "not measured"
MOST_NOTES = 4
NOTE_WIDTH = 200
SLOWER_WAYS = {"without overlap": "no overlap", "without graphs": "no graphs", "without either": "neither"}
CORRECTNESS = {
    "Kernels compile": ("compile",),
    "Variants equal their defining kernels": ("variants",),
    "Accuracy against float32": ("accuracy", "two layers"),
    "Equal bits alone, batched, chunked, on two ranks": ("invariance",),
    "Replayed steps have the bits of eager ones": ("graphs",),
    "A decode step holds every stream": ("rows a step",),
    "A split pair chats as one worker does": ("split pair",),
    "compute-sanitizer": ("memcheck", "racecheck", "synccheck"),
    "NCCL with one rank": ("nccl",),
}

# It raises LookupError if something that it needs was not measured.
Figure = Callable[[], float]


@dataclass
class Results:
    records: list[Record]
    sizes: Sizes

    def find(self, check: str, **wanted: object) -> list[Record]:
        wanted |= {"check": check, "status": "measured"}
        found = [record for record in self.records if wanted.items() <= record.items()]
        if not found:
            raise LookupError(wanted)
        return found

    def seconds(self, check: str, **wanted: object) -> float:
        """The best, where there are several ways to run it."""
        return min(record["seconds"] for record in self.find(check, **wanted))

    def bandwidth(self) -> float:
        return self.find("bandwidth")[0]["bytes_a_second"]

    def arithmetic(self) -> float:
        return self.find("arithmetic")[0]["operations_a_second"]

    def layer_seconds(self, by: str, format: str, rows: int) -> float:
        matrices = self.sizes.model.matrices()
        return sum(self.seconds("product", by=by, format=format, rows=rows, matrix=name) for name in matrices)

    def product_ratio(self, rows: int) -> float:
        return self.layer_seconds("pytorch", "bf16", rows) / self.layer_seconds("baton", "bf16", rows)

    def worst_product_ratio(self) -> float:
        return min(map(self.product_ratio, self.sizes.product_rows))

    def format_ratio(self, format: str) -> float:
        return self.layer_seconds("baton", "bf16", 1) / self.layer_seconds("baton", format, 1)

    def prefill_attention_ratio(self) -> float:
        return self.seconds("prefill attention", by="pytorch") / self.seconds("prefill attention", by="baton")

    def decode_attention_share(self, by: str) -> float:
        record = self.find("decode attention", by=by, streams=self.sizes.streams[-1])[0]
        return record["bytes"] / record["seconds"] / self.bandwidth()

    def prefill_rate(self, by: str) -> float:
        return self.sizes.prefill / self.seconds("prefill step", by=by)

    def prefill_ceiling(self) -> float:
        return self.sizes.prefill * self.arithmetic() / self.sizes.model.prefill_operations(self.sizes.prefill)

    def decode_rate(self, streams: int, by: str) -> float:
        return streams / self.seconds("decode step", by=by, streams=streams)

    def decode_ceiling(self, streams: int) -> float:
        return streams * self.bandwidth() / self.sizes.model.decode_bytes(streams * self.sizes.context)


def value(figure: Figure) -> float | None:
    try:
        return figure()
    except LookupError:
        return None


def show(style: str, figure: Figure, emulated: bool) -> str:
    """The stand-in's times say nothing about a GPU, so they are worked out but not shown."""
    found = value(figure)
    if found is None:
        return GAP
    text = style.format(found)
    return "ran" if emulated else text


def speed_rows(results: Results, emulated: bool) -> Iterator[list[str]]:
    def row(work: str, style: str, figure: Figure, target: float, **beside: Figure) -> list[str]:
        found = value(figure)
        outcome = "-" if emulated or found is None else "met" if found >= target else "MISSED"
        others = ", ".join(f"{name} {show(style, other, emulated)}" for name, other in beside.items())
        return [work, show(style, figure, emulated), style.format(target), outcome, others]

    def step_rows(work: str, rate: Callable[[str], float], ceiling: Figure, target: int) -> Iterator[list[str]]:
        transformers = partial(rate, "transformers")
        yield row(work, RATE, partial(rate, "baton"), target, transformers=transformers, ceiling=ceiling)
        yield row("  through baton serve", RATE, partial(rate, "server"), target)

    sizes = results.sizes
    yield ["Speed", "Baton", "Target", "", "Beside"]
    yield row("Products over cuBLAS, worst row count", TIMES, results.worst_product_ratio, PRODUCT_TARGET)
    fp8, int8, int4 = (partial(results.format_ratio, format) for format in ("fp8", "int8", "int4"))
    yield row("4-bit over bf16, one row", TIMES, int4, INT4_TARGET, FP8=fp8, int8=int8)
    work = f"Prefill attention over SDPA flash, {sizes.prefill:,}"
    yield row(work, TIMES, results.prefill_attention_ratio, PREFILL_ATTENTION_TARGET)
    ours, theirs = (partial(results.decode_attention_share, by) for by in ("baton", "pytorch"))
    work = f"Decode attention of bandwidth, {sizes.streams[-1]} x {sizes.context:,}"
    yield row(work, SHARE, ours, DECODE_ATTENTION_TARGET, SDPA=theirs)
    yield from step_rows(f"Prefill, {sizes.prefill:,}", results.prefill_rate, results.prefill_ceiling, PREFILL_TARGET)
    for streams, target in zip(sizes.streams, DECODE_TARGETS, strict=True):
        rate, ceiling = partial(results.decode_rate, streams), partial(results.decode_ceiling, streams)
        yield from step_rows(f"Decode, {streams} x {sizes.context:,}", rate, ceiling, target)
        for work, by in SLOWER_WAYS.items():
            yield [f"  {work}", show(RATE, partial(rate, by), emulated), "", "", ""]


def counts(records: list[Record]) -> str:
    statuses = [record["status"] for record in records]
    names = {"failed": "FAILED", "passed": "passed", "measured": "measured", "skipped": "skipped"}
    return ", ".join(f"{statuses.count(status)} {name}" for status, name in names.items() if status in statuses)


def stage_summary(stage: str, records: list[Record]) -> str:
    *own, timing = (record for record in records if record["stage"] == stage)
    notes = [record for status in ("failed", "skipped") for record in own if record["status"] == status]
    lines = [f"{stage:13}{timing['seconds']:4.0f} s  {counts(own)}"]
    for record in notes[:MOST_NOTES]:
        name = " ".join(filter(None, (record["check"], record.get("case"))))
        note = f"    {record['status']}: {name}: {record.get('reason', 'see the report')}"
        lines.append(note.splitlines()[0][:NOTE_WIDTH])
    return "\n".join(lines)


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def render(records: list[Record], sizes: Sizes, emulated: bool) -> str:
    results = Results(records, sizes)

    def about(check: str, style: str) -> str:
        try:
            return style.format(**results.find(check)[0])
        except LookupError:
            return GAP

    gpu = about("gpu", "{name}, sm_{capability}, driver for CUDA {driver[0]}.{driver[1]}, NVRTC {nvrtc[0]}.{nvrtc[1]}")
    bandwidth = show("{:.2f} TB/s", lambda: results.bandwidth() / 1e12, emulated)
    arithmetic = show("{:.0f} TFLOP/s", lambda: results.arithmetic() / 1e12, emulated)
    facts = [["GPU", gpu], ["Ceilings", f"copy {bandwidth}, bf16 product {arithmetic}"]]
    for name, checks in CORRECTNESS.items():
        facts.append([name, counts([record for record in records if record["check"] in checks]) or GAP])
    bits = about("cublaslt", "{equal} of {tried} have the defining kernel's bits, and {consistent} its own steady bits")
    facts.append(["Trials of cuBLASLt", bits])
    facts.append(["Self-test", show("{:.1f} s", partial(results.seconds, "self-test"), emulated)])
    ratios = (f"{rows}: {show(TIMES, partial(results.product_ratio, rows), emulated)}" for rows in sizes.product_rows)

    failures = sum(record["status"] == "failed" for record in records)
    scope = "Emulated at tiny sizes, so no speed is shown." if emulated else "The targets are for an H100."
    speed = [*columns(list(speed_rows(results, emulated))), f"Products by rows: {', '.join(ratios)}"]
    return "\n".join([*columns(facts), "", *speed, "", f"Failed checks: {failures}. {scope}"])


def has_gaps(records: list[Record], sizes: Sizes) -> bool:
    return GAP in render(records, sizes, emulated=False)
