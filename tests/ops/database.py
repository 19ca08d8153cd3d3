"""Runs the samples of PyTorch's operator database through both libraries, and compares what comes out."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import islice

import numpy as np
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo

import compiled_grad as cg
from compiled_grad.core.tensor import any_state

from .differences import Relaxed, relaxations

# For each list of samples PyTorch searches the stack for a `unittest` case, which takes longer than the test.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None

COMPLEX, FLOATS = (torch.complex64, torch.complex128), (torch.float32, torch.float64)
DIFFERENTIATED = (*FLOATS, *COMPLEX)
DTYPES = (*FLOATS, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
TOLERANCES |= {"complex128": TOLERANCES["float64"], "complex64": TOLERANCES["float32"]}
LARGEST_SAMPLE = 200_000


def _fractional(rank, library):
    def pool(x, *args, **keywords):
        drawn = (library.arange(x.shape[:-rank].numel() * rank) % 7 / 8).view(-1, x.shape[-rank - 1], rank)
        keywords["_random_samples"] = drawn.to(x.dtype)
        return getattr(library.nn.functional, f"fractional_max_pool{rank}d")(x, *args, **keywords)

    return pool


def _without_signs(path, library):
    """Each library has its own signs for the vectors, and its own basis for those that have no value."""

    def decompose(x, *args, **keywords):
        results, size = operator.attrgetter(path)(library)(x, *args, **keywords), min(x.shape[-2:])
        return [y if y.ndim < x.ndim else y[..., :size, :size].abs() for y in results]

    return decompose


def _of_hermitian(path, library):
    """Only the Hermitian part of such a matrix's gradient has a meaning."""
    function = operator.attrgetter(path)(library)
    return lambda x, **keywords: function((x + x.mH) / 2 if x.is_complex() else x, **keywords)


def _by_eigenvalue(name, library):
    """Each LAPACK has its own order, and its own phases."""

    def decompose(x):
        values, *vectors = library.linalg.eig(x) if name == "eig" else [library.linalg.eigvals(x)]
        order = (values.real + values.imag / 7).argsort(-1)
        return values.gather(-1, order), *(y.abs().take_along_dim(order[..., None, :], -1) for y in vectors)

    return decompose


# Entries whose samples do not list their arguments as the function of that name does.
CALLS = {
    "einsum": lambda library: lambda operands, equation: library.einsum(equation, operands),
    "where": lambda library: lambda x, condition, other: library.where(condition, x, other),
    "nn.functional.embedding": lambda library: (
        lambda weight, index, **keywords: library.nn.functional.embedding(index, weight, **keywords)
    ),
    "nn.functional.embedding_bag": lambda library: (
        lambda weight, index, **keywords: library.nn.functional.embedding_bag(index, weight, **keywords)
    ),
    **{f"nn.functional.fractional_max_pool{rank}d": partial(_fractional, rank) for rank in (2, 3)},
    **{name: partial(_without_signs, name) for name in ("linalg.eigh", "linalg.svd", "svd")},
    **{f"linalg.{name}": partial(_by_eigenvalue, name) for name in ("eig", "eigvals")},
    **{name: partial(_of_hermitian, name) for name in ("cholesky", "linalg.cholesky", "linalg.cholesky_ex")},
    "linalg.pinv.hermitian": partial(_of_hermitian, "linalg.pinv"),
    "linalg.pinv.singular": lambda library: lambda a, b: library.linalg.pinv(a @ b.mT),
    "special.polygamma.special_polygamma_n_0": lambda library: lambda x, n: library.special.polygamma(n, x),
    "to_sparse": lambda library: lambda x, *args: x.to_sparse(*args).to_dense(),
    "trace": operator.attrgetter("Tensor.trace"),
    "__getitem__": lambda library: operator.getitem,
    "normal.in_place": lambda library: library.Tensor.normal_,
    **{name: operator.attrgetter(f"Tensor.{name}_") for name in ("uniform", "exponential", "cauchy")},
    **{name: operator.attrgetter(f"Tensor.{name}_") for name in ("geometric", "log_normal")},
    **{name: lambda library, name=name: operator.attrgetter(name) for name in ("T", "mT", "H", "mH")},
}


