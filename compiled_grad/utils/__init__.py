"""Helpers for training, as in `torch.utils`."""

from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name
from . import checkpoint, data

__all__ = ["checkpoint", "data"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
