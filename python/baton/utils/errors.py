"""Errors whose message is written for the user."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StartupError(Exception):
    """Baton cannot start. The message is one line that names the cause and says what to do."""


class StartupErrors(StartupError):
    """Several reasons why Baton cannot start, one in each argument. The message joins them in one line."""

    def __str__(self) -> str:
        return " ".join(self.args)


class ErrorCollector:
    """Collects several `StartupError`s into one, so that a single start reports every wrong flag."""

    def __init__(self) -> None:
        self._found: list[str] | None = None

    @property
    def found(self) -> Sequence[str]:
        """The messages that the innermost `collect` has so far."""
        return self._found or ()

    @contextmanager
    def collect(self, source: str = "") -> Iterator[None]:
        """Collects the errors of the body, with `source` as their prefix. The outermost `collect` raises them."""
        outer, found = self._found, list[str]()
        self._found, has_failed = found, False
        try:
            yield
        except StartupError as error:
            found += error.args
            has_failed = True
        finally:
            self._found = outer
        if found := list(dict.fromkeys(found)):
            messages = [source + " ".join(found)] if source else found
            if outer is None or has_failed:
                raise StartupErrors(*messages)
            outer += messages

    @contextmanager
    def catch(self) -> Iterator[None]:
        """Records the body's error and lets the caller go on. Outside `collect`, the error is raised as usual."""
        try:
            yield
        except StartupError as error:
            if self._found is None:
                raise
            self._found += error.args


class RequestError(Exception):
    """A request cannot be served; `status` is the HTTP status that reports it."""

    index: int | None = None  # of the first prompt of a batch that it concerns

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.param = param
        self.code = code

    def reworded(self, message: str, param: str | None) -> "RequestError":
        error = RequestError(message, status=self.status, param=param, code=self.code)
        error.index = self.index
        return error


class Overloaded(RequestError):
    """A request is refused so that others keep their latency targets."""

    def __init__(self, retry_after_s: int) -> None:
        message = "The workers are overloaded: this request would miss the latency targets. Try again later."
        super().__init__(message, status=503, code="overloaded")
        self.retry_after_s = retry_after_s


def differences(ours: dict[str, str], theirs: dict[str, str], places: tuple[str, str] = ("here", "there")) -> str:
    """Describes how two sets of named settings differ, for an error message. It is empty if they are equal."""
    names = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return "; ".join(f"{name} is {ours.get(name)} {places[0]} and {theirs.get(name)} {places[1]}" for name in names)
