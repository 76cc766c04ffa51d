"""The record of one request, from which its metrics, its log lines and its trace are made."""

from dataclasses import dataclass, field

from baton.core.messages import Finish, FinishReason, Period, Source, Transfer

_LONGEST_TEXT = 256


@dataclass(frozen=True)
class Origin:
    """A request's rid, streaming and trace context. One from a gateway has only its rid."""

    rid: str = ""
    streamed: bool = True
    traceparent: str | None = None


@dataclass(slots=True)
class RequestRecord:
    """The sizes and times of one request, and none of its tokens. Times are in seconds since its arrival."""

    prompt_tokens: int
    samples: int
    is_optimistic: bool
    cached: dict[Source, int] = field(default_factory=dict)  # tokens by source
    generated_tokens: int = 0
    timeline: tuple[Period, ...] = ()
    transfer: Transfer | None = None
    first_token_s: float | None = None
    end_s: float = 0.0
    finishes: list[Finish] = field(default_factory=list)

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached.values())

    @property
    def outcome(self) -> str:
        return ",".join(sorted({finish.reason for finish in self.finishes}))

    @property
    def error(self) -> str | None:
        """The message of a failure, unless it is a grammar's, which may quote the request."""
        errors = FinishReason.ERROR, FinishReason.NON_FINITE
        return next((finish.message for finish in self.finishes if finish.reason in errors), None)


def clipped(text: str) -> str:
    """Truncates a client's or a peer's text, and escapes what UTF-8 cannot encode."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
