"""`compile`: a function that is traced when something that it depends on changes, and otherwise just runs."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import tree
from ..autograd.modes import is_strict
from ..ir.context import context, here, setting
from ..ir.errors import ArgumentTypeError, UnsupportedError, render
from ..nn.module import Module
from ..ops.promotion import default
from ..runtime.targets import backend
from ..state import State
from .arguments import Arguments
from .binding import Binding
from .edits import Snapshot
from .program import Program, Programs
from .reach import Reach
from .signature import signature

_WARN_AT = 8  # traces
_ENTRIES = 64


@dataclass(slots=True)
class _Entry:
    reach: Reach
    binding: Binding | None = None


class Compiled:
    """A compiled function. Inside another one it is simply part of that one's graph."""

    def __init__(
        self, function: Callable[..., Any], target: str | None = None, strict: bool | None = None
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(
                f"only a function or a module can be compiled, not {type(function).__name__}"
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._strict = (
            function,
            None if target is None else backend(target).name,
            strict,
        )
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs, self._lock, self._local = Programs(), threading.RLock(), threading.local()
        self._traces, self._last = 0, dict[Any, Any]()

    def __traced__(self) -> Any:
        return self._function, self._strict

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return Compiled, (self._function, self._target, self._strict)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if context.graph is not None:
            with setting(strict=context.strict if self._strict is None else self._strict):
                return self._function(*args, **keywords)
        arguments = Arguments(args, keywords)
        key = (self._modes(), arguments.key, *map(id, arguments.objects))
        entries: dict[Hashable, _Entry] = vars(self._local)  # type: ignore[assignment]
        entry = entries.get(key)
        if entry is None or not entry.reach.is_current():
            if len(entries) >= _ENTRIES:
                del entries[next(iter(entries))]
            entry = entries[key] = _Entry(self._reach(arguments))
        states = entry.binding.accepts(arguments.states) if entry.binding else None
        if states is None or entry.binding is None:
            program, states = self.find(arguments, entry.reach)
            entry.binding = Binding(program, states, entry.reach.objects)
        return entry.binding(states, tree.containers((args, keywords)) if entry.binding.program.edits else ())

    def _modes(self) -> Hashable:
        strict = context.strict if self._strict is None else self._strict
        return context.recording, context.hidden is None, strict, default.dtype, context.autocast

    def _reach(self, arguments: Arguments) -> Reach:
        return Reach([(self._name, self._function), *(("an argument", x) for x in arguments.objects)])

    def find(self, arguments: Arguments, reach: Reach | None = None) -> tuple[Program, list[Any]]:
        """The program for these arguments, traced now if need be, and the states of the call."""
        reach = reach or self._reach(arguments)
        given = arguments.states + reach.states

        def trace(pinned: Collection[State]) -> Program:
            snapshot = Snapshot(reach)

            def call() -> Any:
                args, keywords = arguments.for_tracing()
                snapshot.add_arguments(tree.containers((args, keywords)))
                return self._function(*args, **keywords)

            if not pinned:
                self._count_trace(arguments, reach)
            hidden: Any = None if context.hidden is None else {}
            with setting(strict=context.strict if self._strict is None else self._strict, hidden=hidden):
                return Program(
                    self._name,
                    call,
                    given,
                    len(arguments.states),
                    pinned,
                    self._target,
                    _runner,
                    snapshot,
                )

        with self._lock:
            return self._programs.find((self._modes(), arguments.key, reach.key), given, trace)

    def _count_trace(self, arguments: Arguments, reach: Reach) -> None:
        named = [
            ("the grad mode", self._modes()),
            *(("an argument", part) for part in arguments.key),
            *reach.found,
        ]
        last, self._last, self._traces = self._last, dict(enumerate(named)), self._traces + 1
        if self._traces == _WARN_AT:
            changed = (
                f"{name} was {last[i][1]}, and is now {now}"
                for i, (name, now) in enumerate(named)
                if last.get(i, named[i]) != named[i]
            )
            cause = next(
                changed, "a float that it needs in Python, a `.grad`, or how its tensors overlap has changed"
            )
            message = f"`{self._name}` has been traced {_WARN_AT} times; this time because {cause[:300]}"
            help = "pass what varies as a tensor or a float argument, and pad batches to a few sizes"
            warnings.warn_explicit(render(message, [(here(), "called here")], help), UserWarning, *here())


def _runner(target: str) -> Callable[[Any, Callable[[], Any], Sequence[State]], Any]:
    """Compiles and calls the backward functions of one program. All their tensors are arguments."""
    programs = Programs()

    def run(key: Any, function: Callable[[], Any], given: Sequence[State]) -> Any:
        def trace(pinned: Collection[State]) -> Program:
            with setting(strict=False, hidden=None):
                return Program("backward", function, given, len(given), [*given, *pinned], target, _runner)

        program, states = programs.find((key, context.autocast, *map(signature, given)), given, trace)
        return Binding(program, states)(states)

    return run


def _compile_module(module: Module, target: str | None, strict: bool | None) -> Module:
    """Another object with the very same attributes, so that modes, parameters and state stay shared."""
    compiled, forward = Compiled(module, target, strict), Compiled(module.forward, target, strict)
    methods = {
        "__call__": lambda self, *args, **keywords: compiled(*args, **keywords),
        "forward": lambda self, *args, **keywords: forward(*args, **keywords),
        "__traced__": lambda self: compiled,
        "_orig_mod": property(lambda self: module),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (module, target, strict)),
    }
    twin: Module = object.__new__(type(type(module).__name__, (type(module),), methods))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(
    model: Any = None,
    *,
    target: str | None = None,
    on_overwrite: str | None = None,
    fullgraph: bool = True,
    mode: str | None = None,
    disable: bool = False,
    **unsupported: Any,
) -> Any:
    """Compile a function or a module for "cpu", "vulkan" or "cuda": by default, for its tensors' device.

    `on_overwrite` is "preserve" or "error", by default as at the call. As in PyTorch, `disable` returns the
    function itself; `fullgraph` and `mode` are accepted, since the graph is always whole and fully optimized.
    """
    if refused := [name for name, value in unsupported.items() if value not in (None, False)]:
        raise UnsupportedError(f"compile does not support the argument `{refused[0]}`")
    if model is None:
        return functools.partial(compile, target=target, on_overwrite=on_overwrite, disable=disable)
    strict = None if on_overwrite is None else is_strict(on_overwrite)
    if disable:
        return model
    return (
        _compile_module(model, target, strict)
        if isinstance(model, Module)
        else Compiled(model, target, strict)
    )


def uncompiled(function: Any) -> Compiled:
    """A compiled function with no traces yet, which does what `function` does."""
    function = (
        function.__traced__()
        if isinstance(function, Module) and hasattr(type(function), "__traced__")
        else function
    )
    return (
        Compiled(function._function, function._target, function._strict)
        if isinstance(function, Compiled)
        else Compiled(function)
    )
