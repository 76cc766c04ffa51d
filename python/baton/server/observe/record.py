"""What is remembered of one request for metrics, logs and traces: sizes and times, and none of its tokens."""

from dataclasses import dataclass, field

from baton.core.messages import Finish, FinishReason, Period, Transfer

_LONGEST_TEXT = 256


@dataclass(frozen=True)
class Origin:
    """What is known of a request beyond its tokens. One from a gateway has only the defaults."""

    rid: str = ""
    streamed: bool = True
    traceparent: str | None = None


@dataclass(slots=True)
class Record:
    """Times are in seconds since its arrival."""

    prompt_tokens: int
    samples: int
    is_optimistic: bool
    cached_tokens: int = 0
    generated_tokens: int = 0
    timeline: tuple[Period, ...] = ()
    transfer: Transfer | None = None
    first_token_s: float | None = None
    end_s: float = 0.0
    finishes: list[Finish] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        return ",".join(sorted({finish.reason for finish in self.finishes}))

    @property
    def error(self) -> str | None:
        """Not a grammar's, which may quote the request."""
        errors = FinishReason.ERROR, FinishReason.NON_FINITE
        return next((finish.message for finish in self.finishes if finish.reason in errors), None)


def clipped(text: str) -> str:
    """A client's or a peer's text, short and fit for UTF-8."""
    return text[:_LONGEST_TEXT].encode(errors="backslashreplace").decode()
