"""The output processor: incremental detokenization, stop strings, and the queue of deltas that a reply reads.

What a slow reader falls behind by is merged into one delta, so it costs only its tokens.
"""

import asyncio
from codecs import utf_8_decode
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton.core.messages import Finish, FinishReason, Output, PromptReport
from baton.parsers.reasoning import ReasoningCounter, Thinking
from baton.server.checks import count_logprobs
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Delta, Job

MAX_UNREAD = 16  # deltas of a sample: benchmarks count events, so a brief lag must not merge them
_DELTAS_IN_A_TURN = 64
_REPEATED_LOGPROBS_PER_TOKEN = 1024


class IncrementalDetokenizer:
    """An incremental detokenizer that holds back what may become a stop string.

    Its pieces join to what decoding the whole reply and then cutting it would give. A special token that is skipped
    counts only for the stop strings that spell it out in full.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        stop: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
        markers: Sequence[str] = (),
    ) -> None:
        self.matched: str | None = None
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._never_skipped = {tokenizer.added_token(marker) for marker in markers}
        self._keep_stop = keep_stop
        self._stops = [text for text in stop if text]
        self._search = _Search(self._stops)
        self._searches_with_skipped: dict[str, _Search] = {}  # by stop string, from its first skipped token on
        self._unfinished = b""  # at most three bytes of a character
        self._held = ""  # text that may be the start of a stop string
        # Only the space that opens the whole text is dropped; after a prompt it separates two words.
        self._drop_space = tokenizer.drops_leading_space and not any(map(self._shown_bytes, reversed(prompt)))

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. Without `may_stop`, stop strings that end here are passed over."""
        if self.matched is not None:
            return ""
        shown = self._shown_bytes(token)
        if not shown and self._stops:
            return self._skip(self._tokenizer.token_text(token), may_stop)
        data = self._unfinished + shown
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._show(text, may_stop)

    def flush(self) -> str:
        """Returns what was held back, once the reply has ended."""
        if self.matched is not None:
            return ""
        text = self._show(self._unfinished.decode(errors="replace"), may_stop=True) + self._held
        self._unfinished, self._held = b"", ""
        return text

    def _shown_bytes(self, token: int) -> bytes:
        if self._skip_special_tokens and self._tokenizer.is_special(token) and token not in self._never_skipped:
            return b""
        return self._tokenizer.token_bytes(token)

    def _show(self, text: str, may_stop: bool) -> str:
        if not (self._held or self._searches_with_skipped) and self._search.initials.isdisjoint(text):
            return text
        self._held += text
        searches = (self._search, *self._searches_with_skipped.values())
        return self._release([search.feed(text, True, may_stop) for search in searches])

    def _skip(self, text: str, may_stop: bool) -> str:
        searches, stops = self._searches_with_skipped, [stop for stop in self._stops if text and text in stop]
        for stop in stops:
            searches.setdefault(stop, _Search([stop], self._search.tail))
        return self._release([searches[stop].feed(text, False, may_stop) for stop in stops])

    def _release(self, matches: "list[_StopMatch | None]") -> str:
        held = self._held
        if match := max(filter(None, matches), default=None):
            self.matched, self._held = match.stop, ""
            return held[: len(held) - (match.after_end if self._keep_stop else match.after_start)]
        safe = len(held) - max(search.held for search in (self._search, *self._searches_with_skipped.values()))
        self._held = held[safe:]
        return held[:safe]


class _StopMatch(NamedTuple):
    """A stop string that was found, and how many shown characters follow its end and its start.

    So the greatest match is the one that ends first, and the longest of a tie.
    """

    after_end: int
    after_start: int
    stop: str


class _Search:
    """An incremental search for the first of some stop strings, in a text of which parts may not be shown."""

    def __init__(self, stops: Sequence[str], tail: str = "") -> None:
        self.tail = tail  # from where a stop string may have begun
        self._is_shown = b"\1" * len(tail)  # for each of its characters
        self._stops = stops
        self.initials = {stop[0] for stop in stops}

    @property
    def held(self) -> int:
        return self._is_shown.count(1)

    def feed(self, text: str, is_shown: bool, may_stop: bool) -> _StopMatch | None:
        """Only a stop string that ends in `text` matches."""
        window, shown = self.tail + text, self._is_shown + bytes([is_shown]) * len(text)
        starts = ((stop, window.find(stop, max(0, len(self.tail) - len(stop) + 1))) for stop in self._stops)
        matches = [
            _StopMatch(shown.count(1, at + len(stop)), shown.count(1, at), stop) for stop, at in starts if at >= 0
        ]
        safe = self._safe_length(window)
        self.tail, self._is_shown = window[safe:], shown[safe:]
        return max(matches) if matches and may_stop else None

    def _safe_length(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self.initials:
                tail = window[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)


class OutputQueue:
    """The unread deltas of one request."""

    def __init__(self) -> None:
        self._unread: deque[tuple[OutputProcessor, Delta]] = deque()
        self._posted: asyncio.Future[None] | None = None
        self._in_this_turn = 0
        self._is_closed = False

    def close(self) -> None:
        """Drops what nobody will read. It would hold the prompts in a reference cycle until a full collection."""
        self._is_closed = True
        self._unread.clear()

    def post(self, processor: "OutputProcessor", delta: Delta) -> None:
        if not self._is_closed:
            self._unread.append((processor, delta))
        if self._posted is not None and not self._posted.done():
            self._posted.set_result(None)

    async def take(self) -> Delta:
        self._in_this_turn += 1
        if not self._unread:
            self._posted, self._in_this_turn = asyncio.get_running_loop().create_future(), 0
            await self._posted
        elif self._in_this_turn % _DELTAS_IN_A_TURN == 0:  # a request with thousands of samples must not hog the loop
            await asyncio.sleep(0)
        processor, delta = self._unread.popleft()
        processor.note_read()
        return delta


class OutputProcessor:
    """Turns one sample's outputs into text, and ends it at a stop string, of which the engine learns late."""

    def __init__(self, tokenizer: Tokenizer, job: Job, index: int, queue: OutputQueue) -> None:
        self._tokenizer = tokenizer
        self._job = job
        self._index = index
        self._queue = queue
        self._stream = IncrementalDetokenizer(
            tokenizer,
            job.prompt,
            stop=job.stop,
            keep_stop=job.no_stop_trim,
            skip_special_tokens=job.skip_special_tokens,
            markers=job.markers,
        )
        self._reasoning = ReasoningCounter(job.thinking, job.reasoning)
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
        self._queue.post(self, delta)

    def _interval(self) -> int:
        """The tokens that the next delta waits for. It grows if events repeat their logprobs, to stay linear."""
        job = self._job
        repeated = count_logprobs(job.params, len(job.prompt), self._written) if job.is_cumulative else 0
        return max(job.stream_interval, repeated // _REPEATED_LOGPROBS_PER_TOKEN)

    def _push(self, tokens: tuple[int, ...], ends_on_stop_token: bool) -> int:
        """Detokenizes the tokens, and returns how many of them belong to the reply."""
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
