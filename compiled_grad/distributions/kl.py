"""PyTorch's path to `kl_divergence`."""

from .distribution import kl_divergence

__all__ = ["kl_divergence"]
