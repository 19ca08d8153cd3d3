"""Build what stands in for a GPU's driver, and what stands between IREE and Vulkan's."""

import ctypes
import os
import subprocess
from pathlib import Path

FAULT = "PTX fault:"
HERE = Path(__file__).parent
_LOADER_FOLDER = "IREE_HAL_VULKAN_LIBVULKAN_PATH"


def _build(source, library, *options):
    flags = "-O1", "-shared", "-fPIC", *options
    subprocess.run(["cc", *flags, HERE / source, "-o", library], check=True)
    return library


def _in_front(name, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))


def load_cuda(folder):
    """Returns the environment in which this process, and those that it starts, have one GPU.

    As in many containers, there is no `libcuda.so`.
    """
    ctypes.CDLL(_build("libcuda.c", Path(folder, "libcuda.so.1"), "-Wl,-soname,libcuda.so.1"))
    paths = {"LD_LIBRARY_PATH": folder, "PYTHONPATH": HERE.parent}
    return {"STAND_IN_GPUS": "1"} | {name: _in_front(name, path) for name, path in paths.items()}


def _wrap_vulkan(source, folder):
    real = Path(os.environ.get(_LOADER_FOLDER, ""), "libvulkan.so.1")
    ctypes.CDLL(str(real))  # or it raises
    _build(source, Path(folder, real.name), f'-DREAL_LOADER="{real}"', "-pthread")
    return {_LOADER_FOLDER: str(folder)}


def quiet_vulkan(folder):
    """The variables with which an idle lavapipe leaves the cores to others. None without a loader or `cc`."""
    try:
        return _wrap_vulkan("quiet_vulkan.c", folder)
    except OSError:
        return {}


def lesser_vulkan(folder):
    """The environment of a process whose device has no 64-bit types, and binds at most 64 KiB."""
    return os.environ | _wrap_vulkan("lesser_vulkan.c", folder)
