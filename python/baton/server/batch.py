"""Says which prompt of a batch an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from baton.errors import RequestError


@contextmanager
def prompt_at(index: int, prompts: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if prompts == 1 or error.status >= 500:
            raise
        message = f"{error.message} The first prompt that this concerns is at index {index} of the batch."
        raise RequestError(message, status=error.status, param=error.param, code=error.code) from None
