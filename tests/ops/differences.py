"""Every way in which the comparison with PyTorch is relaxed, and why. docs/ops.md shows this table."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch


class Relaxed(enum.Enum):
    VALUES = "values"
    GRADIENTS = "gradients"
    INDICES = "indices"
    STRIDES = "strides"
    ALIASING = "shared memory"
    ROUNDING = "last digits"
    REFUSED = "raises"
    UNCOMPILED = "raises when compiled"


class Difference(NamedTuple):
    relaxed: Relaxed
    entries: str  # "F." stands for "nn.functional."
    reason: str
    when: Callable = lambda case: True


def _is_integer(case):
    return not (case.dtype.is_floating_point or case.dtype.is_complex)


def _holds(test):
    return lambda case: any(test(x.detach().real.double()).any() for x in case.tensors)


def _repeats_an_index(case):
    index = case.tensors[1]
    return index.unique().numel() < index.numel()


DIFFERENCES = [
    Difference(
        Relaxed.VALUES,
        "bernoulli cauchy exponential geometric log_normal multinomial normal rand_like randint randint_like "
        "randn randn_like uniform F.dropout F.dropout2d F.dropout3d F.alpha_dropout "
        "F.feature_alpha_dropout.with_train",
        "A seed gives other numbers than in PyTorch.",
    ),
    Difference(
        Relaxed.VALUES,
        "F.scaled_dot_product_attention",
        "With `dropout_p`, for the same reason.",
        lambda case: case.arguments[1].get("dropout_p"),
    ),
    Difference(
        Relaxed.VALUES,
        "F.rrelu",
        "In training, for the same reason.",
        lambda case: case.arguments[1].get("training"),
    ),
    Difference(
        Relaxed.VALUES,
        "F.multi_head_attention_forward",
        "With `dropout_p` in training, for the same reason.",
        lambda case: case.arguments[0][10] and case.arguments[1].get("training", True),
    ),
    Difference(
        Relaxed.VALUES, "empty empty_like new_empty", "The elements are zeros, where PyTorch's are arbitrary."
    ),
    Difference(
        Relaxed.VALUES,
        "byte char short int long",
        "C leaves a float that does not fit undefined. Here it saturates to int64, which then wraps.",
        _holds(lambda x: ~(x.abs() < 2**31)),
    ),
    Difference(
        Relaxed.GRADIENTS,
        "F.margin_ranking_loss",
        "Zero times an infinite or NaN derivative is zero.",
        _holds(lambda x: ~x.isfinite()),
    ),
    Difference(
        Relaxed.INDICES,
        "argsort kthvalue median nanmedian sort topk",
        "PyTorch leaves open which of several equal elements comes first. Here every sort is stable.",
        lambda case: case.dtype not in (torch.float32, torch.float64) and not case.arguments[1].get("stable"),
    ),
    Difference(
        Relaxed.INDICES,
        "mode",
        "In a long row, PyTorch gives any place of the value. Here it is always the last.",
        lambda case: case.tensors[0].numel() > 1000,
    ),
    Difference(
        Relaxed.VALUES,
        "special.airy_ai",
        "PyTorch's has about six digits near -2, and far to the left both lose the phase. It is compared "
        "with SciPy's.",
        lambda case: case.dtype is torch.float64 or _holds(lambda x: x < -50)(case),
    ),
    Difference(
        Relaxed.GRADIENTS,
        "index_copy",
        "Of several writes to one index only the last gets the gradient. PyTorch gives it to all.",
        _repeats_an_index,
    ),
    Difference(
        Relaxed.GRADIENTS,
        "F.max_unpool1d F.max_unpool2d F.max_unpool3d",
        "Where windows overlap, for the same reason.",
        lambda case: not case.entry.variant_test_name,
    ),
    Difference(
        Relaxed.GRADIENTS,
        "F.celu F.elu F.hardshrink F.hardtanh F.relu6 F.selu F.softshrink",
        "At a NaN, PyTorch's gradient depends on the tensor's length. Here it is always that of a short one.",
        _holds(torch.isnan),
    ),
    Difference(
        Relaxed.GRADIENTS,
        "digamma",
        "At a pole the gradient is infinite. PyTorch's is what rounding leaves.",
        _holds(lambda x: (x <= 0) & (x == x.round())),
    ),
    Difference(
        Relaxed.GRADIENTS,
        "cholesky_inverse cholesky_solve",
        "The triangle that is not read gets no gradient. PyTorch gives it one.",
    ),
    Difference(
        Relaxed.GRADIENTS,
        "F.ctc_loss",
        "PyTorch's gradient is right only behind a `log_softmax`, and there the two agree.",
    ),
    Difference(
        Relaxed.VALUES,
        "special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1",
        "In float64, where PyTorch's have only about six digits. These are compared with SciPy's.",
        lambda case: case.dtype is torch.float64,
    ),
    Difference(
        Relaxed.ROUNDING, "polygamma special.polygamma", "PyTorch's of order 1 has about nine digits."
    ),
    Difference(
        Relaxed.VALUES,
        "polygamma special.polygamma special.zeta",
        "At infinity the result is the limit, where PyTorch's is NaN.",
        _holds(torch.isinf),
    ),
    Difference(
        Relaxed.GRADIENTS,
        "special.i1 special.i1e special.log_ndtr",
        "At a NaN the gradient is NaN. Far in the left tail of `log_ndtr`, PyTorch's loses its digits.",
        _holds(lambda x: ~(x > -100)),
    ),
    Difference(
        Relaxed.REFUSED,
        " ".join(f"special.{name}" for name in dir(torch.special) if "polynomial" in name),
        "A degree above 2²⁰.",
        _holds(lambda x: x > 2**20),
    ),
    Difference(
        Relaxed.ROUNDING,
        "cov F.hinge_embedding_loss",
        "Terms cancel in some samples, and are rounded in another order.",
    ),
    Difference(
        Relaxed.ROUNDING, "F.celu F.hardsigmoid", "PyTorch's float64 gradient uses a float32 constant."
    ),
    Difference(
        Relaxed.ROUNDING,
        "F.multi_head_attention_forward",
        "In half types its steps round at other places, and softmax magnifies that.",
        lambda case: case.dtype.itemsize == 2,
    ),
    Difference(
        Relaxed.STRIDES,
        "F.max_unpool2d linalg.lstsq linalg.lu_solve linalg.solve linalg.solve_ex linalg.tensorinv "
        "lu_solve lu_unpack nanquantile quantile unique unique_consecutive unravel_index "
        "__radd__ __rand__ __rmul__ __ror__ __rxor__",
        "PyTorch's strides follow from the order of its internal steps.",
    ),
    Difference(
        Relaxed.REFUSED,
        "norm.nuc",
        "Use `linalg.matrix_norm`.",
    ),
    Difference(
        Relaxed.REFUSED,
        "index_reduce.prod scatter scatter_reduce.prod",
        "A scatter cannot reduce by multiplying.",
    ),
    Difference(Relaxed.REFUSED, "F.embedding F.embedding_bag", "There are no sparse gradients."),
    Difference(Relaxed.REFUSED, "addbmm", "An in-place op never resizes its tensor."),
    Difference(
        Relaxed.REFUSED,
        "F.cosine_embedding_loss F.hardtanh F.interpolate.bicubic F.interpolate.bilinear "
        "F.local_response_norm F.threshold",
        "They need floating-point numbers.",
        _is_integer,
    ),
    Difference(
        Relaxed.REFUSED,
        "F.batch_norm",
        "An empty input needs a batch and channels like any other.",
        lambda case: case.tensors[0].ndim < 2,
    ),
    Difference(
        Relaxed.ALIASING,
        "conj H mH",
        "The conjugate of a complex tensor is a copy, and a write that would show it is refused.",
        lambda case: case.dtype.is_complex,
    ),
    Difference(
        Relaxed.STRIDES,
        "cholesky_solve linalg.cholesky linalg.cholesky_ex linalg.eigh linalg.inv linalg.inv_ex linalg.pinv "
        "linalg.matrix_power linalg.solve linalg.solve_ex linalg.solve_triangular pinverse "
        "cholesky cholesky_inverse lu qr svd triangular_solve linalg.lu linalg.lu_factor linalg.lu_factor_ex "
        "linalg.qr linalg.svd",
        "Complex matrices need not lie in memory by columns.",
        lambda case: case.dtype.is_complex,
    ),
    Difference(
        Relaxed.GRADIENTS,
        "linalg.norm.subgradients_at_zero",
        "The gradient of a complex matrix's singular value of 0 is 0.",
        lambda case: case.dtype.is_complex,
    ),
    Difference(
        Relaxed.REFUSED,
        "complex view_as_complex",
        "There is no `complex32`.",
        lambda case: case.dtype is torch.float16,
    ),
    Difference(
        Relaxed.VALUES,
        "acos acosh asin asinh atan atanh exp exp2 float_power ldexp logaddexp pow __rpow__ sigmoid sqrt tan "
        "tanh F.tanhshrink",
        "At a pole, at `0 ** 0`, and for huge or infinite complex numbers, either library may give NaN.",
        lambda case: case.dtype.is_complex and any(((x == 0) | ~(x.abs() < 80)).any() for x in case.tensors),
    ),
    Difference(
        Relaxed.VALUES,
        "signal.windows.kaiser",
        "With a large `beta`, PyTorch overflows.",
        lambda case: case.arguments[1].get("beta", 0) > 80,
    ),
    Difference(
        Relaxed.GRADIENTS,
        "polar",
        "For a negative magnitude, PyTorch's has the wrong sign.",
        lambda case: (case.tensors[0] <= 0).any(),
    ),
    Difference(
        Relaxed.STRIDES, "angle", "The result lies as its operand does.", lambda case: case.dtype.is_complex
    ),
    Difference(
        Relaxed.STRIDES,
        " ".join(
            f"fft.{kind}fft{rank}" for kind in ("", "i", "r", "ir", "h", "ih") for rank in ("", "2", "n")
        ),
        "The result is contiguous.",
    ),
    Difference(
        Relaxed.UNCOMPILED,
        "allclose argwhere bincount equal item masked_select nonzero to_sparse unique unique_consecutive",
        "The result is a Python value, or its shape depends on values. Constants and cheap conditions work.",
    ),
    Difference(
        Relaxed.UNCOMPILED,
        "__getitem__ narrow repeat_interleave tensor_split F.one_hot",
        "Only where a mask, a tensor of sizes or the largest class decides the shape.",
        lambda case: len(case.tensors) > 1 or case.arguments[1].get("num_classes") == -1,
    ),
    Difference(
        Relaxed.UNCOMPILED,
        "as_strided.partial_views",
        "A compiled function that is given a slice cannot reach the rest of its storage.",
    ),
]

# PyTorch takes complex numbers in these, and this library refuses them.
WITHOUT_COMPLEX = """
log_softmax logcumsumexp softmax F.feature_alpha_dropout F.softmin
"""


def lacks_complex(entry):
    return entry.name.replace("nn.functional.", "F.") in WITHOUT_COMPLEX.split()


def relaxations(case) -> set[Relaxed]:
    names = {name.replace("nn.functional.", "F.") for name in (case.entry.name, case.entry.full_name)}
    return {row.relaxed for row in DIFFERENCES if names & set(row.entries.split()) and row.when(case)}
