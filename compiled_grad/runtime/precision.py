"""Whether the user lets matrix units round the operands of float32 products, by PyTorch's switches."""

from ..ir.context import context
from ..ir.errors import UnsupportedError

_switches = {"matmul": "highest", "cudnn": "high"}


def get(switch: str) -> str:
    return _switches[switch]


def put(switch: str, precision: str) -> None:
    if context.graph is not None and precision != _switches[switch]:
        raise UnsupportedError(
            "a compiled function has one precision for all its products", help="set it before the call"
        )
    _switches[switch] = precision


def allows_tf32() -> bool:
    """Only if both switches allow it, since a convolution is a product like any other."""
    return "highest" not in _switches.values()


def allows_bfloat16() -> bool:
    """Whether a CPU may round to it. PyTorch's "high" would mean TF32, which CPUs lack."""
    return _switches["matmul"] == "medium"


def roundings() -> tuple[bool, bool]:
    """All that a trace depends on, of these switches."""
    return allows_tf32(), allows_bfloat16()
