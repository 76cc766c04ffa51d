"""What every command does alike."""

import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Protocol

from baton.errors import StartupError

_CANNOT_RUN, _INTERRUPTED = 2, 130


class Command(Protocol):
    def __call__(self, argv: Sequence[str] | None = None) -> int:
        """Returns the exit status."""


def command(main: Callable[[Sequence[str] | None], int]) -> Command:
    """A mistake of the user's ends it with one line, and Ctrl-C with none."""

    @wraps(main)
    def run(argv: Sequence[str] | None = None) -> int:
        try:
            return main(argv)
        except StartupError as error:
            return report_failure(error)
        except KeyboardInterrupt:
            return _INTERRUPTED

    return run


def report_failure(error: StartupError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return _CANNOT_RUN


def allow_many_connections() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # some systems have a hard limit that they do not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
