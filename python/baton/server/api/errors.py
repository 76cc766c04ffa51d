"""How an error is put to a client: with the names of its route's fields, in OpenAI's shape or in Anthropic's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from baton.server.api.parsing import Json
from baton.server.observe.request_id import REQUEST_ID
from baton.utils.errors import RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    500: "api_error",
    503: "overloaded_error",
}


@contextmanager
def renaming(client_name: Callable[[str], str]) -> Iterator[None]:
    """Translates an error's `param`, also at the start of its message, into the name that the client sent."""
    try:
        yield
    except RequestError as error:
        if (param := error.param) is None or (name := client_name(param)) == param:
            raise
        is_subject = error.message.startswith((f"{param} ", f"{param}:"))
        raise error.reworded(name + error.message[len(param) :] if is_subject else error.message, name) from None


def openai_error(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    # The shape has no code, so agents know by these words when to shorten their conversation.
    message = f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.message
    details: Json = {"type": _ANTHROPIC_TYPES.get(error.status, "invalid_request_error"), "message": message}
    if error.param == "thread":  # the SDK's tool runner asks for one by default, and then sends whole conversations
        details["details"] = {"error_code": "thread_unsupported_request"}
    request_id = REQUEST_ID.get()
    return {"type": "error", "error": details, "request_id": request_id and request_id.in_reply}


def error_shape(path: str) -> Callable[[RequestError], Json]:
    return anthropic_error if path.startswith("/v1/messages") else openai_error
