"""`torch.jit.script` only makes code faster, which here is the job of `compile`."""

from typing import TYPE_CHECKING, Any, TypeVar

from .core.names import unknown_name

__all__ = ["export", "ignore", "is_scripting", "is_tracing", "script", "script_if_tracing", "unused"]

T = TypeVar("T")


def script(obj: T) -> T:
    """The function or module itself."""
    return obj


export = script_if_tracing = unused = script


def ignore(drop: Any = False) -> Any:
    """A decorator that changes nothing."""
    return drop if callable(drop) else script


def is_scripting() -> bool:
    """Always False."""
    return False


is_tracing = is_scripting


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
