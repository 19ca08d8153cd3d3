"""Linear algebra on matrices and batches of them, with the names of `torch.linalg`."""

from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .ir.errors import ProgramError
from .ops.linalg import QR as QR  # pickles name these two here
from .ops.linalg import SignedLog as SignedLog
from .ops.linalg import (
    cholesky,
    cross,
    det,
    diagonal,
    inv,
    matrix_norm,
    matrix_power,
    multi_dot,
    norm,
    qr,
    slogdet,
    solve,
    solve_triangular,
    vecdot,
    vector_norm,
)
from .ops.products import matmul

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "multi_dot",
    "norm",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "vecdot",
    "vector_norm",
]

LinAlgError = ProgramError


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
