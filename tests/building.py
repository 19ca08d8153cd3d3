"""Build a graph from a function of `Variable`s."""

from compiled_grad.ir.context import setting
from compiled_grad.ir.eager.storage import Storage
from compiled_grad.ir.eager.variable import Variable
from compiled_grad.ir.graph import Graph
from compiled_grad.ir.types import Type, dtype_of


def build(function, *arguments):
    """Each argument is a type or an example array. The function returns a list of values, or nothing."""
    graph = Graph()
    with setting(graph=graph, recording=False):
        types = [x if isinstance(x, Type) else Type(x.shape, dtype_of(x.dtype)) for x in arguments]
        variables = [Variable(Storage(graph.input(type), type, graph)) for type in types]
        graph.outputs = [value.data for value in function(*variables) or ()]
    return graph


def build_pure(function, *arguments):
    """For a function of values, which writes nothing."""
    return build(lambda *variables: function(*map(whole, variables)), *arguments)


def whole(variable):
    return variable.read(variable.whole)
