"""The operands and attributes of each primitive, read off the parameters of its type rule."""

from functools import cache
from inspect import Parameter, signature
from typing import NamedTuple

from ..graph import PRIMITIVES


class Signature(NamedTuple):
    """What the text of a node may hold."""

    operands: int
    variadic: bool  # whether more may follow, which the type rule counts
    attributes: tuple[str, ...]
    required: tuple[str, ...]
    is_open: bool  # whether it takes any other attribute too


@cache
def signature_of(op: str) -> Signature:
    parameters = signature(PRIMITIVES[op].infer).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    attributes = [parameter for parameter in parameters if parameter.kind is Parameter.KEYWORD_ONLY]
    return Signature(
        kinds.count(Parameter.POSITIONAL_OR_KEYWORD),
        Parameter.VAR_POSITIONAL in kinds,
        tuple(attribute.name for attribute in attributes),
        tuple(attribute.name for attribute in attributes if attribute.default is Parameter.empty),
        Parameter.VAR_KEYWORD in kinds,
    )
