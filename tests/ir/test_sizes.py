"""Arithmetic and proofs on symbolic sizes, against Python's integers."""

import itertools
import operator
import random

from compiled_grad.core.dimensions import Dimensions
from compiled_grad.ir.sizes import at_most, substitute

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


def expression(generator, depth):
    """A function of a dict of sizes."""
    if depth == 0:
        leaf = generator.choice(["n", "n", "m", generator.randint(-3, 6)])
        return lambda sizes: sizes.get(leaf, leaf)
    left, right, combine = (
        expression(generator, depth - 1),
        expression(generator, 0),
        generator.choice(OPERATORS),
    )
    if combine in (operator.floordiv, operator.mod):
        divisor = generator.choice([2, 3, 4, -2, "m"])
        return lambda sizes: combine(left(sizes), sizes.get(divisor, divisor))
    return lambda sizes: combine(left(sizes), right(sizes))


def test_what_is_computed_assumed_and_proved_holds_for_every_size_that_is_accepted():
    generator, proved, true = random.Random(0), 0, 0
    for _ in range(100):
        dimensions = Dimensions(example := {name: generator.randint(1, 9) for name in "nm"})
        assumed, asked = expression(generator, 2), expression(generator, 2)
        answer, size = dimensions.decide(assumed(dimensions.symbols)), asked(dimensions.symbols)
        assert dimensions.bind(example)
        lowest = 0
        for sizes in (dict(zip("nm", pair)) for pair in itertools.product(range(1, 12), repeat=2)):
            if values := dimensions.bind(sizes):
                assert (assumed(sizes) >= 0, asked(sizes)) == (answer, substitute(size, values))
                lowest = min(lowest, asked(sizes))
        assert lowest == 0 or not at_most(0, size)
        proved, true = proved + at_most(0, size), true + (lowest == 0)
    assert proved > 0.9 * true > 0
