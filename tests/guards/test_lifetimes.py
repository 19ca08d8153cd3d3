"""A compiled function keeps no dead model or array alive."""

import gc
import weakref

import numpy as np
import pytest

import compiled_grad as cg
from compiled_grad import nn


class Hooked(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda grad: grad * self.in_features)
        return y + 1


def test_a_model_that_was_an_argument_dies_at_once():
    evaluate, model = cg.compile(lambda model, x: model(x)), nn.Linear(2, 2)
    evaluate(model, cg.ones(2))
    gc.collect()  # of the trace
    for _ in range(3):
        evaluate(model, cg.ones(2))
    references = weakref.ref(model), weakref.ref(model.weight._state.variable.storage)
    del model
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("wrap", [lambda model: model, cg.compile])
def test_a_model_with_cycles_and_hooks_is_collected(wrap):
    evaluate, references = cg.compile(lambda model, x: model(x)), []
    for _ in range(3):
        model = Hooked(2, 2)
        model.own = [model]
        model.register_forward_hook(lambda module, args, output: output * len(module.own))
        evaluate(wrap(model), cg.ones(2)).sum().backward()
        references += [weakref.ref(model), weakref.ref(model.weight._state.variable.storage)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


@pytest.mark.parametrize("convert", [cg.tensor, cg.from_numpy])
def test_what_was_captured_is_collected_once_it_is_replaced(convert):
    run, references = cg.compile(lambda x: model(x) + convert(table).sum()), []
    for size in (1, 2, 3):
        model, table = nn.Linear(2, 2), np.full(4, size, np.float32)
        run(cg.ones(size, 2))
        references += [weakref.ref(model), weakref.ref(table)]
    model = table = None
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
