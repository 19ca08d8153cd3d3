"""Modules and layers, as in `torch.nn`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import functional, init, modules, parallel, utils
from .parallel import DataParallel
from .parameter import Buffer, Parameter

if TYPE_CHECKING:
    from ..stubs.layers import *  # noqa: F403
else:
    from .modules import *  # noqa: F403

__all__ = ["Buffer", "DataParallel", "Parameter", "functional", "init", "parallel", "utils"]
__all__ += modules.__all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
