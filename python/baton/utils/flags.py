"""Flag parsing. A dataclass declares the flags, and `Parser` reads them from argv or keywords.

All mistakes in one command are reported together, in a `StartupError` of one line.
"""

import argparse
import ast
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import MISSING, Field, dataclass, fields
from decimal import Decimal
from difflib import get_close_matches
from functools import partial
from inspect import get_annotations, getsource
from itertools import pairwise
from typing import Any, NoReturn, get_args

from baton.utils.errors import ErrorCollector, StartupError, StartupErrors

logger = logging.getLogger(__name__)

Settings = dict[str, Any]
Translation = Callable[[Any], Settings]  # from a flag's value to the fields that it sets
_METAVARS = {str: "TEXT", int: "N", float: "X"}
_MAX_GUESSES = 4
_MULTIPLES = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
NEEDLESS, REFUSED = "Accepted, with no effect", "Refused"  # titles in the help


@dataclass(frozen=True)
class _Flag:
    """The command-line metadata of a dataclass field."""

    group: str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None
    minimum: float | None = None
    maximum: float | None = None
    shown: Callable[[Any], Any] = lambda value: value  # what others may see of a value


@dataclass(frozen=True)
class OtherValues:
    """How a flag treats values outside its choices: each is replaced by one of ours, or refused."""

    reason: str  # why such a value is refused
    instead: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # values that are replaced instead


def flag(default: Any, group: str, *, secret: bool = False, **options: Any) -> Any:
    """Declares a dataclass field that is also a flag. The docstring below the field is its help, as in vLLM."""
    return dataclasses.field(default=default, repr=not secret, metadata={"flag": _Flag(group, **options)})


def _field_docstrings(settings: type) -> dict[str, str]:
    """Reads the docstrings of a dataclass's fields from its source, since Python keeps none of them."""
    docstrings = {}
    for owner in settings.__mro__[:-1]:
        with suppress(OSError, TypeError):  # without the source, flags lack only their help
            module = ast.parse(getsource(sys.modules[owner.__module__]))
            classes = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == owner.__name__)
            for statements in pairwise(statement for node in classes for statement in node.body):
                match statements:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[name] = " ".join(text.split())
    return docstrings


def public_values(settings: Any) -> dict[str, Any]:
    """Returns the settings for display, without secrets or the secret parts of other values."""
    public = (field for field in fields(settings) if field.repr)
    return {field.name: field.metadata["flag"].shown(getattr(settings, field.name)) for field in public}


def without_credentials(url: str) -> str:
    """Removes the user info and the query from a URL, which need not have a scheme."""
    return re.sub(r"^(\w+://)?.*@", r"\1", re.split("[?#]", url)[0])


def json_object(text: str, complaint: str) -> dict[str, Any]:
    """Parses the value of a flag that takes a JSON object."""
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise StartupError(complaint)


def check_fields(settings: Any) -> None:
    with (errors := ErrorCollector()).collect():
        for field in fields(settings):
            with errors.catch():
                _checked(field, getattr(settings, field.name))


def _checked(field: Field[Any], value: Any) -> Settings:
    spec, name, kind = field.metadata["flag"], flag_name(field.name), _kind(field)
    if value is None and type(None) in get_args(field.type):
        return {field.name: None}
    if not isinstance(value, (int, float) if kind is float else kind):
        raise StartupError(f"{name} must be of type {kind.__name__}, not {value!r}.")
    if spec.choices and value not in spec.choices:
        raise StartupError(f"{name} cannot be {value!r}; choose one of {', '.join(spec.choices)}.")
    if spec.minimum is not None and not value >= spec.minimum:
        raise StartupError(f"{name} must be at least {spec.minimum}, not {value}.")
    if spec.maximum is not None and not value <= spec.maximum:
        raise StartupError(f"{name} must be at most {spec.maximum}, not {value}.")
    return {field.name: value}


def flag_name(keyword: str) -> str:
    """Spells a field or a keyword as a flag: `tp_size` is `--tp-size`."""
    return "--" + keyword.lstrip("-").replace("_", "-")


