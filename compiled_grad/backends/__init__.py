"""The switches of PyTorch's backends. Scripts set them, and nothing here reads them."""

from . import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
