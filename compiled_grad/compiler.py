"""What code can ask of `compile`, and tell it, as in `torch.compiler`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .autograd.modes import Mode, Switch
from .compiling.compiled import compile, disabled
from .compiling.programs import Programs
from .compiling.recent import Recent
from .core.names import unknown_name
from .core.options import require_one_of
from .ir.context import context
from .nn.module import Module

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
    "nested_compile_region",
    "reset",
    "set_stance",
]

F = TypeVar("F", bound=Callable[..., Any])


def is_compiling() -> bool:
    """Whether this code is being traced, for `compile`, `trace` or `export`."""
    return context.is_compiling


is_dynamo_compiling = is_compiling


def is_exporting() -> bool:
    """Whether this code is being traced for `export`."""
    return context.is_exporting


class _Disabled(Mode):
    """The mode in which `is_compiling()` says no."""

    _modes = dict.fromkeys(["is_compiling"], False)


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """`compile` returns such a function as it is, and `is_compiling` is False inside it.

    A graph has no breaks, so a compiled function that calls it still traces it.
    """
    if fn is None:
        return disable
    if isinstance(fn, type | Module):  # a wrapper would hide its attributes
        return fn
    disabled.add(function := _Disabled()(fn))
    return function


class set_stance(Switch):
    """With "force_eager", this thread's compiled functions run uncompiled. "default" ends that."""

    def __init__(self, stance: str = "default") -> None:
        require_one_of("stance", stance, ("default", "force_eager"))
        super().__init__({"is_eager": stance == "force_eager"})


def reset() -> None:
    """Forget every trace. The cache on disk stays."""
    for programs in list(Programs.all):
        programs.clear()
    for recent in list(Recent.all):
        recent.entries.clear()
        recent.shortcut = None


def allow_in_graph(fn: F) -> F:
    """The function itself: every function is traced, and what it reads is guarded."""
    return fn


assume_constant_result = nested_compile_region = allow_in_graph


def cudagraph_mark_step_begin() -> None:
    """Does nothing: a call never overwrites the results of another."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
