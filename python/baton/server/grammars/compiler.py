"""The sandboxed subprocess that rewrites schemas and compiles grammars on trial.

A grammar is a program from a client, and a long chain of references in one overflows llguidance's stack.
"""

import threading
from functools import cache
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from baton.server.grammars.keywords import Json, Unenforceable
from baton.server.grammars.repair import repaired
from baton.server.grammars.schemas import SchemaRewriter
from baton.server.subprocess_pool import answer_tasks, enter_sandbox
from baton.utils.grammar import MAX_SOURCE_CHARACTERS, is_valid, new_matcher, open_vocabulary

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_MEMORY_BYTES = 2 << 30
TOO_DEEP = "it is nested too deeply, or needs too much memory"
_STACK_BYTES = 1 << 20  # an eighth of a usual thread's, so that what fits here fits in an engine
_MAX_REASON_CHARACTERS = 500
_SEARCH_CHARACTERS = 1 << 21  # of schemas that are tried in search of what to pass over
_TRIAL_CHARACTERS = 500  # what a trial costs apart from its schema
_PLAINER_REASONS = {
    "NoExtension": "no text matches it",
    "oneOf constraints": "one value may fit several branches of a oneOf; use anyOf, or give each a constant property",
}


class CompilerSetup(Struct, frozen=True):
    """What a compiling process is started with."""

    tokenizer_json: str
    vocab_size: int
    end_tokens: tuple[int, ...]
    limit_s: float


class Task(Struct, frozen=True):
    """A grammar, and what to do with it."""

    action: Literal["check", "adapt", "translate"]  # an llguidance source; one with clients' schemas; GBNF into Lark
    text: str


class Verdict(Struct, frozen=True):
    """The result of a task, or why the grammar cannot be enforced."""

    error: str = ""
    text: str = ""  # the adapted source, or the Lark


def excess_length(source: str) -> Verdict | None:
    is_too_long = len(source) > MAX_SOURCE_CHARACTERS
    return Verdict(f"it is longer than {MAX_SOURCE_CHARACTERS} characters") if is_too_long else None


def _serve(setup: CompilerSetup) -> None:
    try:
        vocabulary = open_vocabulary(setup.tokenizer_json, setup.vocab_size, setup.end_tokens)
    except ValueError as error:
        vocabulary, unusable = None, Verdict(f"no grammar works with this model's tokenizer ({error})")
    answer_tasks(Task, lambda task: unusable if vocabulary is None else run(task, vocabulary), setup.limit_s)


def run(task: Task, vocabulary: "LLTokenizer") -> Verdict:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if task.action == "translate":
        try:
            return Verdict(text=gbnf_to_lark(task.text))
        except Exception as error:  # it raises nothing narrower
            return Verdict(_brief(str(error) or type(error).__name__))
    if task.action == "check":
        return Verdict(_fault(task.text, vocabulary))
    try:
        return _adapt(msgspec.json.decode(task.text)["grammars"], vocabulary)
    except Unenforceable as error:
        return Verdict(_brief(str(error)))
    except (RecursionError, MemoryError):
        return Verdict(TOO_DEEP)


def _adapt(parts: list[Json], vocabulary: "LLTokenizer") -> Verdict:
    """Rewrites a grammar's schemas. Most compile then, and only the others pay for a search for what to leave out."""

    def verdict() -> Verdict:
        source = msgspec.json.encode({"grammars": parts}).decode()
        return excess_length(source) or Verdict(error := _fault(source, vocabulary), "" if error else source)

    loose, is_pattern = [], cache(_is_pattern)
    for part in parts:
        if "json_schema" in part:
            options = part["json_schema"]["x-guidance"]
            schema = SchemaRewriter(part["json_schema"], not options["lenient"], is_pattern).rewritten()
            part["json_schema"] = schema | {"x-guidance": options}
            loose += [(part, schema, options)] if options["lenient"] else []
    if not ((first := verdict()).error and loose):
        return first
    budget = _SEARCH_CHARACTERS

    def compiles(schema: Json) -> bool:
        nonlocal budget
        text = msgspec.json.encode(schema | {"x-guidance": {"lenient": True}}).decode()
        if (budget := budget - _TRIAL_CHARACTERS - len(text)) < 0:
            raise Unenforceable(first.error)
        return _is_schema(text)

    for part, schema, options in loose:
        if not compiles(schema):
            part["json_schema"] = repaired(schema, compiles) | {"x-guidance": options}
    return verdict()


def _is_schema(text: str) -> bool:
    return is_valid(f'{{"grammars": [{{"json_schema": {text}}}]}}')


def _is_pattern(pattern: str) -> bool:
    return _is_schema(msgspec.json.encode({"type": "string", "pattern": pattern}).decode())


def _fault(source: str, vocabulary: "LLTokenizer") -> str:
    matcher = new_matcher(vocabulary, source)
    matcher.compute_bitmask()  # some faults show only in the first mask
    error = matcher.get_error().removesuffix("<non-verbose/>")
    return next((plainer for sign, plainer in _PLAINER_REASONS.items() if error.startswith(sign)), _brief(error))


def _brief(reason: str) -> str:
    """llguidance may quote the whole grammar between what is wrong and why."""
    reason, half = " ".join(reason.split()), _MAX_REASON_CHARACTERS // 2
    return reason if len(reason) <= _MAX_REASON_CHARACTERS else f"{reason[:half]} ... {reason[-half:]}"


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(enter_sandbox(CompilerSetup, MAX_MEMORY_BYTES),)).start()
