"""Switches of `torch.backends.cudnn`. There is no cuDNN, so they change nothing."""

from ..core.devices import does_nothing, never

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available", "version"]

enabled = allow_tf32 = True
benchmark = deterministic = False
is_available, version = never, does_nothing
