"""Command lines from dataclasses, with errors of one line."""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, fields
from difflib import get_close_matches
from typing import Any, NoReturn, get_args

from baton.errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Flag:
    group: str
    help: str
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None
    least: float | None = None
    most: float | None = None


def flag(default: Any, group: str, help: str, *, secret: bool = False, **options: Any) -> Any:
    """A dataclass field that is also a flag."""
    return dataclasses.field(default=default, repr=not secret, metadata={"flag": _Flag(group, help, **options)})


def public_values(settings: Any) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(settings) if field.repr}


def check_fields(settings: Any) -> None:
    for field in fields(settings):
        value, spec, name = getattr(settings, field.name), field.metadata["flag"], _name(field)
        if value is None and type(None) in get_args(field.type):
            continue
        kind = _kind(field)
        if not isinstance(value, (int, float) if kind is float else kind):
            raise StartupError(f"{name} must be of type {kind.__name__}, not {value!r}.")
        if spec.choices and value not in spec.choices:
            raise StartupError(f"{name} cannot be {value!r}; choose one of {', '.join(spec.choices)}.")
        if spec.least is not None and not value >= spec.least:
            raise StartupError(f"{name} must be at least {spec.least}, not {value}.")
        if spec.most is not None and not value <= spec.most:
            raise StartupError(f"{name} must be at most {spec.most}, not {value}.")


def _name(field: Field[Any]) -> str:
    return "--" + field.name.replace("_", "-")


def _kind(field: Field[Any]) -> Any:
    return (get_args(field.type) or (field.type,))[0]


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, **options)
        self._notes: dict[str, str] = {}

    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see `{self.prog} --help`.")

    def add_fields(self, settings: type) -> None:
        """A flag that is not given is left out of the result, so the dataclass's own default applies."""
        titles = dict.fromkeys(field.metadata["flag"].group for field in fields(settings))
        groups = {title: self.add_argument_group(title) for title in titles}
        for field in fields(settings):
            spec, kind = field.metadata["flag"], _kind(field)
            options: dict[str, Any] = {"action": "store_true"}
            if kind is not bool:
                metavar = None if spec.choices else {str: "TEXT", int: "N", float: "X"}[kind]
                options = {"type": str.lower if spec.choices else kind, "choices": spec.choices, "metavar": metavar}
                options["required"] = field.default is MISSING
            shown = "" if kind is bool or field.default in (None, MISSING) else f" (default: {field.default})"
            groups[spec.group].add_argument(
                _name(field), *spec.aliases, default=argparse.SUPPRESS, help=spec.help + shown, **options
            )

    def add_needless(self, notes: dict[str, str]) -> None:
        """Accepts flags that have no effect. A key is the flag, followed by " N" if it takes a value."""
        group = self.add_argument_group("Accepted, with no effect")
        for usage, note in notes.items():
            name, _, metavar = usage.partition(" ")
            options: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            group.add_argument(name, dest=name, default=argparse.SUPPRESS, help=note, **options)
            self._notes[name] = note

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(argv)
        if unknown:
            name = unknown[0].partition("=")[0]
            similar = get_close_matches(name, self._option_string_actions, n=1, cutoff=0.8)
            self.error(f"Baton has no flag {name!r}" + (f" (did you mean {similar[0]}?)" if similar else ""))
        values = vars(namespace)
        for name in sorted(values.keys() & self._notes.keys()):
            logger.warning("%s is not needed: %s.", name, self._notes[name])
            del values[name]
        return values
