"""Recurrent layers. Each is a `scan` over time, so compiling one costs the same for any length."""

from collections.abc import Callable, Sequence
from typing import Any

from ...control import scan
from ...core.options import require_one_of, require_probability
from ...core.tensor import Tensor
from ...ir.errors import ArgumentError, ProgramError
from ...ir.types import DType
from ...ops.joining import cat, stack
from .. import functional as F
from ..utils.rnn import PackedSequence, step_sizes
from .layer import Layer, new_parameter, reset_uniformly

State = Sequence[Any]  # the hidden state, and for an LSTM the cell state


class _Recurrent(Layer):
    """What recurrent cells and layers share."""

    _printed = "input_size hidden_size"
    _gates: int
    _has_cell_state = False
    input_size: int
    hidden_size: int
    proj_size = 0

    def _advance(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        """The next state, given what the input and the hidden state add to each gate."""
        raise NotImplementedError

    def _add_weights(self, suffix: str, inputs: int, bias: bool, device: Any, dtype: DType | None) -> None:
        rows = self._gates * self.hidden_size
        shapes = {"weight_ih": [rows, inputs], "weight_hh": [rows, self.proj_size or self.hidden_size]}
        shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
        shapes |= {"weight_hr": [self.proj_size, self.hidden_size]} if self.proj_size else {}
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, new_parameter(shape, device, dtype))

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        reset_uniformly(self.hidden_size, *self.parameters())

    def _linear(self, name: str) -> Callable[[Tensor], Tensor]:
        """The weights are taken once for all steps, since a parametrization may compute them."""
        weight, bias = getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None)
        return lambda x: F.linear(x, weight, bias)

    def _stepper(self, suffix: str) -> Callable[[Tensor, State], State]:
        recur, project = self._linear(f"hh{suffix}"), self.proj_size and self._linear(f"hr{suffix}")

        def step(from_input: Tensor, state: State) -> State:
            hidden, *rest = self._advance(from_input, recur(state[0]), state)
            return [project(hidden) if project else hidden, *rest]

        return step

    def _first_state(self, hx: Any, input: Tensor, leading: tuple[int, ...]) -> State:
        shapes = [(*leading, self.proj_size or self.hidden_size)]
        if self._has_cell_state:
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            return [input.new_zeros(shape) for shape in shapes]
        state = [hx] if isinstance(hx, Tensor) else list(hx)
        if (given := [tuple(part.shape) for part in state]) != shapes:
            raise ProgramError(
                f"an input of shape {tuple(input.shape)} needs a state of {shapes}, not {given}"
            )
        return state

    def _as_given(self, state: State) -> Any:
        return tuple(state) if self._has_cell_state else state[0]

    def _require_rank(self, input: Tensor, unbatched: int) -> None:
        if input.ndim - unbatched not in (0, 1):
            raise ArgumentError(
                f"{type(self).__name__} needs {unbatched} or {unbatched + 1} dimensions, "
                f"and the shape is {tuple(input.shape)}"
            )


