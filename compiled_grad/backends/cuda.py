"""Switches of `torch.backends.cuda`, which change nothing."""

from types import SimpleNamespace

from ..core.devices import does_nothing, never

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul"]

matmul = SimpleNamespace(allow_tf32=False)
is_built = never
enable_flash_sdp = enable_math_sdp = enable_mem_efficient_sdp = does_nothing
