"""Carries values between PyTorch and this library, and compares them."""

import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import compiled_grad as cg


def ours(item):
    """The same arguments, for this library. A tensor that occurs twice is copied once."""
    copies = {}

    def convert(x):
        if isinstance(x, torch.Tensor):
            return copies.setdefault(id(x), cg.tensor(x.detach().numpy(), requires_grad=x.requires_grad))
        if isinstance(x, torch.dtype):
            return getattr(cg, str(x).removeprefix("torch."))
        if getattr(x, "__module__", None) in ("torch.nn.functional", "torch._C._nn"):
            return getattr(cg.nn.functional, x.__name__)
        return x

    return tree_map(convert, item)


def assert_same(got, expected, tolerance=1e-9):
    """Of nested containers: the shapes, dtypes and values of the tensors, and all else exactly."""
    got, expected = tree_leaves(got), tree_leaves(expected)
    assert len(got) == len(expected)
    for x, y in zip(got, expected):
        if isinstance(y, torch.Tensor | cg.Tensor):
            x, y = x.detach().numpy(), y.detach().numpy()
            np.testing.assert_allclose(x, y, tolerance, tolerance, strict=True)
        else:
            assert x == y


def twins(make):
    """`make(library)` for both libraries, in float64 and with the same weights."""
    with warnings.catch_warnings(action="ignore"):
        mine, theirs = make(cg).double(), make(torch).double()
    mine.load_state_dict(theirs.state_dict())
    return mine, theirs


def results_and_gradients(library, module, args, keywords=None):
    """The gradients are those of a weighted sum of the results, for the inputs and the parameters."""
    keywords = keywords or {}
    leaves = [x for x in tree_leaves((args, keywords)) if getattr(x, "requires_grad", False)]
    leaves += [p for p in module.parameters() if p.requires_grad]
    if getattr(module, "inplace", False):
        args = [x.clone() for x in args]
    results = module(*args, **keywords)
    tracked = [x for x in tree_leaves(results) if x is not None and x.requires_grad]
    weights = [library.arange(x.numel(), dtype=x.dtype).cos().reshape(x.shape) for x in tracked]
    gradients = library.autograd.grad(tracked, leaves, weights, allow_unused=True) if tracked else []
    return results, [library.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients)]
