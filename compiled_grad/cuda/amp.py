"""The older spellings of `amp`'s names, with the device filled in."""

from typing import Any

from .. import amp
from ..ir.types import DType, float16

__all__ = ["GradScaler", "autocast"]


class GradScaler(amp.GradScaler):
    """`amp.GradScaler` for "cuda"."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__("cuda", *args, **keywords)


class autocast(amp.autocast):
    """`amp.autocast` for "cuda"."""

    def __init__(self, enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)
