"""The rules about storage that types cannot state. Traced graphs keep them by construction."""

from collections import Counter

from ..alias import overlaps_itself
from ..errors import ProgramError
from ..graph import Graph, Node
from ..layout import compose
from .limits import MAX_VIEW_DEPTH


def check_effects(node: Node) -> None:
    if node.op == "carried":
        _check_carried(node)
    else:
        check_tensors(*node.args)
    if node.op == "view" and len(_chain(node)) > MAX_VIEW_DEPTH + 1:
        raise ProgramError(f"views of views nest at most {MAX_VIEW_DEPTH} deep")
    if node.op == "iterate" and not _written(node.attrs["body"]).isdisjoint(node.attrs["body"].inputs):
        raise ProgramError("the body of `iterate` cannot write to its inputs", help="use `store`, or `loop`")
    targets = _targets(node)
    for target in targets:
        _check_writable(target)
    if node.op in ("loop", "kernel"):
        _check_apart(node, targets)


def check_tensors(*nodes: Node) -> None:
    if any(node.op == "iterate" for node in nodes):
        raise ProgramError("the result of `iterate` is not a tensor", help="take one from it with `carried`")


def _check_carried(node: Node) -> None:
    (loop,), position = node.args, node.attrs["position"]
    if loop.op != "iterate":
        raise ProgramError(f"`carried` needs the result of `iterate`, and got that of `{loop.op}`")
    if not 0 <= position < len(loop.args):
        raise ProgramError(f"the loop has no operand at position {position}")
    if node.type != loop.args[position].type:
        raise ProgramError(f"the loop carries {loop.args[position].type} there, not {node.type}")


def _check_writable(target: Node) -> None:
    while target.op == "view":
        target, layout = target.as_view()
        # One row of a broadcast is writable, though the broadcast is not.
        while target.op == "view" and (composed := compose(layout, target.attrs["layout"])):
            target, layout = target.args[0], composed
        if overlaps_itself(layout):
            raise ProgramError(
                "cannot write through a view whose elements overlap", help="write to a `copy` of it"
            )


def _check_apart(region: Node, targets: list[Node]) -> None:
    """A body takes its inputs for separate storages."""
    uses = Counter(_chain(operand)[-1] for operand in region.args)
    if len(set(region.args)) < len(region.args) or any(uses[_chain(target)[-1]] > 1 for target in targets):
        raise ProgramError(
            f"two operands of `{region.op}` share their storage",
            help="pass it once, and take the views inside the body",
        )


def _targets(node: Node) -> list[Node]:
    """The operands that the node changes."""
    if node.op in ("loop", "kernel"):
        body = node.attrs["body"]
        changed = _written(body) | body.updates.keys()
        return [operand for operand, inner in zip(node.args, body.inputs) if inner in changed]
    return [node.args[0]] if node.op == "write" else []


def _written(graph: Graph) -> set[Node]:
    return {_chain(target)[-1] for node in graph.nodes for target in _targets(node)}


def _chain(node: Node) -> list[Node]:
    """The node, its base, and so on to their storage."""
    chain = [node]
    while chain[-1].op == "view":
        chain.append(chain[-1].args[0])
    return chain
