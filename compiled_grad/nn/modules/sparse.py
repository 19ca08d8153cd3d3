"""PyTorch's path to `Embedding`."""

from .linear import Embedding

__all__ = ["Embedding"]
