"""An array argument keeps NumPy's meaning, unless the function would then not run at all."""

import numpy as np
import pytest
from modes import Counted

import compiled_grad as cg

pytestmark = pytest.mark.usefixtures("without_iree")


def write(x):
    x[0] = x[1] * 2
    x += 1
    x[::-1, 2:0:-1][0] = 9
    return x.copy()


AS_NUMPY = {
    "std": lambda x: (x - x.mean()) / x.std(),
    "var": lambda x: x.var(0, ddof=1) + np.var(x, axis=1),
    "max": lambda x: x.max(0) + x.min(axis=1, keepdims=True),
    "size": lambda x: x * x.size + x.ndim + len(x),
    "transpose": lambda x: x.transpose(0, 1) + 2 * x.transpose() + x.T,
    "division": lambda x: x / 7 + 0.1,
    "sum": lambda x: x.sum(0) + x.cumsum()[:3] + x.prod(),
    "no axes": lambda x: x.mean(axis=()) + x.max((), keepdims=True) + x.var(()),
    "kept axes": lambda x: x.prod(keepdims=True),
    "comparison": lambda x: (x > 2.5) | (x == 1) | (x > 2**32),
    "index": lambda x: x[1:, [0, 2]] + x[x > 3].sum() + sum(row[0] for row in x),
    "backwards": lambda x: x[::-1] + x[None, ..., ::-1] * x[[1, 0, 0], -2::-2].sum() + x[9:-9:-1, 1],
    "type": lambda x: x * (type(x) is np.ndarray) + len(type(x).__name__) + isinstance(int, type),
    "product": lambda x: x.dot(x) + x @ x[0],
    "astype": lambda x: x.astype(np.float64).reshape(-1).clip(2, 5).argmax(),
    "isinstance": lambda x: x * isinstance(x, np.ndarray) + cg.is_tensor(x),
    "from_numpy": lambda x: cg.from_numpy(x).double().std() + cg.tensor(x).sum(),
    "with a tensor": lambda x: x.std() * cg.ones(3, dtype=cg.float64) + cg.ones(3) * x,
    "device": lambda x: cg.arange(3, device=x.device) + cg.as_tensor(x),
    "write": write,
}


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("function", AS_NUMPY.values(), ids=AS_NUMPY)
def test_an_array_gives_what_numpy_gives(function, dtype):
    counted = Counted(lambda x: cg.as_tensor(function(x)))
    for seed in range(2):
        ours, theirs = (np.random.default_rng(seed).integers(1, 7, (3, 3)).astype(dtype) for _ in range(2))
        found, expected = counted.call(ours).numpy(), np.asarray(function(theirs))
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
        np.testing.assert_array_equal(ours, theirs)
    assert len(counted.traces) == 1


@pytest.mark.parametrize(
    "function", [lambda x: x.repeat(2), lambda x: x.sort(), np.sqrt, lambda x: x[0, :, [0, 1]]]
)
def test_what_has_no_translation_is_refused(function):
    with pytest.raises(cg.Error, match="array") as caught:
        cg.compile(lambda x: function(x))(np.ones((2, 2, 2)))
    assert caught.value.places[0][0].file == __file__


def test_an_array_is_a_tensor_where_it_must_be_one():
    layer, images = cg.nn.Linear(4, 1), np.arange(4, dtype=np.uint8).reshape(2, 2)
    for function in (lambda x: layer((x / 255).view(-1, 4)), lambda x: x.repeat(2, 1).float().std()):
        assert cg.compile(function)(images).tolist() == function(cg.tensor(images)).tolist()


def test_an_array_that_is_stored_is_an_array():
    kept = {}
    cg.compile(lambda x: kept.update(x=x * 2))(np.ones(2))
    assert type(kept["x"]) is np.ndarray and kept["x"].tolist() == [2, 2]
