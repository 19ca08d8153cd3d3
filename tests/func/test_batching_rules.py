import numpy as np
import pytest
from primitive_table import TABLE, describe, graph_of, samples

from compiled_grad.ir import interpret
from compiled_grad.ir.errors import UnsupportedError
from compiled_grad.ir.types import bool_, float64, int64
from compiled_grad.passes.vmap import vmap


@pytest.mark.parametrize("op", sorted(set(TABLE)))
def test_a_batch_gives_what_each_example_does(op):
    for sample in samples(op, [float64, int64, bool_]):
        graph, operands = graph_of([(op, sample)])
        written = {0} if op in ("write", "loop", "kernel") else set()
        for mapped in [set(range(len(operands))), *({i} | written for i in range(len(operands)))]:
            examples = [[np.roll(x, n * (i in mapped)) for i, x in enumerate(operands)] for n in range(3)]
            batch = [np.stack(x) if i in mapped else x[0] for i, x in enumerate(zip(*examples))]
            (actual,) = interpret(vmap(graph, mapped, 3), *batch)
            expected = np.stack([interpret(graph, *example)[0] for example in examples])
            label = f"{describe(op, sample)} over {mapped}"
            np.testing.assert_allclose(actual, expected, 1e-12, 1e-12, err_msg=label, strict=True)


def test_a_write_of_a_batch_into_a_shared_tensor_is_refused():
    graph, _ = graph_of([("write", samples("write")[0])])
    with pytest.raises(UnsupportedError, match="all of them share"):
        vmap(graph, {1}, 3)
