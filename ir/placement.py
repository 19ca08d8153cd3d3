"""Which device an op's result is on.

A storage's device is a label. The runtime moves the contents to a device's buffer when compiled code first
uses them there, and back when the host reads them, so no value depends on the label.
"""

import warnings
from collections.abc import Iterable
from functools import cache

from .context import context, here
from .errors import ProgramError, render

HOST = "cpu"


def common_device(devices: Iterable[str]) -> str:
    """Tensors on the host go with any device, as numbers do."""
    found = sorted(set(devices) - {HOST})
    if len(found) > 1:
        raise ProgramError(
            f"expected all tensors to be on the same device, and found {' and '.join(found)}",
            help="move them to one with to()",
        )
    return found[0] if found else HOST


def result_device(op: str, devices: Iterable[str]) -> str:
    """The device of the result of an op that has an operand elsewhere than on the host."""
    device = common_device(devices)
    if context.graph is None and op != "copy":  # a copy is how tensors change devices
        warn_of_host_copies(device)
    return device


@cache
def warn_of_host_copies(device: str) -> None:
    message = f"uncompiled ops copy tensors from {device} to the host, and run there"
    help = "put them in a function under compile(); this warning is shown once"
    warnings.warn_explicit(render(message, [(here(), "")], help), UserWarning, *here())
