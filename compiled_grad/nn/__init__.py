"""Modules and layers, as in `torch.nn`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import functional as functional
from . import init as init
from . import modules as modules
from . import parallel as parallel
from . import utils as utils
from .parallel import DataParallel as DataParallel
from .parameter import Buffer as Buffer
from .parameter import Parameter as Parameter

if TYPE_CHECKING:
    from ..stubs.layers import *  # noqa: F403
else:
    from .modules import *  # noqa: F403

    __all__ = ["Buffer", "DataParallel", "Parameter", "functional", "init", "parallel", "utils"]
    __all__ += modules.__all__  # which mypy cannot read

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
