"""Graphs as text: the halves of a gradient, and the stages of the pipeline."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import typer

from ..ir.context import printable
from ..ir.graph import Graph
from ..ir.layout import Layout
from ..ir.printer import format_index
from ..ir.types import Type
from ..ir.verifier import verify
from ..passes import pipeline
from ..passes.autodiff.split import Pair
from ..passes.declare import Pass
from ..passes.emit import emit
from ..passes.target import Target
from ..runtime.targets import backend


class NamedPair(NamedTuple):
    """A forward and its backward, with names for what they take and return."""

    halves: Pair
    inputs: Sequence[str]
    results: Sequence[str]
    cotangents: Sequence[str]
    gradients: Sequence[str]


def describe_region(name: str, base: Type, layout: Layout) -> str:
    if layout.unexpand().covers(base.size):
        return f"all of {name}"
    index = format_index(layout.canonical(), base.shape)
    return f"{index} of {name}" if index else f"{layout.unexpand().size} elements of {name}"


def _comment(text: str) -> str:
    return f"# {printable(text)}\n"


def format_pair(pair: NamedPair) -> str:
    """Two texts, each of which parses, with a blank line between them."""
    forward, backward, saved, borrowed, guards = pair.halves
    passed = [f"saved{number}" for number in range(len(saved))]
    lent = [pair.inputs[position] for position in borrowed]
    gradients = (f"grad_{name}" for name in pair.gradients)
    lines = [
        _comment(f"forward({', '.join(pair.inputs)}) -> ({', '.join([*pair.results, *passed])})"),
        f"{forward}\n",
        _comment(f"backward({', '.join([*passed, *lent, *pair.cotangents])}) -> ({', '.join(gradients)})"),
    ]
    for position, layout, (file, line) in sorted(guards, key=lambda guard: (guard.location, guard.input)):
        region = describe_region(pair.inputs[position], forward.inputs[position].type, layout)
        lines.append(
            _comment(f"guard: {region} is as the forward saw it, for {os.path.basename(file)}:{line}")
        )
    return "".join([*dict.fromkeys(lines), str(backward)])


def format_stages(graph: Graph, names: Sequence[str], target: str, mlir: bool, every: bool) -> str:
    config = backend(target)
    stages = list(_named(graph, names, config.machine) if names else pipeline.stages(graph, config.machine))
    last = emit(stages[-1][1], config.machine, config.device).text if mlir else None
    if not every:
        return last or str(stages[-1][1])
    texts = [f"{_comment(f'after {name}')}{stage}" for name, stage in stages]
    return "\n".join([*texts, f"// after emit\n{last}"] if last else texts)


def _named(graph: Graph, names: Sequence[str], machine: Target) -> Iterator[tuple[str, Graph]]:
    passes = {step.name: step for step in pipeline.passes(machine)}
    if unknown := [name for name in names if name not in passes]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(passes)}", param_hint="--pass")

    def run(step: Pass, graph: Graph) -> Graph:
        for form in step.needs:
            graph = run(passes[form.made_by], graph) if form.violation(graph) else graph
        verify(graph := step(graph), step.name, step.leaves)
        return graph

    for name in names:
        yield name, (graph := run(passes[name], graph))
