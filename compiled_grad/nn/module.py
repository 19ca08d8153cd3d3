"""The base class of models."""

from __future__ import annotations

import builtins
import textwrap
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, Self, TypeVar

from ..core.names import attributes, is_pytorchs, kind_of, unknown_name
from ..core.quantized import Matrix, QuantizedWeight
from ..core.tensor import Tensor, read, tensor_of
from ..ir import types
from ..ir.errors import ArgumentError, ArgumentTypeError
from ..ops.creation import zeros
from ..ops.formats import CHANNELS_LAST_RANKS
from ..ops.sparse import SparseTensor
from .entries import entries
from .parameter import Buffer, Parameter, UninitializedBuffer, clear_gradient, is_lazy, replace_data
from .saving import IncompatibleKeys as IncompatibleKeys  # where pickles of the first release look
from .saving import Saveable

T = TypeVar("T")


class Module(Saveable):
    """A model or a part of one. Its parameters, buffers and submodules are ordinary attributes."""

    training = True
    _buffer_names: tuple[str, ...] = ()
    _unsaved_names: tuple[str, ...] = ()
    _quantized: tuple[str, ...] = ()  # the names of the matrices that `quantize` has replaced

    def __getattr__(self, name: str) -> Any:
        if (parametrization := self._parametrization(name)) is not None:
            return parametrization._attribute()
        if name in self._quantized:
            return self._quantized_weights()[name]
        raise unknown_name(type(self).__name__, name, attributes(self), like="a module")

    def _parametrization(self, name: str) -> Any:
        """What computes this attribute, if anything does: see `utils.parametrize`."""
        holder = vars(self).get("parametrizations")
        found = vars(holder).get(name) if isinstance(holder, Module) else None
        return found if hasattr(type(found), "_attribute") else None

    def _quantized_weights(self) -> dict[str, Tensor]:
        """The matrices that `quantize` has replaced. One that was assigned since is an ordinary attribute."""
        own, weights = vars(self), {}
        for name in (name for name in self._quantized if name not in own):
            codes, scales = read(own[f"{name}_codes"]), read(own[f"{name}_scales"]).with_step(None)
            columns = own[f"{name}_columns"].shape[1]
            weights[name] = QuantizedWeight.of(Matrix(codes, scales, columns, scales.dtype))
        return weights

    def __getstate__(self) -> Any:
        state = {name: item for name, item in vars(self).items() if name != "_compiled_forward"}
        return (state, own[1]) if isinstance(own := super().__getstate__(), tuple) else state  # with slots

    def __parts__(self) -> list[str]:
        """The attributes that this library reads without naming them, so that a compiled call guards them."""
        members = (name for name, item in vars(self).items() if isinstance(item, Module | Parameter))
        lists = "_buffer_names", "_unsaved_names", "_quantized", "_hooks"
        return [*members, *self._buffer_names, *lists, "training"]

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name, self)
        if old is self and (parametrization := self._parametrization(name)) is not None:
            return parametrization.right_inverse(value)  # type: ignore[no-any-return]
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise ArgumentTypeError(
                f"cannot assign a {type(value).__name__} to the parameter {name!r}",
                help="wrap it in nn.Parameter, or copy_() it into the parameter under no_grad",
            )
        if name in self._buffer_names and not isinstance(value, Tensor | SparseTensor | Module | None):
            raise ArgumentTypeError(f"cannot assign a {type(value).__name__} to the buffer {name!r}")
        if name in self._quantized and isinstance(value, Parameter):
            delattr(self, name)
        elif old is None and isinstance(value, Parameter | Module):
            del vars(self)[name]  # it is listed from now, not from when its placeholder was set
        if isinstance(value, Buffer):
            self._mark(name, True, value.persistent)
        elif isinstance(value, UninitializedBuffer):
            self._mark(name, True, name not in self._unsaved_names)
        elif name in self._buffer_names and isinstance(value, Parameter | Module):
            self._mark(name, False)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._quantized:
            self._quantized = tuple(other for other in self._quantized if other != name)
            for part in ("codes", "scales", "columns"):
                delattr(self, f"{name}_{part}")
            vars(self).pop(name, None)
            return
        super().__delattr__(name)
        if name in self._buffer_names:
            self._mark(name, False)

    def _mark(self, name: str, is_buffer: bool, persistent: bool = True) -> None:
        def with_name(names: tuple[str, ...], included: bool) -> tuple[str, ...]:
            others = tuple(other for other in names if other != name)
            return (*others, name) if included else others

        self._buffer_names = with_name(self._buffer_names, is_buffer)
        self._unsaved_names = with_name(self._unsaved_names, not persistent)

    def _register(self, name: str, member: Any, kind: builtins.type) -> None:
        if not name or "." in name or hasattr(type(self), name):
            raise ArgumentError(
                f"{name!r} cannot be the name of a {kind.__name__} in a {type(self).__name__}"
            )
        if member is not None and not isinstance(member, kind):
            help = f"convert it with {'from_torch' if kind is Module else 'as_tensor'}()"
            raise ArgumentTypeError(
                f"{name!r} must be a {kind.__name__} or None, not a {kind_of(member)}",
                help=help if is_pytorchs(member) else "",
            )
        setattr(self, name, member)

    def register_buffer(
        self, name: str, tensor: Tensor | SparseTensor | None, persistent: bool = True
    ) -> None:
        """Set a tensor that moves with the module, and if `persistent`, is saved with it."""
        self._register(name, tensor, SparseTensor if isinstance(tensor, SparseTensor) else Tensor)
        self._mark(name, True, persistent)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set a parameter, or None, under a name that is computed."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Set a submodule under a name that is computed."""
        self._register(name, module, Module)

    register_module = add_module

    def _own_modules(self) -> dict[str, Module]:
        return {name: item for name, item in vars(self).items() if isinstance(item, Module)}

    def _own_parameters(self) -> dict[str, Parameter]:
        named = vars(self).items()
        return {name: x for name, x in named if isinstance(x, Parameter) and name not in self._buffer_names}

    def _own_buffers(self) -> dict[str, Tensor]:
        return {name: x for name, x in self._buffers_and_placeholders().items() if isinstance(x, Tensor)}

    def _sparse_buffers(self, only_saved: bool = True) -> dict[str, SparseTensor]:
        names = (x for x in self._buffer_names if not (only_saved and x in self._unsaved_names))
        return {name: x for name in names if isinstance(x := vars(self).get(name), SparseTensor)}

    def _saved_tensors(self) -> dict[str, Tensor]:
        buffers = {name: x for name, x in self._own_buffers().items() if name not in self._unsaved_names}
        return self._own_parameters() | buffers

    def _buffers_and_placeholders(self) -> dict[str, Tensor | None]:
        return {name: item for name, item in vars(self).items() if name in self._buffer_names}

    def _put_parameter(self, name: str, tensor: Any) -> None:
        """Meta-learning puts computed tensors here, which must keep their history and still be listed."""
        is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, Parameter)
        self.register_parameter(name, tensor_of(tensor._state, Parameter) if is_plain else tensor)  # type: ignore[arg-type]

    def _put_buffer(self, name: str, tensor: Tensor | None) -> None:
        self.register_buffer(name, tensor, name not in self._unsaved_names)

    def _drop_buffer(self, name: str) -> None:
        """As in PyTorch, one that is put back is as persistent as it was."""
        unsaved = self._unsaved_names
        delattr(self, name)
        self._unsaved_names = unsaved

    _modules = entries(_own_modules, add_module)
    _parameters = entries(_own_parameters, _put_parameter)
    _buffers = entries(_buffers_and_placeholders, _put_buffer, _drop_buffer)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The direct submodules, each with its name."""
        return _distinct(iter(self._own_modules().items()))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all that it holds, each with its dotted path."""
        seen, stack = set(), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                yield path, module
                stack += reversed(
                    [(_join(path, name), child) for name, child in module._own_modules().items()]
                )

    def _named_tensors(
        self, own: Callable[[Module], Mapping[str, Any]], prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
        modules = modules if recurse else iter([(prefix, self)])
        named = ((_join(path, name), item) for path, module in modules for name, item in own(module).items())
        return _distinct(named) if remove_duplicate else named

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, each with its dotted path."""
        return self._named_tensors(Module._own_parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """The buffers, each with its dotted path."""
        return self._named_tensors(Module._own_buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """The direct submodules, each once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all that it holds, each once."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, in the order in which they were set. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The tensors that are state, but no parameters."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path."""
        return _look_up(target, dict(self.named_modules(remove_duplicate=False)))

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, one must be there already."""
        path, _, name = target.rpartition(".")
        if strict or hasattr(self.get_submodule(path), name):
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return _look_up(target, dict(self.named_parameters(remove_duplicate=False)))

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        return _look_up(target, dict(self.named_buffers(remove_duplicate=False)))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module in this one, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` in every module in this one. Dropout and batch norm read it."""
        if not isinstance(mode, bool):
            raise ArgumentError(f"the training mode must be True or False, not a {type(mode).__name__}")
        if mode != self.training:
            self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `.grad` to None, or fill it with zeros."""
        for parameter in self.parameters():
            clear_gradient(parameter, set_to_none)

    def to(self, *where: Any, memory_format: Any = None, **keywords: Any) -> Self:
        """Each tensor stays the same object, so ties hold and an optimizer still finds it."""
        wanted = zeros(0).to(*where, **keywords).dtype
        if not wanted.part.is_floating_point:
            raise ArgumentTypeError("a module can be converted only to a floating-point or complex dtype")

        def convert(tensor: Tensor) -> Any:
            converts = wanted.is_complex if tensor.is_complex() else tensor.dtype.is_floating_point
            if not converts:  # it moves, and keeps its dtype
                return tensor.to(zeros(0, device=tensor.device).to(*where, **keywords).device)
            fits = CHANNELS_LAST_RANKS.get(memory_format, tensor.ndim) == tensor.ndim
            return tensor.to(*where, memory_format=memory_format if fits else None, **keywords)

        self._apply(convert)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Models override this, under PyTorch's name, to convert tensors that they do not list."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        for tensor in (*self.parameters(recurse=False), *self.buffers(recurse=False)):
            data = zeros(0, dtype=tensor.dtype, device=tensor.device) if is_lazy(tensor) else tensor.data
            replace_data(tensor, fn(data))
        for name, sparse in self._sparse_buffers(only_saved=False).items():
            setattr(self, name, sparse._map(fn))
        return self

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Give the parameters and buffers new memory on a device, which holds zeros."""
        return self._apply(lambda tensor: tensor.new_empty(tensor.shape, device=device), recurse)

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU."""
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        """Move the parameters and buffers to the GPU."""
        return self.to("cuda" if device is None else device)

    def type(self, dst_type: Any) -> Self:
        """Convert the floating-point parameters and buffers to a dtype, or to that of a tensor type."""
        return self.to(zeros(0).type(dst_type).dtype)

    def half(self) -> Self:
        """Convert the floating-point parameters and buffers to float16."""
        return self.to(types.float16)

    def bfloat16(self) -> Self:
        """Convert the floating-point parameters and buffers to bfloat16."""
        return self.to(types.bfloat16)

    def float(self) -> Self:
        """Convert the floating-point parameters and buffers to float32."""
        return self.to(types.float32)

    def double(self) -> Self:
        """Convert the floating-point parameters and buffers to float64."""
        return self.to(types.float64)

    def compile(self, **options: Any) -> None:
        """From now on, calling this module runs `forward` compiled. Copies of it start uncompiled."""
        self._compiled_forward = import_module("...", __name__).compile(self.forward, **options)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The options that `repr` shows after the class's name."""
        return ""

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines() + self._child_reprs()
        if len(lines) < 2 and not self._modules:
            return f"{self._get_name()}({''.join(lines)})"
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{self._get_name()}(\n{body}\n)"


def _distinct(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, item in named:
        if id(item) not in seen:
            seen.add(id(item))
            yield name, item


def _look_up(path: str, members: dict[str, T]) -> T:
    if path not in members:
        raise unknown_name("this module", path, members)
    return members[path]


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
