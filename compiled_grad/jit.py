"""`torch.jit.script` only makes code faster, which here is the job of `compile`."""

from typing import TYPE_CHECKING, Any, TypeVar

from .core.names import unknown_name

__all__ = ["script"]

T = TypeVar("T")


def script(obj: T) -> T:
    """The function or module itself."""
    return obj


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
