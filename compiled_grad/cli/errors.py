"""A user's mistake becomes a diagnostic and the exit status 1. Only our own bugs show a traceback."""

import errno
import functools
from collections.abc import Callable
from typing import NoReturn, ParamSpec

import typer

P = ParamSpec("P")


def reported(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **keywords: P.kwargs) -> None:
        from ..ir.context import here, printable
        from ..ir.errors import Error, render

        try:
            command(*args, **keywords)
        except Error as error:
            # An error that concerns no line points at its caller, which here is the CLI library.
            places = [place for place in error.places if place[0] != here()]
            _fail(
                str(error) if len(places) == len(error.places) else render(error.message, places, error.help)
            )
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            _fail(f"{printable(str(error.filename))}: {error.strerror}" if error.filename else str(error))
        except MemoryError:
            _fail("out of memory")

    return run


def _fail(text: str) -> NoReturn:
    typer.echo(f"{typer.style('error:', fg='red', bold=True)} {text}", err=True)
    raise typer.Exit(1)
