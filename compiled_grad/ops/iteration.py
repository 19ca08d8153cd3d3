"""The loops within ops. In a trace their code is the same for any number of iterations."""

from collections.abc import Callable, Sequence

from ..ir.context import context
from ..ir.eager.value import Value
from ..ir.eager.variable import Variable
from ..ir.primitives.elementwise import where
from ..ir.primitives.memory import copy
from ..ir.primitives.reductions import amax
from ..ir.sizes import Size, at_most, loop_index
from ..ir.types import int64
from ..passes.autodiff.loop import repeat
from ..passes.autodiff.scope import Iterations, LoopScope


def for_each(
    times: Size,
    body: Callable[..., Sequence[Value]],
    *carried: Value,
    given: Sequence[Value] = (),
    holds: Callable[..., Value] | None = None,
    unrolled: int = 1,
) -> Sequence[Value]:
    """`carried = body(k, *carried, *given)` for each `k` below `times`, as long as `holds(*carried)`.

    The body may use no other values. At most `unrolled` iterations are traced one by one.
    """
    if not context.graph or (at_most(times, unrolled) and isinstance(times, int) and not holds):
        for k in range(int(times)):
            if holds and not holds(*carried).data:
                break
            carried = tuple(body(k, *carried, *given))
        return carried
    index, variables = loop_index(times), [Variable.holding(copy(x)) for x in carried]
    limit = holds and Variable.holding(holds(*carried).cast(int64) * times)
    given = list(map(copy, given))

    def iteration(scope: LoopScope) -> Sequence[Value]:
        finals = body(index, *map(scope.read, variables), *map(scope.value, given))
        if holds and limit:
            scope.assign(limit, where(holds(*finals), scope.read(limit), index + 1))
        for variable, final in zip(variables, finals):
            scope.assign(variable, final)
        return ()

    repeat(LoopScope, "loop", Iterations(index, limit), iteration)
    return [variable.finish() for variable in variables]


def anywhere(flags: Value, *others: Value) -> Value:
    """Whether any holds. As `holds`, it looks at the first of the carried values."""
    return amax(flags, axes=tuple(range(len(flags.shape)))).reshape(())
