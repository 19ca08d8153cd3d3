"""`torch.accelerator`, as it answers on a machine without one."""

from .cuda import device_count, is_available, synchronize
from .devices import does_nothing as current_accelerator

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]
