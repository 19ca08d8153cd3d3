"""Modules that are not where their names say: those of old pickles or of PyTorch, and `ir` and `passes`."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

MOVED = {
    "compiled_grad.devices": "compiled_grad.core.devices",
    "compiled_grad.ops.pickling": "compiled_grad.autograd.pickling",
    "compiled_grad.tensors": "compiled_grad.core.tensor",
    "compiled_grad.tracing": "compiled_grad.compiling",
    "compiled_grad.tracing.compiled": "compiled_grad.compiling.compiled",
    "compiled_grad.nn.utils.clip_grad": "compiled_grad.nn.utils.parameters",
    "compiled_grad.optim.adamax": "compiled_grad.optim.adam_variants",
    "compiled_grad.optim.adamw": "compiled_grad.optim.adam",
    "compiled_grad.optim.nadam": "compiled_grad.optim.adam_variants",
    "compiled_grad.optim.radam": "compiled_grad.optim.adam_variants",
}


class Forwarder:
    """As an entry of `sys.meta_path`, it answers for an old name with the module of the new one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's blank one will do, since it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


class Unlinked:
    """As an entry of `sys.meta_path`, it follows the links that Git has checked out as plain files."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, part = name.rpartition(".")
        folder = os.path.dirname(__file__)
        if package == __package__ and part in ("ir", "passes") and os.path.isfile(os.path.join(folder, part)):
            return PathFinder.find_spec(name, [os.path.dirname(folder)])
        return None
