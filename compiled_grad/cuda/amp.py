"""The older spellings of `amp`'s names, with the device filled in."""

from functools import partial
from typing import Any

from .. import amp
from ..ir.types import DType, float16

__all__ = ["GradScaler", "autocast"]

GradScaler = partial(amp.GradScaler, "cuda")
GradScaler.__doc__ = '`amp.GradScaler` for "cuda".'


def autocast(enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> Any:
    """`amp.autocast` for "cuda"."""
    return amp.autocast("cuda", dtype, enabled, cache_enabled)
