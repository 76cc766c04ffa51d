"""From a sample's outputs to deltas. What a slow reader falls behind by is merged, so it costs only its tokens."""

import asyncio
from collections import deque

from msgspec.structs import replace

from baton.core.messages import Finish, FinishReason, Output, PromptReport
from baton.parsers.reasoning import ReasoningCounter, Thinking
from baton.server.checks import count_logprobs
from baton.server.job import Delta, Job
from baton.server.text.stream import TextStream
from baton.server.text.tokenizer import Tokenizer

MAX_UNREAD = 16  # deltas of a sample: benchmarks count events, so a brief lag must not merge them
_DELTAS_IN_A_TURN = 64
_REPEATED_LOGPROBS_PER_TOKEN = 1024


class Mailbox:
    """The unread deltas of one request."""

    def __init__(self) -> None:
        self._unread: deque[tuple[Writer, Delta]] = deque()
        self._posted: asyncio.Future[None] | None = None
        self._in_this_turn = 0

    def post(self, writer: "Writer", delta: Delta) -> None:
        self._unread.append((writer, delta))
        if self._posted is not None and not self._posted.done():
            self._posted.set_result(None)

    async def take(self) -> Delta:
        self._in_this_turn += 1
        if not self._unread:
            self._posted, self._in_this_turn = asyncio.get_running_loop().create_future(), 0
            await self._posted
        elif self._in_this_turn % _DELTAS_IN_A_TURN == 0:  # a request with thousands of samples must not hog the loop
            await asyncio.sleep(0)
        writer, delta = self._unread.popleft()
        writer.note_read()
        return delta


class Writer:
    """Turns one sample's outputs into text, and ends it at a stop string, of which the engine learns late."""

    def __init__(self, tokenizer: Tokenizer, job: Job, index: int, mailbox: Mailbox) -> None:
        self._tokenizer = tokenizer
        self._job = job
        self._index = index
        self._mailbox = mailbox
        self._stream = TextStream(
            tokenizer,
            job.prompt,
            stop=job.stop,
            keep_stop=job.no_stop_trim,
            skip_special_tokens=job.skip_special_tokens,
            markers=job.markers,
        )
        self._reasoning = ReasoningCounter(job.thinking)
        self._written = 0
        self._due_tokens = 1  # the first token never waits for the interval
        self._unread = 0
        self._is_due = False
        self._finish: Finish | None = None
        # What has not been posted yet.
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[bytes] = []
        self._report: PromptReport | None = None
        self._embedding = b""

    def write(self, output: Output) -> bool:
        """Returns whether it has just ended a sample that the engine would go on with."""
        if self._finish is not None:
            return False
        finish, stream = output.finish, self._stream
        kept = self._push(output.tokens, finish is not None and finish.matched is not None)
        if output.logprobs:
            self._logprobs.append(output.logprobs[: len(output.logprobs) // len(output.tokens) * kept])
        if output.report is not None:
            self._report = output.report
        if finish is not None:
            self._pieces.append(stream.flush())
            self._embedding = output.embedding
        if stream.matched is not None:
            finish = replace(finish or Finish(FinishReason.STOP), reason=FinishReason.STOP, matched=stream.matched)
        self._finish = finish
        self._is_due = finish is not None or len(self._tokens) >= self._due_tokens
        if self._is_due and self._unread < MAX_UNREAD:
            self._post()
        return finish is not None and output.finish is None

    def note_read(self) -> None:
        self._unread -= 1
        if self._is_due:
            self._post()

    def _post(self) -> None:
        text, logprobs, reasoned = "".join(self._pieces), b"".join(self._logprobs), self._reasoning.tokens
        delta = Delta(self._index, text, self._tokens, logprobs, self._finish, self._report, self._embedding, reasoned)
        self._pieces, self._tokens, self._logprobs, self._report = [], [], [], None
        self._due_tokens, self._is_due = self._interval(), False
        self._unread += 1
        self._mailbox.post(self, delta)

    def _interval(self) -> int:
        """Events that repeat their logprobs grow rarer, or a stream's work would be quadratic in its length."""
        job = self._job
        repeated = count_logprobs(job.params, len(job.prompt), self._written) if job.is_cumulative else 0
        return max(job.stream_interval, repeated // _REPEATED_LOGPROBS_PER_TOKEN)

    def _push(self, tokens: tuple[int, ...], ends_on_stop_token: bool) -> int:
        """Returns how many of them belong to the reply."""
        kept, job = 0, self._job
        for kept, token in enumerate(tokens, 1):
            self._written += 1
            self._tokens.append(token)
            if self._reasoning.thinking is not Thinking.OVER:
                self._reasoning.count(self._tokenizer.token_bytes(token))
            if ends_on_stop_token and kept == len(tokens) and not job.no_stop_trim:
                break
            self._pieces.append(self._stream.push(token, may_stop=self._written >= job.params.min_new_tokens))
            if self._stream.matched is not None:
                break
        return kept
