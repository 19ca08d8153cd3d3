"""Make two sizes one polynomial, by writing some of their symbols in terms of others."""

import itertools
import math
from collections.abc import Callable, Iterator

from ..ir.sizes import (
    Size,
    at_most,
    divide,
    floor_divide,
    product,
    quotients,
    slope,
    substitute,
    symbol,
    symbols,
)

Solution = dict[str, Size]
Example = Callable[[Size], int]


def solve(gap: Size, example: Example) -> Solution | None:
    """Values for symbols that make the gap vanish, and that hold in the example. None is a mere number."""
    if gap == 0 or example(gap) != 0:
        return None
    for solution in itertools.chain(_eliminations(gap), _multiples(gap, example)):
        is_true = all(
            example(size - symbol(name)) == 0 and symbols([size]) for name, size in solution.items()
        )
        if is_true and substitute(gap, solution) == 0:
            return solution
    return None


def _eliminations(gap: Size) -> Iterator[Solution]:
    """`m` is `49 * n`, or just another name for `n`. Those that are sure to be sizes come first."""
    names = symbols([gap])
    found = [(name, symbol(name) - divide(gap, step)[0]) for name in names if (step := slope(gap, name))]
    found += ((name, symbol(other)) for name, other in itertools.combinations(names, 2))
    found = [(name, size) for name, size in found if name not in symbols([size])]
    return ({name: size} for name, size in sorted(found, key=lambda pair: not at_most(1, pair[1])))


def _multiples(gap: Size, example: Example) -> Iterator[Solution]:
    """`n` is `4 * (n // 4)`, or has some other remainder. As few symbols as will do."""
    found: Solution = {}
    for name in symbols([gap]):
        divisors = {x.divisor for x in quotients([gap]) if name in symbols([x.dividend])}
        numbers = [divisor for divisor in divisors if isinstance(divisor, int)]
        period = math.lcm(*numbers) * product(divisors.difference(numbers))
        rest = example(symbol(name)) % example(period)
        if period != 1 and name not in symbols([period]) and (isinstance(period, int) or rest == 0):
            found[name] = period * floor_divide(symbol(name) - rest, period) + rest
    for count in range(1, len(found) + 1):
        yield from map(dict, itertools.combinations(found.items(), count))
