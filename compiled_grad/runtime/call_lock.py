"""One call at a time in an IREE context, and none while the interpreter shuts down.

Python ends a daemon thread by unwinding its stack, and if IREE's bindings are on it they abort the process.
"""

import atexit
import threading
import weakref
from typing import Any

from ..ir.locks import new_lock

_SHUTDOWN = 1  # seconds; a thread that outlives them is still wanted, by another exit handler
_is_exiting = False


class CallLock:
    """The lock of one IREE context."""

    def __init__(self) -> None:
        self.lock = new_lock()
        _all.add(self)

    def invoke(self, context: Any, *arguments: Any) -> None:
        """The caller holds `lock`."""
        if _is_exiting:
            self.stall_at_exit()
        context.invoke(*arguments)

    def stall_at_exit(self) -> None:
        """Call this, holding `lock`, before anything in IREE that releases the GIL."""
        if _is_exiting and threading.current_thread().daemon:
            threading.Condition(self.lock).wait(_SHUTDOWN)


_all: weakref.WeakSet[CallLock] = weakref.WeakSet()


@atexit.register
def _wait_for_running_calls() -> None:
    global _is_exiting
    _is_exiting = True
    for calls in list(_all):
        with calls.lock:
            pass
