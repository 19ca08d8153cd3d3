"""Scripts import these names even when they run in one process. Starting several is refused."""

from typing import Any, NoReturn

from .devices import never
from .ir.errors import UnsupportedError

is_available = is_initialized = never


def init_process_group(*args: Any, **keywords: Any) -> NoReturn:
    raise UnsupportedError("training in several processes is not supported")


destroy_process_group = init_process_group
