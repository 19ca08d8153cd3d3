"""The error for a name that does not exist."""

import difflib
from collections.abc import Iterable

from .ir.errors import UnknownNameError


def unknown_name(owner: str, name: str, known: Iterable[str]) -> AttributeError:
    if name.startswith("_"):  # Python and NumPy probe for these all the time
        return AttributeError(f"{owner} has no attribute {name!r}")
    nearest = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], n=3)
    help = f"the nearest that there is: {', '.join(nearest)}" if nearest else ""
    return UnknownNameError(f"{owner} has no attribute {name!r}", help=help)
