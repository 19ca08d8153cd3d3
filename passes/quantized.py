"""How a quantized matrix is stored, which the call `quantized_product` shares with every kernel for it.

Each row is cut into groups of `GROUP` weights, and a weight is its code times its group's scale. `scales` has
a column for each group. `codes` is int8: a byte for each weight, or with 4 bits, one for each two. Then the
low halves of a group's bytes are its first weights, the high halves the others, and each half is signed.

    quantized_product(x, codes, scales, transposed=...) -> x @ matrix.T if transposed, else x @ matrix

x is a matrix of float32 or float64, as the result is. The scales may be narrower.
"""

from compiled_grad.ir.sizes import Shape

GROUP = 32
HALF = GROUP // 2


def is_packed(codes: Shape, scales: Shape) -> bool:
    """Whether the codes of these shapes have 4 bits."""
    return codes[-1] != scales[-1] * GROUP
