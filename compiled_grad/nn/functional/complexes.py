"""The few functions here that take complex numbers."""

from collections.abc import Callable
from typing import Any

from ...core.tensor import Tensor
from ...ir.errors import ProgramError
from ...ops.complexes.products import expanded
from ...ops.complexes.rules import on_each_part, parts
from ...ops.floats import finfo
from ...ops.gate import on_complex, on_reals, takes_complex
from ...ops.pairs import joined
from ...ops.products import same_dtype
from ...ops.registry import FUNCTIONS
from .normalization import last_axes


def add_rules(functions: dict[str, Any]) -> None:
    for name in ("linear", "normalize", "l1_loss", "pairwise_distance", "triplet_margin_loss"):
        takes_complex(functions[name])
    for name in ("tanh", "sigmoid"):
        on_complex(functions[name])(FUNCTIONS[name])
    for name in ("unfold", "fold", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"):
        on_complex(functions[name])(on_each_part(on_reals(functions[name]), ("input",), writes=False))
    on_complex(functions["softsign"])(lambda input: input / (1 + input.abs()))
    on_complex(functions["tanhshrink"])(lambda input: input - input.tanh())
    on_complex(functions["silu"])(_silu)
    on_complex(functions["rms_norm"])(_rms_norm)
    for rank in (1, 2, 3):
        for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
            on_complex(functions[name])(_convolving(on_reals(functions[name])))

    @on_complex(pad_reals := on_reals(functions["pad"]))
    def pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
        return joined(*(pad_reals(x, pad, mode, fill) for x, fill in zip(parts(input), parts(value))))


def _silu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.mul_(input.sigmoid()) if inplace else input * input.sigmoid()


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As in PyTorch, the mean is of the numbers' squares, and not of their magnitudes'."""
    shape, axes = last_axes(input, normalized_shape)
    if weight is not None and weight.shape != shape:
        raise ProgramError(f"the weight needs the shape {shape}, and has {tuple(weight.shape)}")
    result = (
        input * (input.square().mean(axes, True) + (finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    )
    return result if weight is None else result * weight


def _convolving(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(
        input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **keywords: Any
    ) -> Tensor:
        same_dtype("a convolution", input, weight, bias)
        result = expanded(lambda x, w: convolve(x, w, None, *args, **keywords), input, weight)
        return (
            result
            if bias is None
            else result + bias.reshape(result.shape[1 - weight.ndim], *[1] * (weight.ndim - 2))
        )

    return rule
