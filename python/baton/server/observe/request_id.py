"""The request id: the one name under which a request appears in its reply, in logs and in spans."""

import re
import uuid
from contextvars import ContextVar

from baton.utils.errors import RequestError

HEADER = b"x-request-id"
MAX_CHARACTERS = 256
_FIT_FOR_HEADER = re.compile(rf"(?! )[ -~]{{1,{MAX_CHARACTERS}}}(?<! )")


class RequestId:
    """The id of one HTTP request. The rid is the body's, or else the header's, or else a random one."""

    def __init__(self, header: str = "") -> None:
        self._header = header
        self._made = uuid.uuid4().hex  # clients share a key, so none may guess another's and abort it
        self._is_given = _FIT_FOR_HEADER.fullmatch(header) is not None
        self.rid = header if self._is_given else self._made

    @property
    def refusal(self) -> RequestError | None:
        if self._is_given or not self._header:
            return None
        message = f"The header x-request-id must be at most {MAX_CHARACTERS} characters of printable ASCII."
        return RequestError(message, code="invalid_request_id")

    @property
    def in_reply(self) -> str:
        """The reply's header: the request's own, or else the rid, unless no header can carry that."""
        if self._is_given:
            return self._header
        return self.rid if _FIT_FOR_HEADER.fullmatch(self.rid) else self._made

    def choose_rid(self, in_body: str, prefix: str) -> str:
        """Settles the rid once the body has been read. Only a random one gets the route's `prefix`."""
        self.rid = in_body or (self._header if self._is_given else prefix + self._made)
        return self.rid


# That of the HTTP request that is being served. `baton.Engine` has none.
REQUEST_ID: ContextVar[RequestId | None] = ContextVar("request_id", default=None)