def _function(path):
    def find(library):
        return reduce(getattr, path.split("."), library)

    try:
        return find if all(callable(find(lib)) for lib in (torch, cg)) else None
    except AttributeError:
        return None


def variants(entry: OpInfo) -> dict[str, Callable]:
    """The ways to call an entry that both libraries have. Each takes the library and gives the callable."""
    if entry.full_name in CALLS:
        found = {"function": CALLS[entry.full_name]}
        try:
            found["function"](cg)
        except AttributeError:
            return {}
        return found
    paths = {"function": entry.name, "method": f"Tensor.{entry.name}"}
    if entry.inplace_variant:
        paths["in place"] = f"{entry.name}_" if "." in entry.name else f"Tensor.{entry.name}_"
    return {variant: find for variant, path in paths.items() if (find := _function(path))}


ENTRIES = {x.full_name: x for x in op_db if variants(x) and x.supported_dtypes("cpu") & {*DTYPES, *COMPLEX}}
del ENTRIES["nn.functional.triplet_margin_with_distance_loss"]  # each sample holds a module of PyTorch's
del ENTRIES["sparse.mm.reduce"]  # and here a sparse tensor: see `test_sparse.py`


def _map(change, item):
    if isinstance(item, dict):
        return {key: _map(change, value) for key, value in item.items()}
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size | cg.Size):
        return (list if isinstance(item, list) else tuple)(_map(change, part) for part in item)
    return change(item)


def _leaves(item):
    found = []
    _map(found.append, item)
    return found


def _tensors(item):
    return [leaf for leaf in _leaves(item) if isinstance(leaf, torch.Tensor | cg.Tensor)]


def _name(constant):
    return str(constant).rpartition(".")[2]


def _copy(x: torch.Tensor, library):
    """A leaf with the same strides and offset, in a copy of the whole storage."""
    storage = (
        x.detach().resolve_conj().as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
    )
    storage = storage.clone() if library is torch else cg.tensor(storage)
    return (
        storage.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)
    )


def _translate(item, library):
    if isinstance(item, torch.Tensor):
        return _copy(item, library)
    if isinstance(item, torch.dtype | torch.memory_format | torch.layout):
        return getattr(library, _name(item))
    return library.Size(item) if isinstance(item, torch.Size) else item


def _is_expressible(item):
    """Sparse tensors and other devices are outside this library."""
    if isinstance(item, torch.Tensor):
        plain = item.layout is torch.strided and item.device.type == "cpu"
        return plain and hasattr(cg, _name(item.dtype)) and item.numel() <= LARGEST_SAMPLE and item.ndim <= 64
    if isinstance(item, torch.dtype | torch.layout):
        return hasattr(cg, _name(item))
    return not isinstance(item, torch.nn.Module) and not (isinstance(item, str) and item == "meta")


