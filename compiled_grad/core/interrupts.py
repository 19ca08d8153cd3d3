"""Hold Ctrl-C back while tensors change, so that it never leaves them half updated."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps this in enum lookups that cost 20 µs a call
from typing import Any


class HeldInterrupts:
    """A block in which Ctrl-C waits, to be raised at its end."""

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._pending: Any = None
        self._handler = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._hold)
        except ValueError:  # not the main thread, which alone is interrupted
            self._handler = None

    def _hold(self, *signal_and_frame: Any) -> None:
        self._pending = signal_and_frame

    def __exit__(self, *error: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pending:
                self._handler(*self._pending)
