"""Switches of `torch.backends.cuda`. Only `matmul.allow_tf32` changes anything."""

from ..core.devices import does_nothing, never
from ..runtime import precision

__all__ = ["enable_flash_sdp", "enable_math_sdp", "enable_mem_efficient_sdp", "is_built", "matmul"]


class _Products:
    """The switches of matrix products."""

    @property
    def allow_tf32(self) -> bool:
        return precision.get("matmul") != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        precision.put("matmul", "high" if allowed else "highest")


matmul = _Products()
is_built = never
enable_flash_sdp = enable_math_sdp = enable_mem_efficient_sdp = does_nothing
