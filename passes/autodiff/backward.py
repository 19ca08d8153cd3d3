"""Walk a history backwards. Like any op, the derivative rules either add nodes or are evaluated."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from compiled_grad.ir.context import Location, context, here, setting
from compiled_grad.ir.eager.history import Guard, Leaf, OutputStep, Step, ViewStep, WriteStep
from compiled_grad.ir.eager.trail import Kind, note
from compiled_grad.ir.eager.value import Value, full
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.errors import ProgramError
from compiled_grad.ir.layout import contiguous
from compiled_grad.ir.primitives.control import check
from compiled_grad.ir.primitives.elementwise import eq, where
from compiled_grad.ir.primitives.memory import gather, indexed_shape, iota
from compiled_grad.ir.primitives.reductions import amax
from compiled_grad.ir.sizes import product
from compiled_grad.ir.types import int64

from .anomalies import Monitor
from .cotangent import Cotangent, Piece

Seeds = Sequence[tuple[Step, Value]]  # where a backward starts, with the cotangents there
Plan = dict[Step, list[bool]]  # the steps to visit, latest first, and which parents of each are wanted


class Anchor(Step):
    """Gives a gradient a history that depends on `target`, if only with derivative zero."""

    __slots__ = ("target",)

    def __init__(self, gradient: Value, target: Step) -> None:
        super().__init__("gradient", (gradient.step,), gradient.type)
        self.target = target
        self.leaves |= target.leaves

    def vjp(self, gradient: Value, wanted: Sequence[bool]) -> Sequence[Value]:
        return (gradient,)


def unanchored(gradient: Value) -> Value:
    """The gradient without its `Anchor`, which `backpropagate` adds even if it depends on nothing."""
    return gradient.with_step(gradient.step and gradient.step.parents[0])


def upstream(roots: Iterable[Step]) -> list[Step]:
    """The roots and every step behind them, earliest first."""
    found: set[Step] = set()
    stack = list(roots)
    while stack:
        step = stack.pop()
        if step not in found:
            found.add(step)
            stack += filter(None, step.parents)
    return sorted(found, key=attrgetter("time"))


def influences(result: Step) -> set[Step]:
    """As `upstream`, but of a step with several results it follows only what this one is computed from."""
    found: set[Step] = set()
    stack = [result]
    while stack:
        if (step := stack.pop()) not in found:
            found.add(step)
            stack += filter(None, step.sources_of_result() if isinstance(step, OutputStep) else step.parents)
    return found


class Ancestry:
    """What some results are computed from, if only within a step that has several of them."""

    def __init__(self, results: Iterable[Step | None]) -> None:
        self._results = list(filter(None, results))
        self._steps = {step for result in self._results for step in influences(result) if step is not result}

    def __contains__(self, source: Step | None) -> bool:
        if source in self._steps or not isinstance(source, OutputStep) or not (joint := source.parents[0]):
            return source in self._steps
        outputs = (x for x in (*self._results, *self._steps) if isinstance(x, OutputStep))
        siblings = (joint.inner_result(x.position) for x in outputs if x.parents[0] is joint)
        inner = joint.inner_result(source.position)
        return bool(inner) and inner in Ancestry(siblings)


def plan(
    roots: Iterable[Step],
    targets: Collection[Step] | None,
    observed: Callable[[Step], bool] = lambda step: False,
) -> Plan:
    """The steps between the roots and the targets; without targets, whatever is observed or runs code."""
    steps: Plan = {}
    for step in upstream(roots):
        wanted = list(map(steps.__contains__, step.parents))
        if any(wanted):
            steps[step] = wanted
            continue
        if targets is None and step.runs_user_code():
            wanted = [parent is not None for parent in step.parents]
        end = step.target if isinstance(step, Anchor) else step
        if any(wanted) or (end in targets if targets is not None else observed(end) or step.hooks):
            steps[step] = wanted
    return dict(reversed(steps.items()))


def backpropagate(
    seeds: Seeds,
    targets: Collection[Step] | None = None,
    observed: Callable[[Step], bool] = lambda step: False,
    retain: bool = False,
    create_graph: bool = False,
) -> dict[Step, Value]:
    """The gradients of the targets and of the observed steps, except those that no gradient reaches."""
    call = here()
    steps = plan((step for step, _ in seeds), targets, observed)
    for step, wanted in steps.items():
        if (step.released_at or step.guards) and (not is_released(step, wanted) or _is_reached(step, seeds)):
            _require_saved(step, wanted, call)
    cotangents = _Cotangents()
    gradients: dict[Step, Value] = {}
    anchored: list[Step] = []
    monitor = Monitor(seed for _, seed in seeds) if context.anomalies and not context.transposing else None
    with setting(recording=create_graph, location=None, in_backward=True):
        for step, seed in seeds:
            cotangents[step].add(seed)
        for step, wanted in steps.items():
            if step not in cotangents:
                continue
            context.location = step.location
            cotangent = cotangents.pop(step)
            if step.hooks and not context.transposing:  # they are for gradients, not for tangents
                cotangent = _run_hooks(step, cotangent)
            if step in (targets or ()) or observed(step):
                gradients[step] = cotangent.total()
                if monitor and not any(wanted):
                    monitor.summed([gradients[step]])
            if isinstance(step, Anchor):
                anchored.append(step.target)
            if any(wanted):
                _pass_on(step, cotangent, wanted, cotangents, monitor)
                if not retain:
                    step.release(call)
            elif isinstance(cotangent, Cotangent):
                cotangent.finish()
        context.location = call
        for step in anchored:
            if step not in gradients and (step in targets if targets is not None else isinstance(step, Leaf)):
                gradients[step] = full(0, step.type.dtype, step.type.shape)
        trail = () if create_graph else note(Kind.CUT, "this gradient was made without create_graph=True", -1)
        return {
            step: Value(g.storage, g.layout, Anchor(g, step) if create_graph else None, trail)
            for step, g in gradients.items()
        }


def pushforward(roots: Sequence[Step], tangents: Mapping[Step, Value]) -> list[Value | None]:
    """The roots' tangents. A backward is linear, so its own backward, at zero, is the derivative itself."""
    leaves = [Leaf(root.type) for root in roots]
    zeros = [full(0, leaf.type.dtype, leaf.type.shape).with_step(leaf) for leaf in leaves]
    with setting(transposing=True):
        gradients = backpropagate(list(zip(roots, zeros)), tangents.keys(), retain=True, create_graph=True)
    seeds = [(step, tangents[end]) for end, x in gradients.items() if (step := unanchored(x).step)]
    found = backpropagate(seeds, set(leaves), retain=True, create_graph=context.recording)
    return [unanchored(found[leaf]) if leaf in found else None for leaf in leaves]


