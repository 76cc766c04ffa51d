"""Collects the mistakes in a command line, so that one start reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import StartupError


class Mistakes:
    def __init__(self) -> None:
        self._found: list[str] | None = None

    @contextmanager
    def together(self, source: str = "") -> Iterator[None]:
        """The outermost of these raises one error for all that were noted inside. `source` goes before them."""
        outer, found = self._found, list[str]()
        self._found, has_failed = found, False
        try:
            yield
        except StartupError as error:
            found.append(str(error))
            has_failed = True
        finally:
            self._found = outer
        if found:
            message = source + " ".join(dict.fromkeys(found))
            if outer is None or has_failed:
                raise StartupError(message)
            outer.append(message)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Inside `together`, the caller goes on after a mistake in the body."""
        try:
            yield
        except StartupError as error:
            if self._found is None:
                raise
            self._found.append(str(error))
