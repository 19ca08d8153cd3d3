"""Linear algebra on matrices and batches of them, with the names of `torch.linalg`."""

from typing import TYPE_CHECKING, Any

from .core.names import unknown_name
from .ir.errors import ProgramError
from .ops.anomalies import watch_all
from .ops.complexes.linalg import eig, eigvals
from .ops.decompositions import (
    cond,
    eigh,
    eigvalsh,
    lstsq,
    lu,
    lu_factor,
    lu_factor_ex,
    lu_solve,
    matrix_rank,
    pinv,
    svd,
    svdvals,
)
from .ops.indefinite import ldl_factor, ldl_factor_ex, ldl_solve
from .ops.linalg import QR as QR  # pickles name these two here
from .ops.linalg import SignedLog as SignedLog
from .ops.linalg import (
    cholesky,
    cholesky_ex,
    cross,
    det,
    diagonal,
    householder_product,
    inv,
    inv_ex,
    matrix_exp,
    matrix_norm,
    matrix_power,
    multi_dot,
    norm,
    qr,
    slogdet,
    solve,
    solve_ex,
    solve_triangular,
    tensorinv,
    tensorsolve,
    vander,
    vecdot,
    vector_norm,
)
from .ops.products import matmul

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "householder_product",
    "inv",
    "inv_ex",
    "ldl_factor",
    "ldl_factor_ex",
    "ldl_solve",
    "lstsq",
    "lu",
    "lu_factor",
    "lu_factor_ex",
    "lu_solve",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "multi_dot",
    "norm",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_ex",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensorinv",
    "tensorsolve",
    "vander",
    "vecdot",
    "vector_norm",
]

LinAlgError = ProgramError
watch_all(globals())


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
