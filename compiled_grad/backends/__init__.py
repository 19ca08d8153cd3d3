"""The switches of PyTorch's backends. Only those for TF32 change anything."""

from . import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