def _kind(field: Field[Any]) -> Any:
    return (get_args(field.type) or (field.type,))[0]


def _integer(text: str) -> int:
    """Reads a whole number, which may have a suffix as in SGLang: 25.6k is 25,600, and 1Ki is 1,024."""
    if match := re.fullmatch(rf"(\d+(?:\.\d+)?)({'|'.join(_MULTIPLES)})", text):
        return int(Decimal(match[1]) * _MULTIPLES[match[2]])
    return int(text)


class _Formatter(argparse.HelpFormatter):
    """A help formatter that shows a flag's value once, after all its names."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=40)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return _usage(action) if action.option_strings else super()._format_action_invocation(action)


def _usage(action: argparse.Action) -> str:
    """Formats all of a flag's names, followed by its value."""
    names = ", ".join(action.option_strings)
    if action.nargs == 0:
        return names
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or action.dest.upper()
    return f"{names} {value}{'...' if action.nargs == '+' else ''}"


class Parser(argparse.ArgumentParser):
    """An argument parser that takes its flags from dataclasses, and raises `StartupError` instead of exiting."""

    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, formatter_class=_Formatter, **options)
        self.register("type", int, _integer)
        self._groups: dict[str, Any] = {}
        self._translations: dict[str, Translation] = {}
        self._yielding: set[str] = set()  # other spellings and foreign flags leave an abbreviation to the rest
        self._unlisted: dict[str, list[tuple[str, str]]] = {}  # rows of the manual that `--help` leaves out
        self.errors = ErrorCollector()

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see `{self.prog} --help`.")

    def add_fields(self, settings: type, other_values: Mapping[str, OtherValues] | None = None) -> None:
        """Adds a flag for each field. One that is not given stays out of the result, so the field's default applies."""
        own, helps = get_annotations(settings), _field_docstrings(settings)
        for field in sorted(fields(settings), key=lambda field: field.name not in own):  # inherited ones come last
            spec, kind = field.metadata["flag"], _kind(field)
            options: dict[str, Any] = {"action": "store_true"}
            self._translations[field.name] = partial(_checked, field)
            if spec.choices:
                options = {"type": str.lower, "metavar": "{" + ",".join(spec.choices) + "}"}
                self._translations[field.name] = partial(_choose, field, (other_values or {}).get(field.name))
            elif kind is not bool:
                options = {"type": kind, "metavar": _METAVARS[kind]}
            shown = "" if kind is bool or field.default in (None, MISSING) else f" (default: {field.default})"
            options |= {"default": argparse.SUPPRESS, "help": helps.get(field.name, "") + shown}
            self._group(spec.group).add_argument(flag_name(field.name), *spec.aliases, **options)

    def add_flag(self, group: str, usage: str, help: str, translation: Translation) -> None:
        """Adds a flag that is no field. `usage` is its names, and then N, X, N... or a word if it takes a value."""
        *names, last = usage.split()
        options: dict[str, Any] = {"action": "store_true"}
        if last.startswith("--"):
            names.append(last)
        else:
            metavar = last.removesuffix("...")
            kind = {"N": int, "X": float}.get(metavar, str)
            options = {"type": kind, "metavar": metavar, "nargs": None if metavar == last else "+"}
        self._group(group).add_argument(*names, dest=names[0], default=argparse.SUPPRESS, help=help, **options)
        self._translations[names[0]] = translation

    def add_spellings(self, group: str, spellings: Mapping[str, tuple[str, Translation]]) -> None:
        """Adds other spellings of flags, each with its help."""
        for usage, (help, translation) in spellings.items():
            self.add_flag(group, usage, help, translation)
            self._yielding.add(usage.split()[0])

    def add_needless(self, notes: Mapping[str, str]) -> None:
        """Accepts flags that have no effect. A key is the flag's usage."""
        for usage, note in notes.items():
            self.add_flag(NEEDLESS, usage, note, partial(needless, usage.split()[0], note))

    def add_refused(self, reasons: Mapping[str, str]) -> None:
        for usage, reason in reasons.items():
            self.add_flag(REFUSED, usage, reason, partial(refused, usage.split()[0], reason))

    def add_foreign(self, notes: Mapping[str, str], reasons: Mapping[str, str]) -> None:
        """Adds another program's flags in bulk: the needless ones under their note, and the refused under their reason.

        Each text lists usages, like `--a --b N`. A refused `--c=x,y` is accepted with those values, which ask for
        nothing. Only the manual lists these flags, since they would bury the others in `--help`.
        """
        for title, table in ((NEEDLESS, notes), (REFUSED, reasons)):
            for why, text in table.items():
                usages = re.split(r" (?=--)", " ".join(text.split()))
                self._unlisted.setdefault(title, []).append((", ".join(usages), why))
                for usage in usages:
                    name, _, harmless = usage.split()[0].partition("=")
                    translation = partial(needless if title == NEEDLESS else refused, name, why)
                    if harmless:
                        usage, translation = f"{name} VALUE", partial(_refuse_others, name, why, harmless.split(","))
                    self.add_flag(title, usage, argparse.SUPPRESS, translation)
                    self._yielding.add(name)

    def read(self, argv: Sequence[str] | None) -> Settings:
        with self.errors.collect():
            return self.to_settings(self.parse_raw(argv))

    @contextmanager
    def checking_rules(self) -> Iterator[None]:
        """Collects the body's errors, but none about a flag that is already reported, whose default it has judged."""
        reported = self._named_in(" ".join(self.errors.found))
        with self.errors.catch():
            try:
                yield
            except StartupError as error:
                if news := [message for message in error.args if not reported & self._named_in(message)]:
                    raise StartupErrors(*news) from None

    def parse_raw(self, argv: Sequence[str] | None) -> Settings:
        """Returns the value of each flag that was given, before validation."""
        words = list(self._without_stray_values(sys.argv[1:] if argv is None else argv))
        namespace, unknown = self.parse_known_args(words)
        # What follows an unknown flag is its value, which may be a secret.
        names = unknown[:1] + [word for word in unknown[1:] if re.match(r"--\w|-[a-zA-Z]+$", word)]
        self._note_unknown([name.partition("=")[0] for name in names])
        return vars(namespace)

    def to_settings(self, given: Settings) -> Settings:
        """Validates raw values, and returns the fields that they set. If two flags set one field, the later wins."""
        settings: Settings = {}
        for name, value in given.items():
            with self.errors.catch():
                settings |= self._translations[name](value) if name in self._translations else {name: value}
        return settings

    def words(self, keywords: Mapping[str, Any]) -> list[str]:
        """Converts keywords, spelt with dashes or underscores, to a command line. None leaves a flag out."""
        named = {flag_name(key): value for key, value in keywords.items()}
        known, words = self._option_string_actions.keys() - {"--help"}, []
        self._note_unknown([name for name in named if name not in known])
        for name, value in named.items():
            if name in known and value is not None:
                with self.errors.catch():
                    words += self._words(name, value)
        return words

    def sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """Yields what the manual shows: each group's title, and the usage and help of its flags."""
        for group in self._action_groups:
            actions = [action for action in group._group_actions if action.option_strings and action.dest != "help"]
            rows = [(_usage(action), action.help or "") for action in actions if action.help != argparse.SUPPRESS]
            if rows := rows + self._unlisted.get(group.title or "", []):
                yield group.title or "", rows

    def _group(self, title: str) -> Any:
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def _words(self, name: str, value: Any) -> list[str]:
        count = self._option_string_actions[name].nargs
        if isinstance(value, bool) != (count == 0):
            raise StartupError(f"{name} takes {'true or false' if count == 0 else 'a value, not true or false'}.")
        if count == 0:
            return [name] if value else []
        items = [_text(name, item) for item in (value if isinstance(value, list | tuple) else [value])]
        if not items:
            return []
        return [name, *items] if count == "+" else [f"{name}={','.join(items)}"]

    def _note_unknown(self, names: Sequence[str]) -> None:
        if names:
            with self.errors.catch():
                self.error("Baton has no flag " + ", ".join(map(self._with_guess, dict.fromkeys(names))))

    def _with_guess(self, name: str) -> str:
        if (
            "/" in name
            and not name.startswith("-")
            and "--model-path" in self._option_string_actions.keys() - self._yielding
        ):
            return f"{name!r} (put --model-path before a model)"
        others = sorted(self._option_string_actions.keys() - {name})
        longer = self._preferred([other for other in others if other.startswith(name)])
        similar = longer if 0 < len(longer) <= _MAX_GUESSES else get_close_matches(name, others, n=1, cutoff=0.8)
        return repr(name) + (f" (did you mean {' or '.join(similar)}?)" if similar else "")

    def _preferred(self, names: list[str]) -> list[str]:
        """Of the flags that begin with an abbreviation, those that it may mean."""
        return [name for name in names if name not in self._yielding] or names

    def _named_in(self, message: str) -> set[str]:
        actions = self._option_string_actions
        return {actions[name].dest for name in re.findall(r"--[\w-]+", message) if name in actions} - {"help"}

    # argparse would stop at the first ambiguous name, and at the first value that is stray, missing or mistyped.

    def _without_stray_values(self, argv: Sequence[str]) -> Iterator[str]:
        awaiting: argparse.Action | None = None  # the flag before this word, if it needs a value
        for word in argv:
            name, has_value, _ = word.partition("=")
            action = self._action_of(name)
            if action and action.nargs == 0 and has_value:
                with self.errors.catch():
                    self.error(f"{name} takes no value")
                yield name
            elif awaiting and not word.startswith("--") and self._parse_optional(word):
                self._match_argument(awaiting, "")  # reports it, without quoting a key like -secret as an unknown flag
            else:
                yield word
            awaiting = action if action and action.nargs != 0 and not has_value else None

    def _action_of(self, name: str) -> argparse.Action | None:
        matches = self._get_option_tuples(name) if name.startswith("--") else []
        return self._option_string_actions.get(name, matches[0][0] if matches else None)

    def _match_argument(self, action: argparse.Action, arg_strings_pattern: str) -> int:
        with self.errors.catch():
            try:
                return super()._match_argument(action, arg_strings_pattern)
            except argparse.ArgumentError as error:
                self.error(str(error))
        return 0

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        matches = super()._get_option_tuples(option_string)
        preferred = self._preferred([match[1] for match in matches])
        return [match for match in matches if [match[1]] == preferred]

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if not arg_strings and action.nargs in (None, "+"):  # `_match_argument` has reported it
            return argparse.SUPPRESS
        with self.errors.catch():
            try:
                return super()._get_values(action, arg_strings)
            except argparse.ArgumentError as error:
                self.error(str(error))
        return argparse.SUPPRESS


def needless(name: str, note: str, value: object) -> Settings:
    logger.warning("%s is not needed: %s.", name, note)
    return {}


def refused(name: str, reason: str, value: object) -> NoReturn:
    raise StartupError(f"{name} is not supported: {reason}.")


def _refuse_others(name: str, reason: str, harmless: Sequence[str], value: str) -> Settings:
    if value.lower() not in harmless:
        refused(f"{name} {value}", reason, value)
    return needless(f"{name} {value}", reason, value)


def _choose(field: Field[Any], others: OtherValues | None, value: str) -> Settings:
    name, choices = flag_name(field.name), field.metadata["flag"].choices
    if value in choices:
        return {field.name: value}
    if others is None or value not in others.instead:
        reason = f": {others.reason}" if others else ""
        raise StartupError(f"{name} cannot be {value!r}{reason}; choose one of {', '.join(choices)}.")
    logger.warning("%s %s is taken as %s.", name, value, others.instead[value] or "Baton's own choice")
    return {field.name: others.instead[value]}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, Mapping):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    try:
        return json.dumps(dict(value))
    except (TypeError, ValueError) as error:
        raise StartupError(f"{name} cannot be written as JSON: {error}.") from None
