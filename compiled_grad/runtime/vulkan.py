"""What Vulkan devices differ in. IREE loads shaders and binds buffers without looking."""

import ctypes
import os
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

# For each of MLIR's types that a device may lack: the dtypes that use it, and IREE's names for its features.
_OPTIONAL_TYPES = {
    "i8": ("bool, int8 or uint8", ["shader_int8", "storage_buffer_8bit_access"]),
    "i16": ("a 16-bit dtype", ["shader_int16", "storage_buffer_16bit_access"]),
    "f16": ("float16", ["shader_float16"]),
    "f64": ("float64", ["shader_float64"]),
    "i64": ("int64 beside float64", ["shader_int64"]),
}
FEATURES = "vulkan.feature"  # their category in IREE's queries
_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION = 1 << 22 | 3 << 12  # 1.3: IREE takes the first device that has it
_APPLICATION_INFO, _INSTANCE_INFO, _PROPERTIES_2 = 0, 1, 1000059001  # the first field of each structure
_API_VERSION, _BUFFER_RANGE = 4, 85  # words into the last
_ALSO_PORTABLE, _PORTABILITY = 1, b"VK_KHR_portability_enumeration"  # or Apple's GPUs are not listed


def needs(types: Collection[str]) -> dict[str, str]:
    """The features that kernels of these types need, and what to say if a device lacks one."""
    return {
        feature: f"this program needs {dtypes}, and the vulkan device lacks the feature {feature}"
        for type, (dtypes, features) in _OPTIONAL_TYPES.items()
        for feature in features
        if type in types
    }


def too_large(size: object) -> str:
    return (
        f"this program has a tensor of {size} bytes, which is over the vulkan device's maxStorageBufferRange"
    )


@cache
def buffer_range() -> int:
    """`maxStorageBufferRange`, which IREE does not tell. Ask it once IREE has opened the device."""
    given = Path(os.environ.get("IREE_HAL_VULKAN_LIBVULKAN_PATH", ""))
    find = ctypes.CDLL(str(given if given.is_file() else given / _LOADER)).vkGetInstanceProcAddr
    find.restype, instance = ctypes.c_void_p, ctypes.c_void_p()

    def call(name: str, *arguments: Any) -> None:
        ctypes.CFUNCTYPE(None)(find(instance, name.encode()))(*arguments)

    application = (ctypes.c_uint32 * 12)(_APPLICATION_INFO, *[0] * 10, _VERSION)
    extensions, is_apple = (ctypes.c_char_p * 1)(_PORTABILITY), sys.platform == "darwin"
    fields = _INSTANCE_INFO, 0, _ALSO_PORTABLE * is_apple, ctypes.addressof(application), 0, 0, is_apple
    info = (ctypes.c_uint64 * 8)(*fields, ctypes.addressof(extensions))
    call("vkCreateInstance", info, None, ctypes.byref(instance))
    count, devices = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    call("vkEnumeratePhysicalDevices", instance, ctypes.byref(count), devices)
    properties = (ctypes.c_uint32 * 256)(_PROPERTIES_2)
    for device in devices[: count.value]:
        call("vkGetPhysicalDeviceProperties2", ctypes.c_void_p(device), properties)
        if properties[_API_VERSION] >= _VERSION:
            break
    call("vkDestroyInstance", instance, None)
    return int(properties[_BUFFER_RANGE])
