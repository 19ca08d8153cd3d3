"""What `functools.lru_cache` keeps outlives a trace, so it is computed outside."""

import functools
from collections.abc import Callable
from typing import Any

from ..core.state import State
from ..core.tensor import Tensor, current_trace
from ..core.trace import Trace
from ..ir.context import setting
from ..ir.errors import ProgramError
from ..ops.random import default_state
from . import native
from .origins import Origin, origin_of


def is_users_cache(item: Any) -> bool:
    return type(item) is native.Cache and origin_of(item.__wrapped__) is Origin.USER


def untraced(cached: Any) -> Callable[..., Any]:
    @functools.wraps(cached)
    def call(*args: Any, **keywords: Any) -> Any:
        args = tuple(x.__pinned__() if hasattr(type(x), "__pinned__") else x for x in args)
        with setting(watch=_StaleReads(current_trace()), graph=None, trace=None):
            return cached(*args, **keywords)

    vars(call).update(cache_info=cached.cache_info, cache_clear=cached.cache_clear)
    return call


class _StaleReads:
    """A `context.watch` that refuses a tensor whose new contents only the trace has."""

    replaces = False

    def __init__(self, trace: Trace | None) -> None:
        self._trace = trace

    def making(self, state: State) -> None:
        pass

    def using(self, tensor: Tensor) -> State:
        trace, storage = self._trace, tensor._state.variable.storage
        while trace and storage is not default_state()._state.variable.storage:
            proxies = (x for outer, x in trace.proxies.items() if outer.variable.storage is storage)
            if any(trace.contents.current(x.variable.storage.data).op != "input" for x in proxies):
                raise ProgramError(
                    "a function under `lru_cache` uses a tensor that the compiled function has written",
                    help="call it before that write, or outside",
                )
            trace = trace.parent
        return tensor._state
