"""`compile`: a function that is traced when something that it depends on changes, and otherwise just runs."""

from __future__ import annotations

import copy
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
from ..ir.locks import new_lock
from ..nn.module import Module
from ..ops.promotion import default
from ..runtime.targets import backend
from ..state import State
from ..tensors import Tensor
from .arguments import Arguments
from .binding import Binding
from .dimensions import NO_SIZES, Sizes
from .dynamic import Axes, DynamicAxes, DynamicCall, Symbols
from .edits import Snapshot
from .history import Runner
from .limited import LimitedDict
from .program import Program
from .programs import Programs
from .reach import Reach
from .shortcut import Shortcut
from .signature import signature

_WARN_AT = 8  # traces
_ENTRIES = 64


@dataclass(slots=True)
class _Entry:
    reach: Reach
    binding: Binding | None = None
    sizes: Sizes | None = None  # those of the binding, if they are dynamic


class _PerThread(threading.local):
    """A binding has buffers of its own, which two calls at once must not share."""

    def __init__(self) -> None:
        self.entries = LimitedDict[Hashable, _Entry](_ENTRIES)
        self.shortcut: Shortcut | None = None


class Compiled:
    """A compiled function. Inside another one it is simply part of that one's graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None = None,
        strict: bool | None = None,
        dynamic: Axes | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(
                f"only a function or a module can be compiled, not {type(function).__name__}"
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict = function, strict
        self._target = None if target is None else backend(target).name
        self._dynamic = None if dynamic is None else DynamicAxes(function, dynamic)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._programs, self._lock, self._local = Programs(), new_lock(), _PerThread()
        self._traces, self._last = 0, dict[Any, Any]()

    def __traced__(self) -> Any:
        return self._function, self._strict

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return Compiled, (self._function, self._target, self._strict, self._dynamic and self._dynamic.axes)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if context.graph is not None:
            with setting(strict=self._is_strict()):
                return self._function(*args, **keywords)
        shortcut, modes = self._local.shortcut, self._modes()
        if shortcut and not keywords and (states := shortcut.accepts(args, modes)) is not None:
            return shortcut.binding.repeat(states)
        self._local.shortcut = None
        arguments = Arguments(args, keywords)
        call = self._dynamic.read(args, keywords, arguments) if self._dynamic else None
        key = (modes, (call or arguments).key, *map(id, arguments.objects))
        entry = self._local.entries.get(key)
        if entry is None or not entry.reach.is_current():
            entry = self._local.entries[key] = _Entry(self._reach(arguments))
        if call and call.sizes != entry.sizes:
            entry.binding, entry.sizes = None, call.sizes
        states = entry.binding.accepts(arguments.states) if entry.binding else None
        if states is None or entry.binding is None:
            program, states = self._find(arguments, entry.reach, call)
            entry.binding = Binding(program, states, entry.reach.objects)
        binding = entry.binding
        result = binding(states, tree.containers((args, keywords)) if binding.program.edits else ())
        if binding.can_repeat and not (keywords or call):
            self._local.shortcut = Shortcut(args, modes, entry.reach, binding)
        return result

    def _is_strict(self) -> bool:
        return context.strict if self._strict is None else self._strict

    def _modes(self) -> Hashable:
        return context.recording, context.hidden is None, self._is_strict(), default.dtype, context.autocast

    def _reach(self, arguments: Arguments) -> Reach:
        return Reach([(self._name, self._function), *(("an argument", x) for x in arguments.objects)])

    def _find(
        self, arguments: Arguments, reach: Reach | None = None, dynamic: DynamicCall | None = None
    ) -> tuple[Program, list[Any]]:
        """The program for these arguments, traced now if need be, and the states of the call."""
        reach = reach or self._reach(arguments)
        given, key = arguments.states + reach.states, (dynamic or arguments).key

        def new_program(pinned: Collection[State]) -> Program:
            snapshot = Snapshot(reach)

            def call() -> Any:
                args, keywords = arguments.for_tracing()
                snapshot.add_arguments(tree.containers((args, keywords)))
                return self._function(*args, **keywords)

            if not pinned:
                self._count_trace(key, reach)
            hidden: Any = None if context.hidden is None else {}
            with setting(strict=self._is_strict(), hidden=hidden):
                return Program(
                    self._name,
                    call,
                    given,
                    len(arguments.states),
                    pinned,
                    self._target,
                    _runner,
                    snapshot,
                    dynamic.new_symbols(given) if dynamic else None,
                )

        sizes, modes = dynamic.sizes if dynamic else NO_SIZES, dict(vars(context))
        try:
            with self._lock:
                program, states = self._programs.find(
                    (self._modes(), key, reach.key), given, new_program, sizes
                )
        except KeyboardInterrupt:  # it may have struck just as a block of the trace was to restore a mode
            vars(context).clear()
            vars(context).update(modes)
            raise
        return self._find(arguments, reach) if program.is_exceptional else (program, states)

    def _count_trace(self, key: tuple[Any, ...], reach: Reach) -> None:
        named = [
            ("the grad mode", self._modes()),
            *(("an argument", part) for part in key),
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
            help = (
                "pass what varies as a tensor or a float argument, and name the axes that vary in `dynamic`"
            )
            warnings.warn_explicit(render(message, [(here(), "called here")], help), UserWarning, *here())


def _runner(target: str) -> Runner:
    """Compiles and calls the backward functions of one program. All their tensors are arguments."""
    programs = Programs()

    def run(
        key: Any, function: Callable[[], Any], given: Sequence[State], symbols: Symbols | None, sizes: Sizes
    ) -> Any:
        def new_program(pinned: Collection[State]) -> Program:
            pinned = pinned if symbols else [*given, *pinned]
            with setting(strict=False, hidden=None):
                return Program(
                    "backward", function, given, len(given), pinned, target, _runner, None, symbols
                )

        kinds = (signature(x).over(symbols.forms[x].layout) if symbols else signature(x) for x in given)
        program, states = programs.find((key, context.autocast, *kinds), given, new_program, sizes)
        return Binding(program, states)(states)

    return run


def _compile_module(module: Module, target: str | None, strict: bool | None, dynamic: Axes | None) -> Module:
    """Another object with the very same attributes, so that modes, parameters and state stay shared."""
    compiled, forward = (Compiled(x, target, strict, dynamic) for x in (module, module.forward))
    methods = {
        "__call__": lambda self, *args, **keywords: compiled(*args, **keywords),
        "forward": lambda self, *args, **keywords: forward(*args, **keywords),
        "__traced__": lambda self: compiled,
        "_orig_mod": property(lambda self: module),
        "__reduce_ex__": lambda self, protocol: (_compile_module, (module, target, strict, dynamic)),
    }
    twin: Module = object.__new__(type(type(module).__name__, (type(module),), methods))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def compile(
    model: Any = None,
    *,
    target: str | None = None,
    on_overwrite: str | None = None,
    dynamic: Axes | bool | None = None,
    fullgraph: bool = True,
    mode: str | None = None,
    disable: bool = False,
    **unsupported: Any,
) -> Any:
    """Compile a function or a module for "cpu", "vulkan" or "cuda": by default, for its tensors' device.

    `on_overwrite` is "preserve" or "error", by default as at the call. `dynamic` names the axes whose size
    varies, as in `{"x": {0: "batch"}}`. As in PyTorch, `disable` returns the function itself; `fullgraph` and
    `mode` are accepted, since the graph is always whole and fully optimized.
    """
    if dynamic is True:
        raise UnsupportedError(
            "compile does not support the argument `dynamic` as True",
            help='name the axes that vary: dynamic={"x": {0: "batch"}}',
        )
    dynamic = dynamic or None
    if refused := [name for name, value in unsupported.items() if value not in (None, False)]:
        raise UnsupportedError(f"compile does not support the argument `{refused[0]}`")
    if model is None:
        return functools.partial(
            compile, target=target, on_overwrite=on_overwrite, dynamic=dynamic, disable=disable
        )
    strict = None if on_overwrite is None else is_strict(on_overwrite)
    if disable:
        return model
    if isinstance(model, Module):
        return _compile_module(model, target, strict, dynamic)
    return Compiled(model, target, strict, dynamic)


def _untraced(function: Any) -> Compiled:
    """A compiled function with no traces yet, which does what `function` does."""
    if isinstance(function, Module) and hasattr(type(function), "__traced__"):
        function = function.__traced__()
    return copy.copy(function) if isinstance(function, Compiled) else Compiled(function)


def dynamic_axes(function: Any) -> DynamicAxes | None:
    """Those that it was compiled with."""
    return _untraced(function)._dynamic


def trace_afresh(
    function: Any, arguments: Arguments, dynamic: DynamicCall | None = None
) -> tuple[Program, list[Any], Reach]:
    """A program that no call shares, the states of these arguments in it, and what the function can reach."""
    compiled = _untraced(function)
    reach = compiled._reach(arguments)
    return *compiled._find(arguments, reach, dynamic), reach


def trace(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """The graph of `function(*args)`, with views and writes as nodes. `str` gives its text form.

    Given a matrix, this is PyTorch's `trace`: the sum of the diagonal.
    """
    if isinstance(function, Tensor):
        return function.trace()
    axes, arguments = dynamic_axes(function), Arguments(args, keywords)
    return trace_afresh(function, arguments, axes.read(args, keywords, arguments) if axes else None)[0].graph
