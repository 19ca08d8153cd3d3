"""`vmap`: trace the function for one example, and run that graph on the whole batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..control.traced import Body
from ..control.transform import TransformTrace
from ..core import tree
from ..core.tensor import Tensor, any_state, read, tensor_of, wrap
from ..core.weak import Weak, weak_of
from ..ir.context import context, setting
from ..ir.eager.value import Value
from ..ir.errors import ArgumentError, ProgramError, RangeError
from ..ir.primitives.memory import iota
from ..ops.joining import cat


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Map `func` over an axis of its arguments. An axis of None shares a tensor between the examples.

    `randomness` says whether the examples draw the "same" numbers or "different" ones. With a `chunk_size`,
    at most that many examples are in memory at once.
    """
    require_randomness(randomness)
    if chunk_size is not None and chunk_size < 1:
        raise ArgumentError(f"chunk_size must be None or positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **keywords: Any) -> Any:
        leaves, structure = tree.flatten(args)
        dims = tuple(in_dims) if isinstance(in_dims, list) else in_dims
        axes = [_input_axis(x, axis) for x, axis in zip(leaves, _for_each_leaf(dims, structure, "in_dims"))]
        sizes = list(dict.fromkeys(x.shape[axis] for x, axis in zip(leaves, axes) if axis is not None))
        if len(sizes) != 1:
            raise ArgumentError(f"vmap needs tensors to map over, all of one size, and got the sizes {sizes}")

        def on_leaves(*leaves: Any) -> Any:
            return func(*tree.unflatten(structure, leaves), **keywords)

        if chunk_size is None or chunk_size >= sizes[0]:
            return _map(on_leaves, leaves, axes, sizes[0], out_dims, randomness)
        return _map_in_chunks(on_leaves, leaves, axes, sizes[0], out_dims, randomness, chunk_size)

    return mapped


def require_randomness(randomness: str) -> None:
    if randomness not in ("error", "same", "different"):
        raise ArgumentError(f'randomness must be "error", "same" or "different", not {randomness!r}')


def _map(
    func: Callable[..., Any],
    args: Sequence[Any],
    axes: Sequence[int | None],
    size: int,
    out_dims: Any,
    randomness: str,
) -> Any:
    trace = TransformTrace(Body("vmap", size))
    numbers = wrap(iota(size=size)) if randomness == "different" else None
    with trace.inside():
        number = None if numbers is None else tensor_of(trace.example(numbers, 0))

        def example() -> Value:
            if number is None:
                raise ProgramError(
                    "a function under vmap draws random numbers",
                    help='say what the examples draw: pass randomness="same" or "different" to vmap',
                )
            return read(number)

        examples = [x if a is None else _example(trace, x, a) for x, a in zip(args, axes)]
        with setting(examples=context.examples if randomness == "same" else (*context.examples, example)):
            leaves, structure = tree.flatten(func(*examples))
        out_axes = _for_each_leaf(out_dims, structure, "out_dims")
        for leaf, axis in zip(leaves, out_axes):
            _require_output(leaf, axis, trace.body)
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    for i, batch in zip(tensors, trace.returned(list(tensors.values()))):
        axis = out_axes[i]
        leaves[i] = batch[0] if axis is None else batch.movedim(0, axis) if axis else batch
    return tree.unflatten(structure, leaves)


def _example(trace: TransformTrace, batch: Tensor, axis: int) -> Tensor:
    state = trace.example(batch, axis)
    if not isinstance(batch, Weak):
        return tensor_of(state)
    return weak_of(state, None if batch.exact is None else _example(trace, batch.exact, axis))


def _map_in_chunks(
    func: Callable[..., Any],
    args: Sequence[Any],
    axes: Sequence[int | None],
    size: int,
    out_dims: Any,
    randomness: str,
    chunk_size: int,
) -> Any:
    if randomness == "same":
        raise ArgumentError('chunks draw different numbers, so chunk_size excludes randomness="same"')
    chunks = []
    for start in range(0, size, chunk_size):
        length = min(chunk_size, size - start)
        parts = [x if axis is None else x.narrow(axis, start, length) for x, axis in zip(args, axes)]
        leaves, structure = tree.flatten(_map(func, parts, axes, length, out_dims, randomness))
        chunks.append(leaves)
    out_axes = _for_each_leaf(out_dims, structure, "out_dims")
    joined = (parts[0] if axis is None else cat(parts, axis) for parts, axis in zip(zip(*chunks), out_axes))
    return tree.unflatten(structure, joined)


def _for_each_leaf(dims: Any, structure: tree.Structure, name: str) -> list[int | None]:
    """`dims` is nested like the values, but may give one axis for a whole container."""
    if dims is None or isinstance(dims, int):
        return (
            [dims] if structure is None else [x for c in structure[2] for x in _for_each_leaf(dims, c, name)]
        )
    _, keys, children = structure or (None, None, [None])
    if isinstance(dims, dict) and keys is not None and set(dims) == set(keys):
        dims = [dims[key] for key in keys]
    elif not isinstance(dims, tuple | list) or keys is not None or len(dims) != len(children):
        raise ArgumentError(f"{name} must be an integer, None, or nested like the values, and has {dims!r}")
    return [axis for part, child in zip(dims, children) for axis in _for_each_leaf(part, child, name)]


def _input_axis(leaf: Any, axis: int | None) -> int | None:
    if axis is None:
        return None
    if not isinstance(leaf, Tensor):
        raise ArgumentError(f"vmap cannot map over a {type(leaf).__name__}", help="give it None in in_dims")
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ArgumentError(f"in_dims has {axis} for a tensor of shape {tuple(leaf.shape)}")
    return axis % leaf.ndim


def _require_output(leaf: Any, axis: int | None, body: Body) -> None:
    if not isinstance(leaf, Tensor):
        if axis is not None:
            raise ArgumentError(f"a function under vmap must return tensors, not a {type(leaf).__name__}")
    elif axis is None:
        if body.current(any_state(leaf).read().data) in body.varying():
            raise ArgumentError("out_dims has None for a result that differs between the examples")
    elif not -leaf.ndim - 1 <= axis <= leaf.ndim:
        raise RangeError(f"out_dims has {axis} for a batch of results of shape {tuple(leaf.shape)}")
