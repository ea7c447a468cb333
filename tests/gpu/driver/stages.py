"""The stages, in their order. Modules that import PyTorch are loaded only inside a stage's own process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from . import serving, tools
from .run import Run


@dataclass(frozen=True)
class Stage:
    work: Callable[[Run], None]
    # Its share of the time, in seconds out of 540.
    share: int
    # The generated model that it needs.
    model: Literal["two layers", "whole"] | None = None


def libraries(run: Run) -> None:
    with run.attempt("doctor"):
        tools.doctor(run)
    # Compiling leaves the GPU idle, and importing PyTorch takes about as long.
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(run.checks, "compile", run.out)
        if run.has("ceilings", "torch"):
            with run.attempt("ceilings"):
                from . import baselines

                baselines.ceilings(run)
        compiling.result()


def pinning(run: Run) -> None:
    run.checks("pinning")


def variants(run: Run) -> None:
    with run.attempt("invariance"):
        run.checks("invariance", run.model(2))
    run.checks("variants")


def accuracy(run: Run) -> None:
    run.checks("accuracy", *run.fixtures(run.sizes.fixtures), self_test=False)
    if run.has("two layers", "torch", "transformers"):
        with run.attempt("two layers"):
            from . import reference

            reference.write_expected(run, run.model(2))
            run.checks("accuracy", run.model(2))
    run.checks("accuracy", *run.fixtures(run.sizes.self_tested_fixtures))


def kernels(run: Run) -> None:
    if run.has("baselines", "torch"):
        with run.attempt("baselines"):
            from . import baselines

            baselines.products(run)
            baselines.attention(run)
    run.checks("attention")
    run.checks("products")


def steps(run: Run) -> None:
    run.checks("steps", run.model(run.sizes.model.layers))


def serve(run: Run) -> None:
    serving.check(run, run.model(run.sizes.model.layers))


def transformers(run: Run) -> None:
    if run.has("transformers", "torch", "transformers"):
        from . import reference

        reference.time_steps(run, run.model(run.sizes.model.layers))


def profile(run: Run) -> None:
    run.checks("nccl", self_test=False)
    tools.ncu(run, run.model(2))


STAGES = {
    "libraries": Stage(libraries, 20),
    "pinning": Stage(pinning, 20),
    "variants": Stage(variants, 50, "two layers"),
    "accuracy": Stage(accuracy, 40, "two layers"),
    "kernels": Stage(kernels, 70),
    "steps": Stage(steps, 90, "whole"),
    "serve": Stage(serve, 80, "whole"),
    "transformers": Stage(transformers, 80, "whole"),
    "sanitizer": Stage(tools.sanitize, 50),
    "profile": Stage(profile, 40, "two layers"),
}
