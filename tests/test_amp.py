import math

import pytest
import torch
from mirror import assert_same

import compiled_grad as cg


@pytest.mark.parametrize("wrap", [lambda step: step, cg.compile], ids=["uncompiled", "compiled"])
def test_the_scaler_skips_and_grows_as_pytorchs_does(wrap):
    def train(library, wrap):
        weight = library.tensor([1.0, -2.0], requires_grad=True)
        optimizer, scaler = (
            library.optim.Adam([weight], 0.1),
            library.amp.GradScaler("cpu", growth_interval=2),
        )

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale((weight**2 * x).sum()).backward()
            scaler.unscale_(optimizer)
            library.nn.utils.clip_grad_norm_(weight, 5)
            scaler.step(optimizer)
            scaler.update()

        history = []
        for x in (math.inf, 1.0, 2.0, 0.5, math.nan, 1e36, 1.0):
            step(library.tensor(x))
            history.append([weight.detach().clone(), scaler.state_dict()])
        return history, optimizer.state_dict()["state"]

    assert_same(train(cg, wrap), train(torch, lambda step: step), 1e-5)


def test_on_cuda_both_are_switched_off_with_a_warning():
    x = cg.ones(2, 2)
    with pytest.warns(UserWarning, match="autocast is switched off"), cg.cuda.amp.autocast():
        assert (x @ x).dtype is cg.float32
    with pytest.warns(UserWarning, match="GradScaler is switched off"):
        assert cg.cuda.amp.GradScaler().scale(x) is x
