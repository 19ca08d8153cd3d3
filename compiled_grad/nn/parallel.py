"""Scripts import this name even when they run in one process. Using it is refused."""

from typing import Any

from ..distributed import init_process_group
from .module import Module


class DistributedDataParallel(Module):
    """Cannot be made, but `isinstance` may ask for it."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        init_process_group()
