"""The targets: what IREE is told about each, and what our passes are."""

from functools import cache

from ..ir.errors import ArgumentError
from ..passes import target as machines
from .compiler import Backend
from .cpus import find_cpu

# IREE's default Vulkan target lacks 8- and 16-bit storage, and gives wrong values for them without a word.
_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "", features = "spirv:v1.6,cap:Shader", '
    "wgp = <compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
    "subgroup_size_choices = [32], max_workgroup_sizes = [128, 128, 64], "
    "max_thread_count_per_workgroup = 128, max_workgroup_memory_bytes = 16384, "
    "max_workgroup_counts = [65535, 65535, 65535]>>}>]>"
)


@cache
def backend(name: str) -> Backend:
    if name == "cpu":
        return find_cpu("host").backend._replace(denormals="as set")
    if name == "vulkan":
        return Backend(name, machines.VULKAN, _VULKAN, ())
    if name == "cuda":  # IREE refuses sm_90 and later, whose drivers accept this PTX
        return Backend(name, machines.GPU, '#hal.device.alias<"cuda">', ("--iree-cuda-target=sm_80",))
    raise ArgumentError(f"there is no target {name!r}", help='use "cpu", "vulkan" or "cuda"')
