"""Times work in PyTorch."""

import statistics
import time
from collections.abc import Callable

import torch

from .run import Run


def device(run: Run) -> str:
    return "cpu" if run.emulated else "cuda"


def random(run: Run, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device(run))


def seconds(run: Run, work: Callable[[], object]) -> float:
    """The median time of one call, with many queued at once."""

    def sample(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            work()
        torch.get_device_module(device(run)).synchronize()
        return (time.perf_counter() - start) / rounds

    # The first call may also load code, so the second decides how many make a sample.
    sample(1)
    rounds = max(int(run.sizes.sample_seconds / sample(1)), 1)
    return statistics.median(sample(rounds) for _ in range(run.sizes.samples))


def graph_seconds(run: Run, work: Callable[[], object]) -> float:
    """The same as a CUDA graph, so that Python's time for each launch does not count against PyTorch."""
    if run.emulated:
        return seconds(run, work)
    # Libraries must have set themselves up for a stream before it is captured.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return seconds(run, graph.replay)
