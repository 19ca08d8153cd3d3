import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import compiled_grad as cg
from compiled_grad.exporting.capture import capture
from compiled_grad.files.safetensors import encode


def test_nested_arguments_and_results(export):
    def combine(batch, scale, mode):
        total = batch["x"] * scale + batch["pair"][1]
        return {"total": total.T, "parts": [batch["pair"][0], None], "mode": mode}

    def batch(x):
        return {"x": x, "pair": (np.zeros((0, 2), np.uint8), np.float32([10, 20]))}

    module = cg.load_module(export({"combine": (combine, (batch(np.ones((2, 3), np.float32).T), 1.0, "a"))}))
    x = np.float32([[1, 2], [3, 4], [5, 6]])
    expected = {"total": [[12, 16, 20], [24, 28, 32]], "parts": [np.zeros((0, 2)), None], "mode": "a"}
    np.testing.assert_equal(module.combine(batch(x), 2, mode="a"), expected)
    for args, error, message in [
        ((batch(x), 2.0, "b"), ValueError, "`mode` was 'a' at export"),
        ((batch(x), 2.0), TypeError, r"takes the arguments \(batch, scale, mode\)"),
        (({"x": x}, 2.0, "a"), ValueError, "`batch` must be a dict with the keys"),
        (
            (batch(x.T), 2.0, "a"),
            ValueError,
            r"`batch.x` of `combine` must be float32\[3, 2\], and is .*\[2, 3\]",
        ),
        ((batch(x.astype(float)), 2.0, "a"), ValueError, r"and is float64\[3, 2\]"),
    ]:
        with pytest.raises(error, match=message) as caught:
            module.combine(*args)
        assert isinstance(caught.value, cg.Error)
    with pytest.raises(AttributeError, match=r"(?s)no function `other`.*it has combine"):
        module.other()
    with pytest.raises(RuntimeError, match="no learning rate"):
        module.set_learning_rate(0.1)


def test_a_written_argument_is_changed_in_place(export, stock):
    def shift(x, y):
        x[1:] = y[:-1]
        return x.sum()

    x, y = np.int64([1, 2, 3]), np.int64([4, 5, 6])
    path = export({"shift": (shift, (x, x))})
    module = cg.load_module(path)
    assert (module.shift(x, y), x.tolist()) == (10, [1, 4, 5])
    with pytest.raises(ValueError, match="must not share memory"):
        module.shift(x, x[::-1])
    with pytest.raises(TypeError, match="must be a writable NumPy array"):
        module.shift([1, 2, 3], y)
    with pytest.raises(ValueError, match=r"must be int64\[3\], and is float64"):
        module.shift(x, [0.5, 1, 2])
    assert "3xi64=1 4 5" in stock(path, "shift", "--input=3xi64=1 2 3", "--input=3xi64=4 5 6").stdout


def test_captured_views_go_on_sharing_memory(export):
    table = cg.arange(24.0).reshape(2, 3, 4).permute(2, 0, 1)
    row, line = table[1], cg.arange(6.0)
    left, right = line[:4], line[2:]

    def write():
        row.neg_()
        left.add_(10)

    module = cg.load_module(export({"write": (write, ()), "read": (lambda: (table, right), ())}))
    module.write()
    expected = np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1)
    expected[1] *= -1
    np.testing.assert_equal(module.read(), (expected, [12, 13, 4, 5]))
    np.testing.assert_equal(module.state(), {"table": expected, "left.storage": [10, 11, 12, 13, 4, 5]})


def test_every_dtype_and_any_name_pass_through(export, tmp_path):
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    kept = {f'"{name}\n@é': cg.tensor([1, 0, 1]).to(getattr(cg, name)) for name in names}
    given = [np.array([0, 1, 1], ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in names]

    def pick(xs):
        return [cg.where(cg.arange(3) == 0, old, new) for old, new in zip(kept.values(), xs)]

    examples = [cg.zeros_like(x) for x in kept.values()]
    module = cg.load_module(export({"pick": (pick, (examples,))}, weights=tmp_path / "w.safetensors"))
    for result, argument in zip(module.pick(given), given, strict=True):
        assert result.dtype == argument.dtype and result.tolist() == [1, 1, 1]
    saved = safetensors.torch.load(encode(module.state()))
    assert {x.dtype for x in saved.values()} == {getattr(torch, name) for name in names}
    assert all(x.tolist() == [1, 0, 1] for x in saved.values())


def test_several_models_and_optimizers_are_named_by_their_variables():
    artist, critic = cg.compile(cg.nn.Linear(2, 2, bias=False)), cg.nn.Linear(2, 1, bias=False)
    first, second = cg.optim.SGD(artist.parameters(), 0.1, 0.9), cg.optim.SGD(critic.parameters(), 0.2)

    def step(x):
        artist.train()
        artist.zero_grad()
        critic.zero_grad()
        critic(artist(x)).sum().backward()
        first.step()
        second.step()

    state = capture({"step": (step, (cg.ones(2),))}).state
    assert {"artist.weight", "critic.weight", "first.artist.weight.momentum_buffer"} <= set(state)
    assert (state["first.0.lr"], state["second.0.lr"]) == (0.1, 0.2)


def test_a_module_checks_its_assertions_and_the_conditions_that_it_was_traced_for(export):
    def scale(x, mask):
        assert x @ x < 10, "too long"
        return x * 2 if mask.all() else x * mask

    module = cg.load_module(export({"scale": (scale, (cg.ones(2), cg.ones(2)))}))
    assert module.scale([1, 2], [3, 4]).tolist() == [2, 4]
    with pytest.raises(AssertionError, match="too long"):
        module.scale([3, 2], [3, 4])
    with pytest.raises(RuntimeError, match=r"(?s)traced for one value of a tensor.*if mask.all\(\)"):
        module.scale([1, 2], [3, 0])
