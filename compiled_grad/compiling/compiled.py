"""`compile`: a function that is traced when something that it depends on changes, and otherwise just runs."""

from __future__ import annotations

import copy
import functools
import os
import types
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, overload

from ..autograd.modes import is_strict
from ..core.tensor import Tensor
from ..guards.reach import Reach
from ..guards.snapshot import Snapshot
from ..guards.walk import Walk
from ..ir.context import context, here, setting
from ..ir.errors import ArgumentTypeError, Error, UnsupportedError
from ..ir.graph import Graph
from ..nn.module import Module
from ..nn.parameter import is_lazy
from ..ops.promotion import default
from ..runtime.precision import roundings
from ..runtime.targets import backend
from .arguments import Arguments
from .arrays import ArrayRefusal
from .binding import Binding
from .calls import Call, global_holders
from .dynamic import Axes, DynamicAxes, DynamicCall
from .program import Options
from .programs import Match, Programs
from .recent import Entry, PerThread, Recent
from .shortcut import Shortcut

F = TypeVar("F", bound=Callable[..., Any])


class Compiled:
    """A compiled function. Inside another one it is simply part of that one's graph."""

    def __init__(
        self,
        function: Callable[..., Any],
        target: str | None = None,
        strict: bool | None = None,
        dynamic: Axes | None = None,
        check: bool = False,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(
                f"only a function or a module can be compiled, not {type(function).__name__}"
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict = function, strict
        self._dynamic = None if dynamic is None else DynamicAxes(function, dynamic)
        name = getattr(function, "__name__", type(function).__name__)
        check = check or os.environ.get("COMPILED_GRAD_CHECK", "0") not in ("", "0")
        self._programs = Programs(Options(name, target and backend(target).name, check))
        self._local = PerThread()

    def __traced__(self) -> Any:
        return self._function, self._strict

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        options, axes = self._programs.options, self._dynamic and self._dynamic.axes
        return Compiled, (self._function, options.target, self._strict, axes, options.is_checked)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if context.graph is not None or context.is_eager or (context.watch and context.watch.replaces):
            return self._inline(args, keywords)
        recent, modes = self._local.recent, self._modes()
        shortcut = recent.shortcut
        if shortcut and not keywords and (accepted := shortcut.accepts(args, modes)):
            return accepted[0](accepted[1], shortcut.objects)
        recent.shortcut = None
        if self._programs.is_exclusive:
            with self._programs.lock:
                return self._run(recent, modes, args, keywords)
        return self._run(recent, modes, args, keywords)

    def _run(self, recent: Recent, modes: Hashable, args: Any, keywords: Any) -> Any:
        arguments, dynamic, entry = self._enter(recent, Arguments(args, keywords), modes)
        binding, objects = entry.binding, entry.reach.objects(arguments.objects)
        states = binding.accepts(arguments.states) if binding else None
        if states is None or binding is None or not binding.program.holds(objects, states):
            try:
                program, states, entry.reach = self._find(arguments, dynamic, entry.reach)
            except Exception as error:
                if self._shows_copies(arguments):
                    return self._run(recent, modes, args, keywords)
                if isinstance(error, Error) and (lazy := list(filter(is_lazy, objects))):
                    return self._initialize(lazy, args, keywords)
                if not isinstance(error, Error) and self._programs.counts:
                    self._inline(args, keywords)  # or it would raise at this count for ever
                raise
            if self._shows_copies(arguments):
                return self._run(recent, modes, args, keywords)
            binding, objects = Binding(program, states), entry.reach.objects(arguments.objects)
            entry.binding = None if self._programs.options.is_checked else binding
        if binding.program.needs_objects:
            objects = [*objects, *global_holders(), *arguments.holders()]
        result = binding(states, objects)
        is_plain = not (keywords or dynamic or arguments.objects) and Shortcut.takes(args, arguments.states)
        if is_plain and binding.can_repeat and not self._programs.is_exclusive:
            recent.shortcut = Shortcut(args, arguments.states, modes, entry.reach, binding)
        return result

    def _shows_copies(self, arguments: Arguments) -> bool:
        """Whether `id` would tell the function that a trace has copied these lists and dicts."""
        return self._programs.asks_for_ids and bool(arguments.containers)

    def _inline(self, args: Any, keywords: Any) -> Any:
        with setting(strict=self._is_strict()):
            return self._function(*args, **keywords)

    def _initialize(self, lazy: list[Any], args: Any, keywords: Any) -> Any:
        """No graph can give a lazy layer its shapes, so that one call runs uncompiled."""
        result = self._inline(args, keywords)
        if all(map(is_lazy, lazy)):
            message = (
                f"`{self._programs.options.name}` ran uncompiled: it has a lazy layer that it never calls"
            )
            warnings.warn_explicit(message, UserWarning, *here())
        return result

    def _enter(
        self, recent: Recent, arguments: Arguments, modes: Hashable
    ) -> tuple[Arguments, DynamicCall | None, Entry]:
        """A current entry for the call. A container that is reached in another way too is not copied."""
        if self._shows_copies(arguments):
            arguments = arguments.sharing(set(arguments.containers))
        dynamic = self._dynamic.read(arguments) if self._dynamic else None
        key = (modes, (dynamic or arguments).key, *map(id, arguments.objects))
        entry = recent.entries.get(key)
        if entry and not entry.reach.is_current():
            entry.binding = None
            entry = entry if entry.reach.catch_up() else None
        if entry is None:
            recent.entries.pop(key, None)
            entry = recent.add(key, self._programs.reach(self._call(arguments, dynamic)), arguments.objects)
        if arguments.containers and (shared := arguments.containers.keys() & entry.reach.index.keys()):
            return self._enter(recent, arguments.sharing(shared), modes)
        if dynamic and dynamic.sizes != entry.sizes:
            entry.binding, entry.sizes = None, dynamic.sizes
        return arguments, dynamic, entry

    def _is_strict(self) -> bool:
        return context.strict if self._strict is None else self._strict

    def _modes(self) -> Hashable:
        modes = context.autocast, context.forward_mode, context.anomalies, roundings()
        return context.recording, self._is_strict(), default.dtype, modes

    def _call(self, arguments: Arguments, dynamic: DynamicCall | None) -> Call:
        def run(as_arrays: bool, snapshot: Snapshot, walked: Walk) -> Any:
            refusals: list[ArrayRefusal] = []
            (args, keywords), holders = arguments.for_tracing(
                refusals if as_arrays else None, walked.asks_for_types
            )
            for holder in holders:
                snapshot.add(holder, "an argument")
            try:
                with setting(strict=self._is_strict()):
                    result = self._function(*args, **keywords)
            finally:
                self._programs.asks_for_ids |= not snapshot.identified.isdisjoint(map(id, holders))
            for refusal in refusals:
                raise refusal
            return result

        runs = [functools.partial(run, x) for x in ([True, False] if arguments.has_arrays else [False])]
        key = self._modes(), *(dynamic or arguments).key
        call = Call(key, arguments.states, self._function, arguments.objects, arguments.roots, runs)
        call = call._replace(has_arrays=arguments.has_arrays)
        return call._replace(sizes=dynamic.sizes, symbols=dynamic.new_symbols) if dynamic else call

    def _find(self, arguments: Arguments, dynamic: DynamicCall | None, reach: Reach | None = None) -> Match:
        match = self._programs.find(self._call(arguments, dynamic), reach)
        return self._find(arguments, None, match.reach) if match.program.is_exceptional else match


disabled = weakref.WeakSet[Any]()  # the functions that `compiler.disable` has returned


def _compile_module(module: Module, *options: Any) -> Module:
    """Another object with the very same attributes, so that modes, parameters and state stay shared."""
    members = {
        "__slots__": ("_orig_mod", "__compiled_call__", "__compiled_forward__"),
        "__call__": lambda self, *args, **keywords: self.__compiled_call__(*args, **keywords),
        "forward": lambda self, *args, **keywords: self.__compiled_forward__(*args, **keywords),
        "__traced__": lambda self: self.__compiled_call__,
        "__reduce_ex__": lambda self, protocol: (_compile_module, (self._orig_mod, *options)),
    }
    proxy: Module = object.__new__(type(type(module).__name__, (type(module),), members))
    values = module, Compiled(module, *options), Compiled(module.forward, *options), vars(module)
    for name, value in zip((*members["__slots__"], "__dict__"), values):  # type: ignore[misc]
        object.__setattr__(proxy, name, value)
    return proxy


@overload
def compile(
    model: F,
    *,
    target: str | None = None,
    on_overwrite: str | None = None,
    dynamic: Axes | bool | None = None,
    fullgraph: bool = True,
    mode: str | None = None,
    disable: bool = False,
    check: bool = False,
    **unsupported: Any,
) -> F: ...
@overload
def compile(
    model: None = None,
    *,
    target: str | None = None,
    on_overwrite: str | None = None,
    dynamic: Axes | bool | None = None,
    fullgraph: bool = True,
    mode: str | None = None,
    disable: bool = False,
    check: bool = False,
    **unsupported: Any,
) -> Callable[[F], F]: ...
def compile(
    model: Any = None,
    *,
    target: str | None = None,
    on_overwrite: str | None = None,
    dynamic: Axes | bool | None = None,
    fullgraph: bool = True,
    mode: str | None = None,
    disable: bool = False,
    check: bool = False,
    **unsupported: Any,
) -> Any:
    """Compile a function or a module for "cpu", "vulkan" or "cuda": by default, for its tensors' device.

    `on_overwrite` is "preserve" or "error", by default as at the call. `dynamic` names the axes whose size
    varies, as in `{"x": {0: "batch"}}`. With `check`, each call traces again, and raises if the cached
    program would have differed. As in PyTorch, `disable` returns the function itself; `fullgraph` and `mode`
    are accepted, since the graph is always whole and fully optimized.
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
            compile, target=target, on_overwrite=on_overwrite, dynamic=dynamic, disable=disable, check=check
        )
    strict = None if on_overwrite is None else is_strict(on_overwrite)
    if disable or (type(model) is types.FunctionType and model in disabled):
        return model
    if isinstance(model, Module):
        return _compile_module(model, target, strict, dynamic, check)
    return Compiled(model, target, strict, dynamic, check)


def _untraced(function: Any) -> Compiled:
    """A compiled function with no traces yet, which does what `function` does."""
    if isinstance(function, Module) and hasattr(type(function), "__traced__"):
        function = function.__traced__()
    compiled = copy.copy(function) if isinstance(function, Compiled) else Compiled(function)
    compiled._programs.options = compiled._programs.options._replace(is_checked=False, by_value=True)
    return compiled


def dynamic_axes(function: Any) -> DynamicAxes | None:
    """Those that it was compiled with."""
    return _untraced(function)._dynamic


def trace_afresh(function: Any, arguments: Arguments, dynamic: DynamicCall | None = None) -> Match:
    """A program that no call shares, the states of these arguments in it, and what the function can reach."""
    return _untraced(function)._find(arguments, dynamic)


@overload
def trace(function: Tensor, /) -> Tensor: ...
@overload
def trace(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Graph: ...
def trace(function: Callable[..., Any] | Tensor, /, *args: Any, **keywords: Any) -> Any:
    """The graph of `function(*args)`, with views and writes as nodes. `str` gives its text form.

    Given a matrix, this is PyTorch's `trace`: the sum of the diagonal.
    """
    if isinstance(function, Tensor):
        return function.trace()
    axes, arguments = dynamic_axes(function), Arguments(args, keywords)
    return trace_afresh(function, arguments, axes.read(arguments) if axes else None)[0].graph
