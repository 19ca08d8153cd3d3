"""The dynamic sizes of a library's functions, which a caller passes as bare numbers."""

from collections.abc import Iterator

from ...ir.graph import Graph, Node
from ...ir.sizes import Size, Symbolic, product, quotients, symbol, symbols, terms
from ...passes.emit.module import MAX_ELEMENTS
from ..bundle import Bundle, Limit, ModuleFunction, ports


def size_names(function: ModuleFunction, bundle: Bundle) -> list[str]:
    """In the order that the arguments first have them. A backward takes those of its forward."""
    forward = next((x for x in bundle.functions if x.name == function.forward), function)
    sizes = (size for _, type in ports(forward)[0] for size in type.shape)
    return list(dict.fromkeys(str(name) for size in sizes for name in symbols([size])))


def safe_limits(function: ModuleFunction, kernels: Graph) -> Iterator[Limit]:
    """With these, no size is negative and none overflows, whatever numbers were passed."""
    needs = f"`{function.name}` needs"
    types = dict.fromkeys(node.type for node in _buffers(kernels) if isinstance(node.type.size, Symbolic))
    sizes = [*(type.size for type in types), *(limit.size for limit in function.limits)]
    sizes += [part for quotient in quotients(sizes) for part in (quotient.dividend, quotient.divisor)]
    # A product of two numbers that are within the limit fits in 64 bits.
    prefixes = (names[: end + 1] for size in sizes for names, _ in terms(size) for end in range(len(names)))
    large: list[Size] = [*(product(map(symbol, names)) for names in prefixes), *(x.size for x in types)]
    for size in dict.fromkeys(large):
        yield Limit(MAX_ELEMENTS - size, "slt", f"{needs} at most {MAX_ELEMENTS:,} elements in a tensor")
    for size in dict.fromkeys(size for type in types for size in type.shape if isinstance(size, Symbolic)):
        yield Limit(size, "slt", f"{needs} `{size}` not to be negative")


def _buffers(graph: Graph) -> Iterator[Node]:
    for node in graph.inputs + graph.nodes:
        yield from _buffers(node.attrs["body"]) if node.op == "loop" else [node]
