"""PyTorch's core ATen ops, on graphs that it decomposes into them."""

import pytest
import torch
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import compiled_grad as cg
from compiled_grad.pytorch import aten


def test_every_core_op_is_covered():
    names = (
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    )
    ops = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names)
    core = [op for op in ops if torch.Tag.core in op.tags]
    assert len(core) > 180
    assert {op.__name__ for op in core if not (aten.find(op) or aten.decomposition(op))} == set()


def indexed(x):
    y = x.clone()
    y[:, [0, 2], 1:] += x[:, [1, 1], :-1]
    return y.index_put((torch.tensor([0, 0]),), x, True)


NO_CORE_BACKWARD = "distances", "paddings", "resizing"
FUNCTIONS = {
    "convolutions": lambda x: F.conv_transpose2d(
        F.conv2d(x, x[..., :2, :2], padding=1), x[..., :3, :3], stride=2
    ),
    "pools": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 3, 1) + F.adaptive_avg_pool2d(x, (2, 1)),
    "norms": lambda x: F.layer_norm(F.group_norm(F.batch_norm(x, None, None, training=True), 2), (4,)),
    "paddings": lambda x: F.pad(F.pad(F.pad(x, (1, 1, 0, 1), "reflect"), (0, 1, 1, 0), "replicate"), (1, -1)),
    "resizing": lambda x: F.interpolate(x, scale_factor=2) + F.interpolate(x, (8, 8), mode="bilinear"),
    "activations": lambda x: F.elu(F.gelu(x)).softmax(1) * F.hardtanh(x).log_softmax(-1),
    "an embedding": lambda x: F.embedding(torch.tensor([[0, 3, 0]]), x[0, 0], padding_idx=3),
    "distances": lambda x: torch.cdist(x[0], x[1], 1),
    "indices": indexed,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_decomposed_forward_and_backward(name):
    def both(x):
        y = FUNCTIONS[name](x := x.requires_grad_())
        return y, *([] if name in NO_CORE_BACKWARD else torch.autograd.grad(y, x, y.detach().cos()))

    torch.manual_seed(0)
    x = torch.randn(2, 4, 4, 4, dtype=torch.float64)
    graph = make_fx(both, core_aten_decompositions())(x.clone())

    class Graph(torch.nn.Module):
        def forward(self, x):
            return graph.forward(x)

    got = cg.from_torch(Graph())(cg.tensor(x.numpy()))
    expected = [y.detach() for y in both(x)]
    torch.testing.assert_close([torch.from_dlpack(y) for y in tree_leaves(got)], expected)
