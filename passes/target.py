"""What the passes need to know about the machine."""

from collections.abc import Callable
from typing import NamedTuple

from compiled_grad.ir.graph import Node
from compiled_grad.ir.types import DType


class CustomKernel(NamedTuple):
    """A target's own code for the calls of one name."""

    name: str
    accepts: Callable[[Node], bool]  # by the call's attributes and its operands' types
    emit: Callable[..., tuple[int, int]]  # see `emit/custom.py`
    # For each result, how many partial sums the kernel leaves of it. Several lie along a new first axis.
    parts: Callable[[Node], tuple[int, ...]] | None = None
    # For a backward: whether its body would be faster, if that could share values with the forward's.
    is_marginal: Callable[[Node], bool] | None = None
    works_in: tuple[int, ...] = ()  # the results that need memory even if nobody reads them


class Limits(NamedTuple):
    """The most that one kernel may take. These are IREE's on a CPU."""

    buffers: int = 32
    constants: int = 64  # of 32 bits
    workgroups: int = 32  # a word has a bit for each
    threads: int = 1  # in a workgroup
    workgroup_bytes: int = 0  # of the memory that they share


class Target(NamedTuple):
    """A kind of machine: its vectors, arithmetic and limits, and the large ops that it has kernels for."""

    vector_bytes: int  # 0 on a GPU, where a thread computes on scalars
    vector_registers: int = 16
    fast_math: bool = False  # whether the driver treats floats as real numbers, and divides roughly
    has_fma: bool = True  # whether one instruction multiplies and adds
    converts_halves: bool = True  # whether one converts between float32 and float16
    has_64_bits: bool = True  # if not, an int64 is a pair of int32, and the host computes what is float64
    limits: Limits = Limits()
    shares_launches: bool = False  # whether its driver runs even independent kernels one after another
    # The operands whose products have instructions of their own. Float32 is rounded, to TF32 or to bfloat16.
    tensor_cores: tuple[DType, ...] = ()
    has_amx: bool = False  # if not, a CPU's are AVX-512's dot products
    kernels: tuple[CustomKernel, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.vector_bytes == 0

    @property
    def has_cheap_masks(self) -> bool:
        """Without AVX-512, a masked store costs ten plain ones, and narrow types are loaded lane by lane."""
        return self.vector_bytes == 64

    def kernel_for(self, call: Node) -> CustomKernel | None:
        """The first that accepts it. None ever sees an operand without elements."""
        if any(arg.type.size == 0 for arg in call.args):
            return None
        return next((x for x in self.kernels if x.name == call.attrs["name"] and x.accepts(call)), None)

    def working_results(self, node: Node) -> tuple[int, ...]:
        kernel = self.kernel_for(node) if node.op == "call" else None
        return kernel.works_in if kernel else ()

    def lanes(self, dtype: DType) -> int:
        """Elements in a vector. Narrow types are computed at least 32 bits wide."""
        return max(1, self.vector_bytes // max(4, dtype.itemsize))


AVX512, AVX2, NEON, SSE = (
    Target(64, 32),
    Target(32),
    Target(16, 32),
    Target(16, has_fma=False, converts_halves=False),
)
# IREE's drivers for CUDA, HIP and Metal take 16 buffers. The rest is what each device promises.
GPU = Target(0, limits=Limits(16, 64, 2**31 - 1, 128, 48 << 10), shares_launches=True)
VULKAN = Target(0, fast_math=True, limits=Limits(16, 32, 65535, 128, 16 << 10))