class _Cotangents(dict[Step, Any]):
    """Each step's cotangent so far, which starts as zero."""

    def __missing__(self, step: Step) -> Cotangent:
        cotangent = self[step] = Cotangent(step.type)
        return cotangent


def _run_hooks(step: Step, cotangent: Cotangent) -> Cotangent:
    gradient = cotangent.total()
    with setting(location=None):
        for hook in list(step.hooks or ()):
            gradient = hook(gradient)
    result = Cotangent(step.type)
    result.add(gradient)
    return result


def _pass_on(
    step: Step, cotangent: Any, wanted: list[bool], cotangents: _Cotangents, monitor: Monitor | None
) -> None:
    parents: Sequence[Any] = step.parents
    if isinstance(step, ViewStep):
        if step.saved:
            cotangents[parents[0]].add_piece(Piece(cotangent.total(), step.layout, list(step.saved.values())))
        else:
            cotangent.pour_into(cotangents[parents[0]], step.layout)
    elif isinstance(step, OutputStep):
        parts, part = cotangents.setdefault(parents[0], {}), cotangent.total()
        parts[step.position] = parts[step.position] + part if step.position in parts else part
    elif isinstance(step, WriteStep):
        _undo_write(step, cotangent, wanted, cotangents)
    else:
        gradient = cotangent if isinstance(cotangent, dict) else cotangent.total()
        found = monitor.vjp(step, gradient, wanted) if monitor else step.vjp(gradient, wanted)
        for parent, want, part in zip(parents, wanted, found):
            if want and part is not None:
                cotangents[parent].add(part.sum_to(parent.type.shape))


