"""How the user's names and messages are written in C."""

import re
from collections.abc import Iterable, Sequence

from ...ir.errors import ArgumentError
from .library import library_name, misnamed, runtime_file, spell


def _words(file: str) -> set[str]:
    return set(re.sub(r"(?m)^#.*", "", runtime_file(file)).split())


_KEYWORDS, _LIBC = _words("keywords.txt"), _words("libc.txt")
_OUR_OWN = re.findall(r"\$\{name\}_(\w+)|\$\{NAME\}_(\w+)", runtime_file("library.h"))


def c_library_name(name: str) -> str:
    """It names a type, a header, and the first word of each function."""
    spelled = library_name(name)
    if _is_keyword(spelled) or spelled in _LIBC:
        raise misnamed(name, "C has another use for that name")
    if spelled.lower().partition("_")[0] == "cg":
        raise misnamed(name, "the library's own names begin with `cg`")
    return spelled


def function_names(library: str, names: Iterable[str]) -> list[str]:
    owners = {f"{library}_{x}" if x else f"{library.upper()}_{y}": "the library itself" for x, y in _OUR_OWN}
    found = []
    for name in names:
        spelled = f"{library}_{spell(name)}"
        if owner := owners.get(spelled, "C" if _is_keyword(spelled) or spelled in _LIBC else None):
            raise ArgumentError(
                f"`{name}` would be `{spelled}` in C, and {owner} has that name",
                help="export the function under another name",
            )
        owners[spelled] = f"`{name}`"
        found.append(spelled)
    return found


def parameter_names(names: Sequence[str]) -> list[str]:
    """No caller depends on these, so one that is taken just gets a `_`."""
    found: list[str] = []
    for name in map(spell, names):
        name = name if name[:1].isalpha() else f"x{name}"
        name += "_" * bool(re.fullmatch(r"[A-Z][A-Z\d_]+", name))  # it could be a macro
        while _is_keyword(name) or name in found:
            name += "_"
        found.append(name)
    return found


def _is_keyword(name: str) -> bool:
    return name in _KEYWORDS or bool(re.fullmatch(r"u?int\w*_t|U?INT\d\w*[A-Z]", name))


def literal(text: str) -> str:
    """A string. A `?` could begin a trigraph, and an octal escape ends after three digits."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'
