"""The functions behind PyTorch's recurrent layers. Ours make them loops, where its own would be unrolled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..core.tensor import Tensor
from ..nn.modules.rnn import GRU, LSTM, RNN, RNNBase
from ..nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def _run(kind: type[RNNBase], nonlinearity: str, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Packed input comes with its sizes, and without `batch_first`."""
    sizes = args[0] if isinstance(args[2], Sequence) else None
    hx, weights, bias, layers, dropout, training, bidirectional, *batch_first = args[sizes is not None :]
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bias]
    has_projection = len(weights) > len(names) * layers * (1 + bidirectional)
    states = [hx] if isinstance(hx, Tensor) else hx
    layer = object.__new__(kind)
    vars(layer).update(
        input_size=weights[0].shape[1],
        hidden_size=states[-1].shape[-1],
        proj_size=states[0].shape[-1] * has_projection,
        num_layers=layers,
        dropout=dropout,
        training=training,
        bidirectional=bidirectional,
        batch_first=any(batch_first),
        nonlinearity=nonlinearity,
    )
    names += ["weight_hr"] * has_projection
    paths = (name + suffix for i in range(layers) for suffix in layer._suffixes(i) for name in names)
    vars(layer).update(zip(paths, weights))
    output, state = layer.forward(input if sizes is None else PackedSequence(input, sizes), hx)
    return output if sizes is None else output.data, *([state] if isinstance(state, Tensor) else state)


def _padded(data: Tensor, sizes: Tensor, batch_first: bool, padding: float, length: int) -> Any:
    return pad_packed_sequence(PackedSequence(data, sizes), batch_first, padding, length)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: lambda *args: tuple(pack_padded_sequence(*args))[:2],
    torch._pad_packed_sequence: _padded,
    torch.lstm: partial(_run, LSTM, ""),
    torch.gru: partial(_run, GRU, ""),
    torch.rnn_tanh: partial(_run, RNN, "tanh"),
    torch.rnn_relu: partial(_run, RNN, "relu"),
}