def _undo_write(step: WriteStep, cotangent: Cotangent, wanted: list[bool], cotangents: _Cotangents) -> None:
    """The written region's cotangent goes to the value, and the rest, in the same buffer, to the base."""
    base, source = (parent if want else None for parent, want in zip(step.parents, wanted))
    indices = list(step.saved.values())
    if source:
        part = cotangent.total().view(step.layout)
        if indices:
            part = gather(part, *indices)
            part = part if step.accumulate else _only_last_writes(part, step, indices)
        cotangents[source].add(part.sum_to(source.type.shape))
        del part  # or the write below would keep a copy for it
    if base:
        if not step.accumulate:
            cotangent.variable().write(step.layout, full(0, step.type.dtype), indices)
        if base in cotangents:
            cotangents[base].pour_into(cotangent, contiguous(step.type.shape))
        cotangents[base] = cotangent


def _only_last_writes(part: Value, step: WriteStep, indices: list[Value]) -> Value:
    indexed = step.layout.shape[: len(indices)]
    shape = indexed_shape(indexed, [index.shape for index in indices])
    if product(shape) == 1:
        return part
    place = iota(size=product(shape)).reshape(shape)
    winners = Variable.holding(full(0, int64, indexed))
    winners.store(winners.whole, place, indices)
    won = eq(gather(winners.read(winners.whole), *indices), place)
    return where(won.reshape(shape + (1,) * (len(part.shape) - len(shape))), part, 0)


def is_released(step: Step, wanted: Sequence[bool]) -> bool:
    return step.released_at is not None and any(step.saved[name] is None for name in step.needs(wanted))


def second_backward(step: Step, released_at: Location, call: Location) -> ProgramError:
    return ProgramError(
        "trying to backward through the graph a second time, but its saved values were released",
        (step.location, "saved here"),
        (released_at, "released by this backward"),
        (call, "needed again here"),
        help="pass retain_graph=True to the first backward, or detach() what is carried between steps",
    )


def _is_reached(step: Step, seeds: Seeds) -> bool:
    """Whether a gradient gets to the step. None does if it lies only behind other results of a call."""
    behind = (x for root, _ in seeds for x in influences(root))
    return any(x is step or (isinstance(x, OutputStep) and x.parents[0] is step) for x in behind)


def _require_saved(step: Step, wanted: list[bool], call: Location) -> None:
    if step.released_at and is_released(step, wanted):
        raise second_backward(step, step.released_at, call)
    for name in step.needs(wanted) if step.guards else ():
        if step.guards and name in step.guards:
            require_intact(step.guards[name], call)


def require_intact(guard: Guard, call: Location) -> None:
    message = "a value that backward needs was overwritten by an inplace operation"
    fix = 'write to a clone(), or let it be kept: on_overwrite="preserve" is the default'
    for writer, hit in guard.writes:
        places = [(guard.saved_at, "saved here"), (writer, "overwritten here"), (call, "needed here")]
        if hit is None:
            raise ProgramError(message, *places, help=fix)
        intact = ~amax(hit, axes=tuple(range(len(hit.shape)))).reshape(())
        spans = tuple((*location, label) for location, label in places)
        check(intact, full(0, int64), kind="runtime", message=message, help=fix, places=spans)
