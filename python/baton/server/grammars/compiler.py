"""The confined process that tries grammars out.

A grammar is a program from a client, and a long chain of references in one overflows llguidance's stack.
"""

import threading
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from baton.grammar import new_matcher, open_vocabulary
from baton.server.confined import answer_tasks, confine

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_MEMORY_BYTES = 4 << 30
_STACK_BYTES = 1 << 20  # an eighth of a usual thread's, so that what fits here fits in an engine
_MAX_REASON_CHARACTERS = 500


class Setup(Struct, frozen=True):
    tokenizer_json: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    limit_s: float


class Task(Struct, frozen=True):
    action: Literal["check", "translate"]  # an llguidance source; GBNF into Lark
    text: str


class Verdict(Struct, frozen=True):
    error: str = ""
    lark: str = ""


def _serve(setup: Setup) -> None:
    try:
        vocabulary = open_vocabulary(setup.tokenizer_json, setup.vocab_size, setup.end_tokens)
    except ValueError as error:
        vocabulary, unusable = None, Verdict(f"no grammar works with this model's tokenizer ({error})")
    answer_tasks(Task, lambda task: unusable if vocabulary is None else _run(task, vocabulary), setup.limit_s)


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


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(confine(Setup, MAX_MEMORY_BYTES),)).start()
