"""What a checker must make of a user's code. `mypy` reads this file, and nothing runs it.

Strict mode reports an ignore comment that is not needed, so each one here demands an error.
"""

from typing import Any, assert_type

from numpy.typing import NDArray

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad import Tensor, nn

x = cg.randn(2, 3, dtype=cg.float32, requires_grad=True)

# Ops, their aliases, their in-place forms, and those that others make.
assert_type(x.sum().exp(), Tensor)
assert_type(x.absolute_().clip(0, 1).unsqueeze_(0).view(-1, 3).T.float(), Tensor)
assert_type(cg.zeros_like(x, device="cpu").new_full((2,), 1).index_fill(0, x, 1), Tensor)
assert_type(cg.cat([x, x], axis=1).softmax(axis=0).sum(1, keepdims=True), Tensor)
assert_type(cg.add(x, 1, out=x), Tensor)
assert_type((2 * x[0] @ -x.mT == 1) & ~(x < 0), Tensor)
assert_type(cg.special.expit(cg.linalg.qr(x).Q), Tensor)
assert_type(F.conv2d(x, x, stride=2) + F.mse_loss(x, x), Tensor)
assert_type(F.max_pool2d(x, 2), Tensor | Any)
assert_type(x.device, cg.device)
assert_type(cg.long, cg.dtype)
assert_type(x.detach().numpy(), NDArray[Any])

# Results that depend on the arguments.
assert_type(x.max(), Tensor)
assert_type(x.max(0).values, Tensor)
assert_type(cg.max(x, x), Tensor)
assert_type(x.size(0) + x.shape[1] + x.numel(), int)
assert_type(x.size()[1:], cg.Size)
assert_type(cg.where(x > 0), tuple[Tensor, ...])
assert_type(cg.where(x > 0, x, 0), Tensor)

# Layers, and older spellings.
layer = nn.Linear(3, 3)
assert_type(nn.CrossEntropyLoss(ignore_index=0)(nn.LeakyReLU(0.1)(layer(x)), x), Tensor)
assert_type(nn.Dropout(0.1).p, float)
nn.init.zeros_(layer.bias)
layer.weight -= 0.1 * x
assert_type(cg.autograd.Variable(cg.FloatTensor(3), requires_grad=True), Tensor)


@cg.compile
@cg.no_grad()
def step(x: Tensor, scale: float = 1) -> tuple[Tensor, int]:
    return x * scale, 0


@cg.compile(target="cpu")
@cg.no_grad
def predict(x: Tensor) -> Tensor:
    return x


assert_type(step(x, scale=2), tuple[Tensor, int])
assert_type(predict(x), Tensor)
assert_type(cg.compile(layer), nn.Linear)

# Mistakes.
x.expp()  # type: ignore[attr-defined]
cg.zeroes(1)  # type: ignore[attr-defined]
F.rellu(x)  # type: ignore[attr-defined]
nn.Linaer(1, 1)  # type: ignore[attr-defined]
cg.linalg.invert(x)  # type: ignore[attr-defined]
cg.special.erff(x)  # type: ignore[attr-defined]
cg.optim.Adamm([])  # type: ignore[attr-defined]
x.max().values  # type: ignore[attr-defined]  # noqa: B018
x.transpose(0)  # type: ignore[call-arg]
cg.ones(1, require_grad=True)  # type: ignore[call-arg]
F.conv2d(x, x, strides=2)  # type: ignore[call-arg]
F.mse_loss(x, x, reducton="sum")  # type: ignore[call-arg]
nn.ReLU(in_place=True)  # type: ignore[call-arg]
layer(x, x)  # type: ignore[call-arg]
step(x, scael=2)  # type: ignore[call-arg]
