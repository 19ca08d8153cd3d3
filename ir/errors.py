"""One diagnostic type: a message, labelled source lines, and the fix."""

import linecache
from collections.abc import Callable, Iterable
from typing import Any

from .context import Location, here

Place = tuple[Location, str]


def render(message: str, places: Iterable[Place], help: str = "") -> str:
    """Lay a diagnostic out as rustc does."""
    places = list(places)
    margin = " " * max((len(str(location.line)) for location, _ in places), default=0)
    lines = [message]
    for location, label in places:
        lines.append(f"{margin}--> {location}")
        if source := linecache.getline(*location).strip():
            lines.append(f"{location.line:>{len(margin)}} | {source}")
            lines.append(f"{margin} | {'^' * len(source)} {label}".rstrip())
        elif label:
            lines.append(f"{margin} | {label}")
    return "\n".join(lines + [f"help: {help}"] * bool(help))


class Error(Exception):
    """Base of every error that compiled_grad raises. Each is also of the class that PyTorch would raise."""

    def __init__(self, message: str, *places: Place, help: str = "") -> None:
        self.message, self.places, self.help = message, places or ((here(), ""),), help
        super().__init__(render(message, self.places, help))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__new__, (type(self), *self.args), vars(self)


class ProgramError(Error, RuntimeError):
    """The program asks for something that has no answer."""


class RangeError(Error, IndexError):
    """An index or a dimension is out of range."""


class ArgumentError(Error, ValueError):
    """An argument has a value that is not allowed."""


class ArgumentTypeError(Error, TypeError):
    """An argument is of the wrong kind."""


class FailedAssertion(Error, AssertionError):
    """The condition of an `assert` did not hold in a compiled call."""


class UnknownNameError(Error, AttributeError):
    """There is no op or attribute of that name.

    `hasattr` never looks at one, so the search for a near spelling waits until `help` is read.
    """

    def __init__(self, message: str, help: str | Callable[[], str] = "") -> None:
        self.message, self.places, self._help = message, ((here(), ""),), help
        AttributeError.__init__(self, message)

    @property
    def help(self) -> str:  # type: ignore[override]
        return self._help if isinstance(self._help, str) else self._help()

    def __str__(self) -> str:
        return render(self.message, self.places, self.help)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__()[:2], vars(self) | {"_help": self.help}


class UnsupportedError(Error, NotImplementedError):
    """PyTorch has the feature, and this library or this target does not."""


class CompilerError(Error, RuntimeError):
    """A pass or IREE failed on a valid program."""
