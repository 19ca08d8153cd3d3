import numpy as np
import pytest
from random_graphs import random_graph

from compiled_grad.ir import interpret, parse, verify
from compiled_grad.passes.autodiff import differentiate
from compiled_grad.passes.autodiff.split import split


@pytest.mark.parametrize("seed", range(40))
def test_the_halves_compute_what_the_whole_does_and_read_only_what_is_guarded(seed):
    graph, arguments = random_graph("smooth", seed)
    count, random = len(graph.outputs), np.random.default_rng(seed)
    cotangents = [random.normal(size=node.type.shape) for node in graph.outputs]
    joint, written = differentiate(graph, range(len(arguments))), [x.copy() for x in arguments]
    expected = interpret(joint, *written, *cotangents)

    pair = split(joint, count, count, lenders=range(seed % 2, len(arguments)))
    verify(pair.backward, "split")
    outputs = interpret(parse(str(pair.forward)), *arguments)
    np.testing.assert_equal(arguments, written)
    lent = {position: np.full(arguments[position].size, np.nan) for position in pair.borrowed}
    for position, layout, _ in pair.guards:
        places = layout.offset + np.tensordot(layout.strides, np.indices(layout.shape), 1).astype(int)
        lent[position][places] = arguments[position].ravel()[places]
    borrowed = [x.reshape(arguments[position].shape) for position, x in lent.items()]
    gradients = interpret(parse(str(pair.backward)), *outputs[count:], *borrowed, *cotangents)
    for ours, theirs in zip(outputs[:count] + gradients, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
