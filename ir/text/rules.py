"""The rules about storage that types cannot state. Traced graphs keep them by construction."""

from collections import Counter

from ..alias import overlaps_itself
from ..effects import written_inputs, written_operands
from ..errors import ProgramError
from ..graph import Node
from .limits import MAX_VIEW_DEPTH


def check_node(node: Node) -> None:
    if node.op == "view" and len(node.view_chain()[1]) > MAX_VIEW_DEPTH:
        raise ProgramError(f"views of views nest at most {MAX_VIEW_DEPTH} deep")
    if node.op == "iterate" and written_inputs(node.attrs["body"]):
        raise ProgramError("the body of `iterate` cannot write to its inputs", help="use `store`, or `loop`")
    targets = written_operands(node)
    for target in targets:
        _check_writable(target)
    if node.primitive.effect == "writes in body":
        _check_apart(node, targets)


def check_tensors(*nodes: Node) -> None:
    """Refuse a whole loop as an operand. Only version 1 can give one a name."""
    if any(node.kind == "region" for node in nodes):
        raise ProgramError("the result of `iterate` is not a tensor", help="take one from it with `carried`")


def _check_writable(target: Node) -> None:
    while target.op == "view":
        target, layout = target.as_composed_view()  # one row of a broadcast is writable, though all is not
        if overlaps_itself(layout):
            raise ProgramError(
                "cannot write through a view whose elements overlap", help="write to a `copy` of it"
            )


def _check_apart(region: Node, targets: list[Node]) -> None:
    """Refuse operands that share a written storage: a body assumes that its inputs do not alias."""
    storages = {operand: operand.view_chain()[0] for operand in region.args}
    uses = Counter(storages.values())
    if len(storages) < len(region.args) or any(uses[storages[target]] > 1 for target in targets):
        raise ProgramError(
            f"two operands of `{region.op}` share their storage",
            help="pass it once, and take the views inside the body",
        )
