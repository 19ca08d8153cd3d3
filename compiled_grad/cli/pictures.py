"""A graph as a picture, by Graphviz."""

import os
import shutil
import subprocess
from pathlib import Path

import typer

from ..files.atomic import write_whole
from ..ir.context import printable
from ..ir.effects import written_operands
from ..ir.errors import ProgramError
from ..ir.graph import Graph, Node
from ..ir.printer import format_index

_STYLES = {"input": "fillcolor=lightblue", "view": 'style="dashed"', "write": "fillcolor=orange"}
_CHANGES, _SHARES = "dir=back, color=orange, penwidth=2", "style=dashed"


def draw(graph: Graph, path: Path) -> None:
    kind, data = path.suffix[1:], _dot(graph).encode()
    if kind not in ("dot", "svg", "png", "pdf"):
        raise typer.BadParameter("name a .dot, .svg, .png or .pdf file", param_hint="--picture")
    if kind != "dot":
        if not shutil.which("dot"):
            raise ProgramError(
                f"drawing a .{kind} file needs Graphviz", help="install it, or write a .dot file"
            )
        done = subprocess.run(["dot", f"-T{kind}"], input=data, capture_output=True)
        if done.returncode:
            raise ProgramError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()}")
        data = done.stdout
    write_whole(path, data)


def _dot(graph: Graph) -> str:
    """Views are dashed, as are the edges along which storage is shared. A write points at what it changes."""
    names = {node: f"n{number}" for number, node in enumerate(graph.inputs + graph.nodes)}
    lines = ["digraph {", 'node [shape=box, style=filled, fillcolor=white, fontname="sans-serif"]']
    for node, name in names.items():
        lines.append(f"{name} [label={_label(node)} {_STYLES.get(node.op, '')}]")
        changed = written_operands(node)
        for arg in node.args:
            style = _CHANGES if arg in changed else _SHARES if node.op == "view" else ""
            lines.append(f"{names[arg]} -> {name} [{style}]")
    for target, value in graph.updates.items():
        lines.append(f"{names[value]} -> {names[target]} [color=orange, penwidth=2, constraint=false]")
    for number, node in enumerate(graph.outputs):
        lines += [f'r{number} [label="result {number}", fillcolor=palegreen]', f"{names[node]} -> r{number}"]
    return "\n".join([*lines, "}", ""])


def _label(node: Node) -> str:
    index = format_index(node.attrs["layout"], node.args[0].type.shape) if node.op == "view" else None
    lines = [
        printable(f"{node.op} {index or node.attrs.get('name', '')}".strip()),
        *([] if node.is_effect else [str(node.type)]),
    ]
    lines.append(f"{printable(os.path.basename(node.location.file))}:{node.location.line}")
    escaped = (line.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'
