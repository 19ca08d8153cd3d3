"""Modules and layers, as in `torch.nn`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import attention as attention
from . import functional as functional
from . import init as init
from . import modules as modules
from . import parallel as parallel
from . import utils as utils
from .parallel import DataParallel as DataParallel
from .parameter import Buffer as Buffer
from .parameter import Parameter as Parameter
from .parameter import UninitializedBuffer as UninitializedBuffer
from .parameter import UninitializedParameter as UninitializedParameter

if TYPE_CHECKING:
    from ..stubs.layers import *  # noqa: F403
else:
    from .modules import *  # noqa: F403

    __all__ = ["Buffer", "DataParallel", "Parameter", "attention", "functional", "init", "parallel", "utils"]
    __all__ += ["UninitializedBuffer", "UninitializedParameter", *modules.__all__]  # which mypy cannot read

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
