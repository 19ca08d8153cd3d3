"""`torch.accelerator`. It is CUDA or nothing: a Vulkan device may be a software one, slower than the CPU."""

from .core.devices import device
from .cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> device | None:
    """The CUDA device, or None if there is no GPU."""
    return device("cuda") if is_available() else None
