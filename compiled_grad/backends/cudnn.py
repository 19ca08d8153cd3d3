"""Switches of `torch.backends.cudnn`. There is no cuDNN, so only `allow_tf32` changes anything."""

import sys
from types import ModuleType

from ..core.devices import does_nothing, never
from ..runtime import precision

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available", "version"]

enabled = allow_tf32 = True
benchmark = deterministic = False
is_available, version = never, does_nothing


class _Switches(ModuleType):
    """This module, which hears of an assignment."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "allow_tf32":
            precision.put("cudnn", "high" if value else "highest")
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Switches