@dataclass
class Case:
    entry: OpInfo
    variant: str
    find: Callable
    arguments: tuple  # positional, and by keyword
    dtype: torch.dtype

    def __str__(self):
        def brief(x):
            return f"{_name(x.dtype)}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        return f"{self.entry.full_name}, {self.variant}, on {_map(brief, self.arguments)}"

    @property
    def tensors(self):
        return _tensors(self.arguments)

    @cached_property
    def relaxed(self):
        return relaxations(self)

    def inputs(self, library):
        return _map(lambda item: _translate(item, library), self.arguments)

    def run(self, library, arguments):
        """The results, and the gradients of a weighted sum of them."""
        leaves = [x for x in _tensors(arguments) if x.requires_grad]
        (first, *rest), keywords = arguments
        writes = self.variant == "in place" or self.entry.name.endswith("_") or keywords.get("inplace")
        if writes and isinstance(first, library.Tensor):
            first = first.clone()
        results = self.find(library)(first, *rest, **keywords)
        if self.variant == "in place":
            assert results is first, "an in-place op must return its operand"
        results = _leaves(results)
        tracked = [x for x in _tensors(results) if x.requires_grad]
        if not tracked or not leaves or self.relaxed & {Relaxed.VALUES, Relaxed.GRADIENTS}:
            return results, []
        weights = [library.tensor(_weights(x), dtype=x.dtype) for x in tracked]
        gradients = library.autograd.grad(tracked, leaves, weights, allow_unused=True)
        return results, [library.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients)]

    def expected(self):
        """What PyTorch gives, or None where it refuses the sample."""
        arguments = self.inputs(torch)
        try:
            with warnings.catch_warnings(action="ignore"):
                results, gradients = self.run(torch, arguments)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            return None
        return None if any(x is NotImplemented for x in results) else (arguments, results, gradients)

    def widened(self):
        def widen(x):
            if not (isinstance(x, torch.Tensor) and _is_rounded(x)):
                return x
            return x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad)

        return replace(self, arguments=_map(widen, self.arguments))


def _weights(x):
    real, imag = np.random.default_rng(0).integers(1, 9, (2, *x.shape)) / 4 - 1.125
    return real + 1j * imag if x.is_complex() else real


def cases(
    entry: OpInfo, dtype: torch.dtype, edge_cases: bool = False, limit: int | None = None
) -> list[Case]:
    """`edge_cases` adds the database's reference inputs: extreme values, odd strides and mixed dtypes."""
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    differentiate = dtype in DIFFERENTIATED and entry.supports_autograd
    with warnings.catch_warnings(action="ignore"):
        samples = list(islice(entry.sample_inputs("cpu", dtype, requires_grad=differentiate), limit))
        if edge_cases and entry.reference_inputs_func:
            # For these the database would ask for gradients of integer operands.
            differentiate &= entry.name not in ("addcmul", "clamp", "where")
            samples += entry.reference_inputs("cpu", dtype, requires_grad=differentiate)
    return [
        Case(entry, variant, find, arguments, dtype)
        for arguments in (((s.input, *s.args), s.kwargs) for s in samples)
        if all(map(_is_expressible, _leaves(arguments)))
        for variant, find in variants(entry).items()
    ]


def invalid_cases(entry: OpInfo) -> list[Case]:
    """The database's samples of errors, apart from those about `out=`."""
    (variant, find), *_ = variants(entry).items()
    samples = [error.sample_input for error in entry.error_inputs("cpu")]
    if isinstance(entry, BinaryUfuncInfo):  # ours take a number for either operand
        samples = [s for s in samples if len(_tensors((s.input, s.args))) == 2]
    found = [
        Case(entry, variant, find, ((s.input, *s.args), s.kwargs), torch.float32)
        for s in samples
        if "out" not in s.kwargs
    ]
    return [
        case for case in found if all(map(_is_expressible, _leaves(case.arguments))) and not case.expected()
    ]


def is_refused(case: Case) -> bool:
    arguments = case.inputs(cg)
    try:
        case.run(cg, arguments)
    except (cg.Error, TypeError):
        return True
    return False


def _is_rounded(x):
    return x.dtype.is_floating_point or x.dtype.is_complex


def _array(x):
    x = x.detach().clone()
    return (x.double() if x.dtype.is_floating_point else x).numpy()


def _agree(case, got, expected, is_gradient):
    """Which elements are equal, to within the rounding of their dtype."""
    ours, theirs = _array(got), _array(expected)
    if not _is_rounded(got):
        return ours == theirs
    tolerance = max(TOLERANCES[_name(got.dtype)], TOLERANCES.get(_name(case.dtype), 0))
    if Relaxed.ROUNDING in case.relaxed:
        tolerance = max(10 * tolerance, 1e-7)
    elementwise = isinstance(case.entry, UnaryUfuncInfo | BinaryUfuncInfo) and not is_gradient
    scale = 1 if elementwise else np.abs(theirs).max(initial=1, where=np.isfinite(theirs))
    close = np.isclose(ours, theirs, tolerance, tolerance * scale, equal_nan=True)
    # Which parts of a complex number that is not finite are infinite, and which NaN, is left open.
    return close | ~(np.isfinite(ours) | np.isfinite(theirs)) if got.dtype.is_complex else close


