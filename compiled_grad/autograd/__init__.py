"""Gradients, as in `torch.autograd`."""

import importlib
from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import pickling as pickling  # it adds methods to `Tensor`
from .ctx import FunctionCtx
from .engine import backward, grad
from .function import Function, once_differentiable
from .gradcheck import GradcheckError, gradcheck, gradgradcheck
from .hooks import RemovableHandle
from .modes import detect_anomaly, enable_grad, inference_mode, no_grad, set_detect_anomaly, set_grad_enabled
from .variable import Variable

__all__ = [
    "Function",
    "FunctionCtx",
    "GradcheckError",
    "RemovableHandle",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "functional",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "once_differentiable",
    "set_detect_anomaly",
    "set_grad_enabled",
]


if TYPE_CHECKING:
    from . import functional
else:

    def __getattr__(name: str) -> Any:
        if name == "functional":  # it is built on `func`, a layer above
            return importlib.import_module(f"{__name__}.{name}")
        raise unknown_name(__name__, name, __all__)
