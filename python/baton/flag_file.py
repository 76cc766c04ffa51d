"""The YAML file of `--config`."""

from pathlib import Path
from typing import Any

from baton.errors import StartupError


def read_flag_file(path: str) -> dict[str, Any]:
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
    return {name: _unrounded(value, as_written.get(name)) for name, value in values.items()}


def _unrounded(value: Any, as_written: Any) -> Any:
    """YAML takes the version 1.10 for 1.1 and the key 0123 for 83. Only a flag knows whether it wants a number."""
    is_text = isinstance(as_written, str) and value is not None and not isinstance(value, bool)
    return as_written if is_text else value
