"""The targets: what IREE is told about each, and what our passes are."""

import re
from functools import cache

from ..ir.errors import ArgumentError, CompilerError, UnsupportedError
from ..ir.graph import Graph
from ..ir.types import bfloat16, float16, float32
from ..passes import target as machines
from ..passes.doubles import has_double_tensors
from ..passes.emit import shared_attention
from . import precision
from .compiler import Backend, describe_device, version
from .cpus import find_cpu

_SPIRV, _AMD = (x._replace(kernels=shared_attention.KERNELS) for x in (machines.VULKAN, machines.GPU))
_NVIDIA = _AMD._replace(tensor_cores=(float16, bfloat16))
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
        return Backend(name, _SPIRV, _VULKAN, ())
    if name == "cuda":  # IREE refuses sm_90 and later, whose drivers accept this PTX
        return Backend(name, _NVIDIA, '#hal.device.alias<"cuda">', ("--iree-cuda-target=sm_80",))
    problem = (
        f"only export has the target {name!r}" if is_for_export(name) else f"there is no target {name!r}"
    )
    raise ArgumentError(problem, help='use "cpu", "vulkan" or "cuda"; export also takes "hip" and "metal"')


def is_for_export(name: str) -> bool:
    """Whether only `export` has this target. The code for these has been compiled, and never run."""
    return isinstance(name, str) and bool(re.fullmatch(r"metal|hip(:gfx[0-9a-f]{3,4})?", name))


def export_backend(name: str) -> Backend:
    if not is_for_export(name):
        return backend(name)
    if name == "metal":  # as source, which the device compiles: Apple's own compiler needs a Mac
        flags = ("--iree-metal-compile-to-metallib=false",)
        return Backend(name, _SPIRV, '#hal.device.alias<"metal">', flags)
    chip = name.partition(":")[2] or "gfx942"
    config = Backend("hip", _AMD, '#hal.device.alias<"hip">', (f"--iree-rocm-target={chip}",), chip)
    try:
        describe_device(config.device, config.flags)
    except CompilerError:
        version()  # or the compiler is missing
        raise ArgumentError(
            f"IREE has no code for AMD's {chip}", help="rocminfo names a GPU's chip"
        ) from None
    return config


def with_precision(config: Backend, graph: Graph) -> Backend:
    """Round float32 operands if the user asks. Those of linear algebra and FFTs stay exact, as in PyTorch."""
    is_allowed = precision.allows_tf32() if config.machine.is_gpu else precision.allows_bfloat16()
    if not config.machine.tensor_cores or not is_allowed:
        return config
    calls = (x for x in graph.all_nodes() if x.op == "call" and not x.attrs["name"].startswith("attention"))
    if any(node.op == "contract" for call in calls for node in call.attrs["body"].all_nodes()):
        return config
    return config._replace(
        machine=config.machine._replace(tensor_cores=(*config.machine.tensor_cores, float32))
    )


def without_64_bits(config: Backend, graph: Graph) -> Backend:
    """The backend for a device that may lack 64-bit types. A graph with float64 tensors keeps them."""
    if config.name == "metal" and has_double_tensors(graph):
        raise UnsupportedError("this program has float64 tensors, which Metal lacks", help="use float32")
    return config._replace(machine=config.machine._replace(has_64_bits=has_double_tensors(graph)))
