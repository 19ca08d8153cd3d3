"""Whether the user lets a GPU round the operands of float32 products to TF32, by PyTorch's switches."""

from ..ir.context import context
from ..ir.errors import UnsupportedError

_switches = {"matmul": "highest", "cudnn": "high"}


def get(switch: str) -> str:
    return _switches[switch]


def put(switch: str, precision: str) -> None:
    if context.graph is not None and (precision == "highest") != (_switches[switch] == "highest"):
        raise UnsupportedError(
            "a compiled function has one precision for all its products", help="set it before the call"
        )
    _switches[switch] = precision


def allows_tf32() -> bool:
    """Both must agree, since a convolution is a product like any other."""
    return "highest" not in _switches.values()
