"""The targets: what IREE is told about each, and what our passes are."""

from functools import cache

from ..ir.errors import ArgumentError
from ..ir.graph import Graph
from ..passes import target as machines
from ..passes.doubles import has_double_tensors
from .compiler import Backend
from .cpus import find_cpu

# IREE's default Vulkan target lacks 8- and 16-bit storage, and gives wrong values for them without a word.
# For a version after 1.3, it writes SPIR-V whose header does not fit its body.
_LIMITS = machines.VULKAN.limits
_VULKAN = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    '{iree_codegen.target_info = #iree_gpu.target<arch = "", features = "spirv:v1.3,cap:Shader", '
    "wgp = <compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = none, "
    f"subgroup_size_choices = [32], max_workgroup_sizes = [{_LIMITS.threads}, 1, 1], "
    f"max_thread_count_per_workgroup = {_LIMITS.threads}, "
    f"max_workgroup_memory_bytes = {_LIMITS.workgroup_bytes}, "
    f"max_workgroup_counts = [{_LIMITS.workgroups}, 1, 1]>>}}>]>"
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


def without_64_bits(config: Backend, graph: Graph) -> Backend:
    """For a device that may lack them. A graph with float64 tensors needs them all the same."""
    return config._replace(machine=config.machine._replace(has_64_bits=has_double_tensors(graph)))
