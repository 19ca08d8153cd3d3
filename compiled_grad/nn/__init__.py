"""Modules and layers, as in `torch.nn`."""

from typing import Any

from ..core.names import unknown_name
from . import attention, functional, init, modules, parallel, utils
from .modules import *  # noqa: F403
from .parallel import DataParallel
from .parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = [
    "Buffer",
    "DataParallel",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "attention",
    "functional",
    "init",
    "parallel",
    "utils",
]
__all__ += modules.__all__


def __getattr__(name: str) -> Any:
    raise unknown_name(__name__, name, __all__)
