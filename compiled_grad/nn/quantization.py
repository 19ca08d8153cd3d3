"""Store a model's matrices in 8 or 4 bits."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from ..core.options import require_one_of
from ..core.tensor import Tensor
from ..ir.context import context
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..ir.types import Array, DType
from ..ops.creation import tensor
from ..ops.promotion import working
from ..passes.quantized import GROUP, HALF
from .module import Module
from .modules.linear import Linear
from .modules.normalization import LayerNorm, RMSNorm
from .parameter import Parameter, is_lazy

M = TypeVar("M", bound=Module)
_NAMES = "weight", "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"
_CHUNK = 1 << 18  # weights that are encoded at once, and so stay in the cache


def quantize(model: M, bits: int = 8) -> M:
    """Store the matrices of linear layers and embeddings in 8 or 4 bits, in place, and return the model.

    They are no parameters afterwards, but gradients pass through them. If some linear layers are frozen, as
    under LoRA, only frozen matrices are quantized.
    """
    require_one_of("bits", bits, (8, 4))
    if not isinstance(model, Module):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ArgumentTypeError(
            f"quantize needs an nn.Module, not a {kind}", help="from_torch imports PyTorch's"
        )
    if context.trace:
        raise ProgramError("a model cannot be quantized inside a traced function", help="do that before")
    places = _places(model)
    if not places:
        raise ArgumentError(f"this {type(model).__name__} has no matrix that is left to quantize")
    # All are encoded first, so that a refusal changes nothing. A tied matrix stays tied.
    weights = {id(weight): (path, weight) for path, _, _, weight in places}
    encoded = {key: _encoded(path, weight, bits) for key, (path, weight) in weights.items()}
    for _, module, name, weight in places:
        delattr(module, name)
        codes, scales = encoded[id(weight)]
        module.register_buffer(f"{name}_codes", codes)
        module.register_buffer(f"{name}_scales", scales)
        # The codes are padded to whole groups, so only this shape tells a checkpoint of 60 columns from 40.
        module.register_buffer(f"{name}_columns", codes.new_empty(0, weight.shape[1]))
        module._quantized = (*module._quantized, name)
    return model


def _places(model: Module) -> list[tuple[str, Module, str, Parameter]]:
    """Each matrix with its path, its module and its name there. It is taken under all its names, or none."""
    linears = (module for module in model.modules() if isinstance(module, Linear))
    has_frozen = any(not getattr(vars(x).get("weight"), "requires_grad", True) for x in linears)
    places = [
        (f"{path}.{name}".lstrip("."), module, name, weight)
        for path, module in model.named_modules()
        for name, weight in module._own_parameters().items()
        if not is_lazy(weight) and weight.ndim == 2 and weight.numel() > 0
        if weight.dtype.is_floating_point and not (has_frozen and weight.requires_grad)
    ]
    chosen = {id(weight) for _, _, name, weight in places if name in _NAMES}
    chosen -= {id(weight) for _, module, name, weight in places if _needs_floats(module, name)}
    return [place for place in places if id(place[-1]) in chosen]


def _needs_floats(module: Module, name: str) -> bool:
    writes_its_weight = vars(module).get("max_norm") is not None
    is_an_item = name not in _NAMES and hasattr(type(module), "__getitem__")  # as of a `ParameterList`
    return isinstance(module, LayerNorm | RMSNorm) or writes_its_weight or is_an_item


def _encoded(path: str, weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Its codes and its scales."""
    rows, columns = weight.shape
    chunks = []
    for chunk in weight.detach().split(max(1, _CHUNK // columns)):
        values = chunk.to(working(weight.dtype), copy=True).numpy(force=True)
        if not np.isfinite(values).all():
            raise ArgumentError(f"`{path}` cannot be quantized: it holds NaN or infinity")
        chunks.append(_encode(np.pad(values, ((0, 0), (0, -columns % GROUP))), bits, weight.dtype))
    codes, scales = (np.concatenate(parts).reshape(rows, -1) for parts in zip(*chunks))
    return tensor(codes, device=weight.device), tensor(scales, weight.dtype, device=weight.device)


def _encode(values: Array, bits: int, dtype: DType) -> tuple[Array, Array]:
    """A group's largest weight gets the lowest code, which has no opposite. The scale's sign sees to that."""
    groups, lowest = values.reshape(-1, GROUP), -(1 << bits - 1)
    largest = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1)
    exact = largest / lowest
    stored = exact.astype(dtype.numpy)
    # A subnormal scale has few digits, and one that was rounded down would clip the large weights.
    is_short = abs(stored) < abs(exact)
    stored[is_short] = np.nextafter(stored, np.copysign(np.inf, exact).astype(stored.dtype))[is_short]
    scales = stored.astype(values.dtype)
    codes = np.rint(groups / np.where(scales == 0, 1, scales)).clip(lowest, ~lowest).astype(np.int8)
    return (codes if bits == 8 else codes[:, :HALF] & 15 | codes[:, HALF:] << 4), scales


@contextlib.contextmanager
def dequantized(model: Module) -> Iterator[None]:
    """Within the block, its quantized matrices are frozen parameters again."""
    parameters: dict[int, Parameter] = {}
    with contextlib.ExitStack() as undo:
        for module in (module for module in model.modules() if module._quantized):
            own = vars(module)
            undo.callback(_restore, module, dict(own))
            for name, weight in module._quantized_weights().items():
                parameter = parameters.setdefault(id(own[f"{name}_codes"]), Parameter(weight.clone(), False))
                setattr(module, name, parameter)
        yield


def _restore(module: Module, attributes: dict[str, object]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
