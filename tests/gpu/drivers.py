"""Build what stands in for a GPU's driver, and what makes a Vulkan device seem a lesser one."""

import ctypes
import os
import subprocess
from pathlib import Path

FAULT = "PTX fault:"
HERE = Path(__file__).parent


def _build(source, library):
    flags = "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", *flags, HERE / source, "-o", library], check=True)
    return library


def _in_front(name, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))


def load_cuda(folder):
    """Returns the environment in which this process, and those that it starts, have one GPU.

    As in many containers, there is no `libcuda.so`.
    """
    ctypes.CDLL(_build("libcuda.c", Path(folder, "libcuda.so.1")))
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": HERE.parent}
    return {"STAND_IN_GPUS": "1"} | {name: _in_front(name, path) for name, path in paths.items()}


def lesser_vulkan(folder):
    """The environment of a process whose device has no 64-bit types, and binds at most 64 KiB."""
    _build("libvulkan.c", Path(folder, "libvulkan.so.1"))
    real = Path(os.environ.get("IREE_HAL_VULKAN_LIBVULKAN_PATH", ""), "libvulkan.so.1")
    return os.environ | {"REAL_LOADER": str(real), "IREE_HAL_VULKAN_LIBVULKAN_PATH": str(folder)}
