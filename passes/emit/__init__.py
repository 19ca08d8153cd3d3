"""From a list of kernels to MLIR in IREE's stream dialect.

At that level buffers are plain memory and dispatches run in the order given, so IREE adds no copy and
moves no read past a write. Kernels are loops of our own, which go straight to LLVM or SPIR-V.
"""

from .module import EmittedModule, emit

__all__ = ["EmittedModule", "emit"]
