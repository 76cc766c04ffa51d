"""The child process that tries grammars out.

A grammar is a program from a client. Compiling it cannot be interrupted, and a long chain of references overflows
llguidance's stack. Here that ends only this process, which enforces its own limits and leaves when its input closes.
"""

import resource
import signal
import sys
import threading
from typing import IO, TYPE_CHECKING, Literal, TypeVar

import msgspec
from msgspec import Struct

from baton.grammar import new_matcher, open_vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # an eighth of a usual thread's, so that what fits here fits in an engine
_MAX_REASON_CHARACTERS = 500
_LENGTH_BYTES = 4

T = TypeVar("T")


class Setup(Struct, frozen=True):
    tokenizer_json: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    limit_s: float  # of processor time for one task, so a busy machine refuses no more than an idle one


class Task(Struct, frozen=True):
    action: Literal["check", "translate"]  # an llguidance source; GBNF into Lark
    text: str


class Verdict(Struct, frozen=True):
    error: str = ""
    lark: str = ""


def send(pipe: IO[bytes], message: Struct) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    pipe.flush()


def receive(pipe: IO[bytes], kind: type[T]) -> T | None:
    """None once the other side has gone."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    data = pipe.read(length)
    return msgspec.msgpack.decode(data, type=kind) if 0 < length == len(data) else None


def _serve() -> None:
    if (setup := receive(sys.stdin.buffer, Setup)) is None:
        return
    try:
        vocabulary = open_vocabulary(setup.tokenizer_json, setup.vocab_size, setup.end_tokens)
    except ValueError as error:
        vocabulary, unusable = None, Verdict(f"no grammar works with this model's tokenizer ({error})")
    while (task := receive(sys.stdin.buffer, Task)) is not None:
        signal.setitimer(signal.ITIMER_PROF, setup.limit_s)  # its signal ends the process
        verdict = unusable if vocabulary is None else _run(task, vocabulary)
        signal.setitimer(signal.ITIMER_PROF, 0)
        send(sys.stdout.buffer, verdict)


def _run(task: Task, vocabulary: "LLTokenizer") -> Verdict:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if task.action == "translate":
        try:
            return Verdict(lark=gbnf_to_lark(task.text))
        except Exception as error:  # it raises nothing narrower
            return Verdict(_brief(str(error) or type(error).__name__))
    matcher = new_matcher(vocabulary, task.text)
    matcher.compute_bitmask()  # some faults show only in the first mask
    error_text = matcher.get_error().removesuffix("<non-verbose/>")
    return Verdict("no text matches it" if error_text.startswith("NoExtension") else _brief(error_text))


def _brief(reason: str) -> str:
    """llguidance may quote the whole grammar between what is wrong and why."""
    reason, half = " ".join(reason.split()), _MAX_REASON_CHARACTERS // 2
    return reason if len(reason) <= _MAX_REASON_CHARACTERS else f"{reason[:half]} ... {reason[-half:]}"


def _lower(limit: int, value: int) -> None:
    soft, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))


if __name__ == "__main__":
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_DATA, MAX_MEMORY_BYTES)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