def _compare_values(case, kind, position, got, expected):
    is_gradient = kind == "gradient"
    close = _agree(case, got, expected, is_gradient)
    # Where PyTorch's own rounding is the larger error, its answer in float64 decides.
    if not close.all() and _is_rounded(got) and (wide := case.widened().expected()):
        close |= _agree(case, got, wide[1 + is_gradient][position].to(expected.dtype), is_gradient)
    wrong = ~close
    assert not wrong.any(), (
        f"{kind} {position} is {_array(got)[wrong][:4]}, not {_array(expected)[wrong][:4]}, "
        f"at {np.argwhere(wrong)[:4].tolist()}"
    )


def compare(case, ours, theirs):
    """Of results and gradients: dtypes, shapes and values."""
    for kind, gotten, wanted in zip(("result", "gradient"), ours, theirs):
        assert len(gotten) == len(wanted), f"{len(gotten)} {kind}s, not {len(wanted)}"
        for position, (got, expected) in enumerate(zip(gotten, wanted)):
            if not isinstance(expected, torch.Tensor):
                assert got == expected or (got != got and expected != expected), f"{got}, not {expected}"
                continue
            types = [(_name(x.dtype), tuple(x.shape)) for x in (got, expected)]
            assert types[0] == types[1], f"{kind} {position} is {types[0]}, not {types[1]}"
            is_index = (kind, position) == ("result", 0 if case.entry.name == "argsort" else 1)
            if Relaxed.VALUES not in case.relaxed and not (is_index and Relaxed.INDICES in case.relaxed):
                _compare_values(case, kind, position, got, expected)


def _memory(x):
    return x.untyped_storage()._cdata if isinstance(x, torch.Tensor) else any_state(x).variable.storage


def _placement(x, arguments):
    """Which inputs a result aliases, and its strides where they matter."""
    aliased = [_memory(x) == _memory(y) for y in _tensors(arguments)]
    return aliased, [stride for stride, size in zip(x.stride(), x.shape) if size > 1]


def check(case: Case) -> bool:
    """Compare one sample, uncompiled. False if there is no answer to compare with."""
    if not (expected := case.expected()):
        return False
    their_inputs, *theirs = expected
    our_inputs = case.inputs(cg)
    ours = case.run(cg, our_inputs)
    compare(case, ours, theirs)
    for got, wanted in zip(_tensors(ours[0]), _tensors(theirs[0])):
        if wanted.numel() and Relaxed.ALIASING not in case.relaxed:
            got, wanted = _placement(got, our_inputs), _placement(wanted, their_inputs)
            assert got[0] == wanted[0], f"the result aliases inputs {got[0]}, not {wanted[0]}"
            assert got[1] == wanted[1] or Relaxed.STRIDES in case.relaxed, (
                f"strides {got[1]}, not {wanted[1]}"
            )
    if Relaxed.VALUES not in case.relaxed:  # such as running statistics
        for position, (got, wanted) in enumerate(zip(_tensors(our_inputs), _tensors(their_inputs))):
            assert _agree(case, got, wanted, False).all(), f"input {position} is left with other values"
    return True


def run_compiled(batch: list[Case], target: str):
    """The results and gradients of all the cases, from one module."""
    templates = [case.inputs(cg) for case in batch]

    def run_all(tensors):
        given = iter(tensors)
        arguments = _map(lambda x: next(given) if isinstance(x, cg.Tensor) else x, templates)
        return [case.run(cg, own) for case, own in zip(batch, arguments)]

    return cg.compile(run_all, target=target)(_tensors(templates))
