"""The card's ceilings, and PyTorch's products and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from .run import Run
from .timing import graph_seconds, random, seconds


def ceilings(run: Run) -> None:
    run.measured("pytorch", version=torch.__version__, cuda=torch.version.cuda)
    size, side = run.sizes.copy_bytes, run.sizes.square
    source, target = random(run, size // 2), random(run, size // 2)
    run.measured("bandwidth", bytes_a_second=2 * size / seconds(run, lambda: target.copy_(source)))
    left, right = random(run, side, side), random(run, side, side)
    run.measured("arithmetic", operations_a_second=2 * side**3 / seconds(run, lambda: linear(left, right)))


def copies(run: Run, size: int) -> range:
    return range(math.ceil(run.sizes.rotation_bytes / size))


def seconds_each(run: Run, calls: Sequence[Callable[[], object]]) -> float:
    def work() -> None:
        for call in calls:
            call()

    return graph_seconds(run, work) / len(calls)


def products(run: Run) -> None:
    for name, (outputs, inputs) in run.sizes.model.matrices().items():
        weights = [random(run, outputs, inputs) for _ in copies(run, 2 * outputs * inputs)]
        for rows in run.sizes.product_rows:
            values = random(run, rows, inputs)
            time = seconds_each(run, [partial(linear, values, matrix) for matrix in weights])
            run.measured("product", by="pytorch", format="bf16", matrix=name, rows=rows, seconds=time)


def attention(run: Run) -> None:
    sizes, model = run.sizes, run.sizes.model
    loads = [("prefill attention", 1, sizes.prefill, sizes.prefill)]
    loads += [("decode attention", streams, sizes.context, 1) for streams in sizes.streams]
    for check, streams, length, rows in loads:
        queries = random(run, streams, model.heads, rows, model.head_dim)
        attend = partial(scaled_dot_product_attention, queries, is_causal=rows > 1, enable_gqa=True)
        cached = partial(random, run, streams, model.kv_heads, length, model.head_dim)
        size = model.layer_kv_bytes(streams * length)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            time = seconds_each(run, [partial(attend, cached(), cached()) for _ in copies(run, size)])
        run.measured(check, by="pytorch", streams=streams, bytes=size, seconds=time)
