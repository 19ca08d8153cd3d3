"""Scripts import `torch.onnx` whether or not they use it."""

from typing import Any

from .ir.errors import UnsupportedError

__all__ = ["export"]


def export(*args: Any, **keywords: Any) -> None:
    """Raises: there is no exporter for ONNX."""
    raise UnsupportedError("there is no export to ONNX", help="compiled_grad.export writes a module for IREE")
