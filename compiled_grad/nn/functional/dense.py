"""Linear layers and embeddings."""

from ...ir.errors import ProgramError
from ...ir.primitives.memory import gather
from ...ops.indexing import checked
from ...ops.products import matmul, same_dtype
from ...tensors import Tensor, read, wrap


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    same_dtype("linear", input, weight, bias)
    if not input.ndim or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise ProgramError(
            f"an input of shape {tuple(input.shape)} does not fit a weight of shape {tuple(weight.shape)}"
        )
    result = matmul(input, weight.t())
    return result if bias is None else result + bias


def embedding(input: Tensor, weight: Tensor) -> Tensor:
    rows = weight.shape[0]
    return wrap(
        gather(read(weight), checked(read(input), rows, f"an embedding of {rows} rows", wrap_negative=False))
    )
