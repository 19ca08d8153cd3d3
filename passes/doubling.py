"""Algorithms that take a round for each bit of a size: unrolled, or if the size is dynamic, as a loop."""

from collections.abc import Callable, Sequence

from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.layout import inverse_order
from compiled_grad.ir.primitives.elementwise import where
from compiled_grad.ir.primitives.memory import copy, gather, iota
from compiled_grad.ir.sizes import Size, loop_index
from compiled_grad.ir.types import int64

from .autodiff.loop import repeat
from .autodiff.scope import Iterations, LoopScope

_MOST_ROUNDS = 31  # a tensor has fewer than 2 ** 31 elements
Round = Callable[..., Sequence[Value]]


def for_powers_of_two(
    below: Size | Value, run: Round, carried: Sequence[Value], read: Sequence[Value] = (), rising: bool = True
) -> Sequence[Value]:
    """`carried = run(power, *carried, *read)` for each power below a bound. `run` may use no other value."""
    if isinstance(below, int):
        for bit in range(max(below - 1, 0).bit_length())[:: 1 if rising else -1]:
            carried = run(1 << bit, *carried, *read)
        return carried
    rounds = ((full(1, int64) << iota(size=_MOST_ROUNDS)) < below).cast(int64).sum([0]).reshape(())
    # In reverse, the host reads the count back only once.
    iterations = Iterations(loop_index(_MOST_ROUNDS), Variable.holding(copy(rounds)), reverse=True)
    variables = [Variable.holding(copy(x)) for x in carried]

    def iteration(scope: LoopScope) -> Sequence[Value]:
        bit = full(iterations.index, int64)
        power = full(1, int64) << (scope.value(rounds) - 1 - bit if rising else bit)
        before = (scope.variable(x).read(x.whole) for x in variables)
        for variable, value in zip(variables, run(power, *before, *map(scope.value, read))):
            scope.assign(variable, value)
        return ()

    repeat(LoopScope, "scan", iterations, iteration)
    return [variable.finish() for variable in variables]


def scan(combine: Callable[[Value, Value], Value], x: Value, axis: int) -> Value:
    """After each round, an element holds the total of twice as many. A total is a tree, and so accurate."""
    size, order = x.shape[axis], [axis, *(other for other in range(len(x.shape)) if other != axis)]

    def run(reach: int | Value, x: Value) -> Sequence[Value]:
        if isinstance(reach, int):
            totals = combine(x.slice(axis, 0, size - reach), x.slice(axis, reach, size - reach))
            result = Variable.holding(copy(x))
            result.write(result.whole.slice(axis, reach, size - reach), totals)
            return [result.finish()]
        earlier = iota(size=size) - reach
        totals = combine(gather(x.permute(order), earlier).permute(inverse_order(order)), x)
        return [where(earlier.reshape((size,) + (1,) * (len(order) - axis - 1)) < 0, x, totals)]

    return for_powers_of_two(size, run, [x])[0]
