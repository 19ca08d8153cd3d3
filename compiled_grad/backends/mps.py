"""There is no backend for Apple's GPUs."""

from ..core.devices import never

__all__ = ["is_available", "is_built"]

is_available = is_built = never
