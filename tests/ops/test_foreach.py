"""Each `_foreach_` function that PyTorch has, against PyTorch's."""

import pytest
import torch
from interpreted import interpreted
from mirror import assert_same

import compiled_grad as cg

BINARY = ["b", "0.5", "[0.25, 0.75]"]
ARGUMENTS = {
    **dict.fromkeys(["div", "pow", "clamp_min", "clamp_max", "maximum", "minimum"], BINARY),
    **dict.fromkeys(["add", "sub"], (*BINARY, "b, alpha=2")),
    **dict.fromkeys(["addcmul", "addcdiv"], ("b, b", "b, b, value=2", "b, b, [2, 3]", "b, b, b[0][0]")),
    **dict.fromkeys(["norm", "powsum"], ("", "1", "3, dtype=T.float64")),
    **dict.fromkeys(["copy", "mm"], ("b",)),
    "mul": [*BINARY, "b[0][0, 0]"],
    "lerp": [f"b, {weight}" for weight in BINARY],
}
CALLS = [
    f"T.{name}(a, {arguments})"
    for name in dir(torch)
    if name.startswith("_foreach_")
    for arguments in ARGUMENTS.get(name.removeprefix("_foreach_").rstrip("_"), [""])
] + ["T._foreach_pow(2, a)"]


def run(T, call):
    a, b = ([T.tensor([[0.1, 0.6], [0.4, 0.9]]) ** k, T.tensor([[0.7]]) ** k] for k in (1, 0.3))
    return eval(call, {"T": T, "a": a, "b": b}), a


def test_values():
    expected = [run(torch, call) for call in CALLS]
    for call, theirs in zip(CALLS, expected):
        assert_same(run(cg, call), theirs, 1e-6)
    with interpreted(passes=False):
        assert_same(cg.compile(lambda: [run(cg, call) for call in CALLS])(), expected, 1e-6)


def test_lists_of_different_lengths_are_refused_before_any_write():
    tensors = [cg.zeros(()), cg.zeros(())]
    with pytest.raises(RuntimeError, match="one length"):
        cg._foreach_add_(tensors, [1])
    assert tensors[0] == 0