class _Elman(_Recurrent):
    """The step of `RNN` and `RNNCell`."""

    _gates = 1
    nonlinearity: str

    def _advance(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        total = from_input + from_hidden
        return [total.tanh() if self.nonlinearity == "tanh" else total.relu()]


class _LongShortTerm(_Recurrent):
    """The step of `LSTM` and `LSTMCell`."""

    _gates, _has_cell_state = 4, True

    def _advance(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * cell.tanh(), cell]


class _Gated(_Recurrent):
    """The step of `GRU` and `GRUCell`."""

    _gates = 3

    def _advance(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        candidate = (x[2] + reset * h[2]).tanh()
        return [candidate + keep * (state[0] - candidate)]


class RNNCellBase(_Recurrent):
    """One step of a recurrence."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self._add_weights("", input_size, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The state after one step."""
        self._require_rank(input, 1)
        state = self._first_state(hx, input, input.shape[:-1])
        return self._as_given(self._stepper("")(self._linear("ih")(input), state))


class RNNBase(_Recurrent):
    """Layers of a recurrence, each over a whole sequence in one direction or in both."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        require_probability("dropout", dropout)
        if min(hidden_size, num_layers) < 1:
            raise ArgumentError(f"hidden_size {hidden_size} and num_layers {num_layers} must be positive")
        if proj_size and not (self._has_cell_state and 0 < proj_size < hidden_size):
            raise ArgumentError(f"proj_size {proj_size} needs an LSTM with a larger hidden_size")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            inputs = (proj_size or hidden_size) * (1 + bidirectional) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, inputs, bias, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Does nothing: only cuDNN needs it."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at each step, and each layer's final state."""
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx)
        self._require_rank(input, 2)
        time_axis = int(self.batch_first and input.ndim == 3)
        x = input.transpose(0, time_axis)
        if x.shape[0] == 0:
            raise ProgramError(f"an input of shape {tuple(input.shape)} has no time steps")
        x, state = self._run(x, self._first_states(hx, input, x.shape[1:-1]), None)
        return x.transpose(0, time_axis), self._as_given(state)

    def _forward_packed(self, input: PackedSequence, hx: Any) -> tuple[Any, Any]:
        sizes = step_sizes(input).tolist()
        state = _reordered(self._first_states(hx, input.data, (sizes[0],)), input.sorted_indices)
        data, state = self._run(input.data, state, sizes)
        return input._replace(data=data), self._as_given(_reordered(state, input.unsorted_indices))

    def _first_states(self, hx: Any, input: Tensor, batch: tuple[int, ...]) -> State:
        return self._first_state(hx, input, (self.num_layers * (1 + self.bidirectional), *batch))

    def _run(self, x: Tensor, first: State, sizes: list[int] | None) -> tuple[Tensor, State]:
        last: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training and layer > 0), []
            for suffix in self._suffixes(layer):
                output, state = self._scan(x, [part[len(last)] for part in first], suffix, sizes)
                outputs.append(output)
                last.append(state)
            x = cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, [stack(parts) for parts in zip(*last)]

    def _scan(self, x: Tensor, state: State, suffix: str, sizes: list[int] | None) -> tuple[Tensor, State]:
        """If x is packed, `sizes` says how many sequences are under way at each step."""
        from_input = self._linear(f"ih{suffix}")(x)  # one product for all steps
        move, reverse = self._stepper(suffix), suffix.endswith("reverse")

        def advance(state: State, step: Tensor) -> tuple[State, Tensor]:
            moved = move(step, state)
            # Autocast may narrow a step's result, and a loop's carry must keep its dtype.
            return [new.to(old.dtype) for new, old in zip(moved, state)], moved[0]

        if not sizes:
            state, outputs = scan(advance, list(state), from_input, reverse=reverse)
            return outputs, state
        direction, outputs = -1 if reverse else 1, []
        for step in from_input.split(sizes)[::direction]:
            moved, output = advance([part[: len(step)] for part in state], step)
            state = [cat([new, old[len(step) :]]) for new, old in zip(moved, state)]
            outputs.append(output)
        return cat(outputs[::direction]), state


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else [part[:, order] for part in state]


class RNNCell(_Elman, RNNCellBase):
    """One step of an `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *args: Any,
        **keywords: Any,
    ) -> None:
        require_one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, *args, **keywords)
        self.nonlinearity = nonlinearity


class LSTMCell(_LongShortTerm, RNNCellBase):
    """One step of an `LSTM`."""


class GRUCell(_Gated, RNNCellBase):
    """One step of a `GRU`."""


class RNN(_Elman, RNNBase):
    """An Elman network, with tanh or ReLU."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **keywords: Any,
    ) -> None:
        require_one_of("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, *args, **keywords)
        self.nonlinearity = nonlinearity


class LSTM(_LongShortTerm, RNNBase):
    """A long short-term memory. Its state is a pair: the hidden state and the cell state."""


class GRU(_Gated, RNNBase):
    """A gated recurrent unit."""
