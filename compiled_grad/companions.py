"""einops takes our tensors, whichever of the two packages is imported first."""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_BACKENDS = "einops._backends"


def _add_backend(backends: Any) -> None:
    """einops looks for a tensor's backend among the living subclasses of its own."""

    class Backend(backends.TorchBackend):  # type: ignore[misc]
        """PyTorch's, with this library in its place."""

        framework_name = __package__

        def __init__(self) -> None:
            self.torch = sys.modules[__package__]

    backends.CompiledGradBackend = Backend


class _Loader(SourceFileLoader):
    """Adds ours once einops has defined its backends."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_backend(module)


class _Finder:
    """As an entry of `sys.meta_path`, it waits for einops, which most programs never import."""

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _BACKENDS else None
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def support_einops() -> None:
    if _BACKENDS in sys.modules:
        _add_backend(sys.modules[_BACKENDS])
    else:
        sys.meta_path.insert(0, _Finder())
