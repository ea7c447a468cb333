"""Takes the place of SGLang's CUDA kernels, which it imports even on a CPU. Calling one of them is an error."""

import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

__path__: list[str] = []


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_arguments: object, **_options: object) -> NoReturn:
        raise NotImplementedError(f"{name} is a CUDA kernel")

    return kernel


class Submodules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # SGLang has a fallback for scalar_type, and uses it only if the import fails.
        is_ours = fullname.startswith(f"{__name__}.") and not fullname.endswith(".scalar_type")
        return ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(Submodules())
