"""PyTorch's path to `Module`."""

from ..module import Module

__all__ = ["Module"]
