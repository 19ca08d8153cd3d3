"""Why there is no gradient, told from a value's trail."""

from ..core.state import State, receiver
from ..core.tensor import Tensor, any_state
from ..ir.context import here, setting
from ..ir.eager.trail import Kind, Trail
from ..ir.errors import Place, ProgramError, render
from ..passes.autodiff.backward import influences


class Report(str):
    """Text that shows as itself at the prompt."""

    def __repr__(self) -> str:
        return str(self)


def _trail(state: State) -> Trail:
    with setting(recording=True):
        return state.read().trail


def _places(trail: Trail) -> list[Place]:
    return [(note.location, note.label) for note in trail]


def no_history(
    state: State,
    message: str = "this tensor does not require grad: nothing that it was computed from has a history",
) -> ProgramError:
    trail = _trail(state)
    if any(note.kind == Kind.CUT for note in trail):
        help = "a gradient cannot pass the lines that cut it; compute the result without them"
    else:
        help = "check that the model's output reaches this value, or make a source with requires_grad=True"
    return ProgramError(message, *_places(trail), (here(), "a gradient is asked for here"), help=help)


def _cut_path(loss: State, source: State) -> tuple[str, list[Place], str]:
    step = source.history()
    if step is None:
        return (
            "the tensor does not require grad",
            _places(_trail(source)),
            "call requires_grad_() before using it",
        )
    made: list[Place] = [(step.location, "the tensor was made here")]
    cuts = tuple(note for note in _trail(loss) if note.kind == Kind.CUT and note.leaves & step.leaves)
    if cuts:
        return (
            "the path from the tensor to the output is cut",
            made + _places(cuts),
            "a gradient cannot pass these lines",
        )
    sources = () if loss.history() else tuple(note for note in _trail(loss) if note.kind != Kind.CUT)
    return (
        "the output was not computed from the tensor",
        made + _places(sources),
        "check that it is used at all",
    )


def unreached(output: State, source: State) -> ProgramError:
    why, places, _ = _cut_path(output, source)
    return ProgramError(
        f"one of the differentiated tensors appears to not have been used in the graph: {why}",
        *places,
        (here(), "a gradient is asked for here"),
        help="pass allow_unused=True if that is intended",
    )


def why_no_grad(loss: Tensor, param: Tensor) -> Report:
    """Say where the path from `param` to `loss` is cut."""
    end, start = any_state(loss).history(), any_state(param).history()
    if end and start and receiver(start) in influences(end):
        return Report("a gradient does reach the tensor from the output")
    return Report(render(*_cut_path(any_state(loss), any_state(param))))
