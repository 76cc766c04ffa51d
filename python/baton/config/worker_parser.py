"""The parser of a worker's flags, from a command line, a `--config` file, the environment or `Engine`'s keywords."""

import os
from argparse import SUPPRESS
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.config import sglang_compat
from baton.config.server_args import MODEL_GROUP, SERVING_GROUP, ServerArgs
from baton.utils.auth import inherited_collector
from baton.utils.cors import add_routers_spelling
from baton.utils.errors import StartupError
from baton.utils.flags import Parser, Settings


class WorkerParser(Parser):
    """The parser of a worker's flags. The command line overrides `--config`, which overrides the environment."""

    def __init__(self, prog: str = "python -m launch_server", **options: Any) -> None:
        super().__init__(prog, **options)
        self.add_fields(ServerArgs, sglang_compat.OTHER_VALUES)
        self._group(MODEL_GROUP).add_argument(
            "--config", metavar="FILE", default=SUPPRESS, help="a YAML file of flags; the command line overrides it"
        )
        add_routers_spelling(self, SERVING_GROUP)
        sglang_compat.add_sglang_flags(self)

    def read(self, argv: Sequence[str] | None) -> Settings:
        with self.errors.collect():
            settings = self.read_partial(argv)
            if "model_path" not in settings:
                self.error("--model-path is required")
        return settings

    def read_partial(self, argv: Sequence[str] | None) -> Settings:
        """Like `read`, but no flag is required."""
        with self.errors.collect():
            given = self.parse_raw(argv)
            in_file = self._parse_file(given.pop("config")) if "config" in given else {}
            settings = self.to_settings({name: value for name, value in in_file.items() if name not in given} | given)
            with self.errors.catch():
                settings = sglang_compat.settings_from_environment(os.environ, settings) | settings
            return inherited_collector() | settings

    def _parse_file(self, path: str) -> Settings:
        with self.errors.collect(f"--config {path}: "):
            given = self.parse_raw(self.words(_read_flag_file(path)))
            if "config" in given:
                raise StartupError("it cannot name another file.")
        return given


def from_keywords(flags: Mapping[str, Any]) -> ServerArgs:
    """Reads `tensor_parallel_size=2` as the command line reads `--tensor-parallel-size 2`."""
    parser = WorkerParser()
    with parser.errors.collect():
        settings = parser.read(parser.words(flags))
    return ServerArgs(**settings)


def _read_flag_file(path: str) -> dict[str, Any]:
    """Reads the YAML file of `--config` as keywords."""
    import yaml  # here, so that no other start waits for it

    try:
        content = Path(path).expanduser().read_bytes()  # from bytes, PyYAML heeds a byte-order mark
        values = yaml.safe_load(content)
        as_written = yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise StartupError(f"it cannot be read ({error.strerror}).") from None
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a key
        where = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise StartupError(f"{where} is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise StartupError("it is not YAML in UTF-8.") from None
    if values is None:
        return {}
    if not isinstance(values, dict) or not all(isinstance(name, str) for name in values):
        raise StartupError("it must map flags to values, like `tp-size: 2`.")
    for name in values:
        if name.endswith(("key", "secret")) and as_written.get(name) == "":  # which YAML would take for null
            raise StartupError(f"{name} is set but empty, so it would guard nothing; give it a value, or leave it out.")
    return {name: _as_written(value, as_written.get(name)) for name, value in values.items()}


def _as_written(value: Any, as_written: Any) -> Any:
    """Keeps a number as text, since YAML would read the version 1.10 as 1.1 and the key 0123 as 83."""
    is_text = isinstance(as_written, str) and value is not None and not isinstance(value, bool)
    return as_written if is_text else value
