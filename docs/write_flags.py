"""Writes flags.md from the parsers: `make docs`."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from baton.cli import baton_parser
from baton.config import sglang_compat
from baton.launch_router import router_parser
from baton.launch_server import ServeParser
from baton.utils import auth
from baton.utils.flags import Parser

PAGE = Path(__file__).with_name("flags.md")

_INTRODUCTION = """\
# Flags

`make docs` writes this page from the parsers. [Compatibility with SGLang](migrating.md) says what differs.

A worker's command line overrides the YAML file of `--config`, which overrides [the environment](#environment).
`baton.Engine` takes the same names as keywords. Under *Refused*, a flag that is written like `--dcp-size=1` is accepted
with the values after the equals sign, which ask for nothing. A whole number may have a suffix: `128k` is 128,000, and
`128Ki` is 131,072.

```yaml
model-path: Qwen/Qwen3-8B
tensor_parallel_size: 2                     # dashes or underscores, and any of a flag's names
disable-radix-cache: true                   # false, like null, leaves a flag out
disaggregation-ib-device: [mlx5_0, mlx5_1]  # a list, for a flag that takes commas or several values
json-model-override-args: {rope_theta: 1000000}
```

```sh
python -m launch_server --config worker.yaml --port 30001
```
"""
# These are read by the modules that they configure, and not by a parser.
_OTHER_VARIABLES = {
    auth.SECRET_VARIABLE: "the same as --disaggregation-secret",
    auth.KEY_VARIABLE: "the same as --api-key",
    auth.ADMIN_KEY_VARIABLE: "the same as --admin-api-key",
    auth.COLLECTOR_VARIABLE: "the same as --otlp-traces-endpoint",
    "BATON_TUNING_SECONDS": "seconds that a start on a GPU may spend autotuning kernels (default: 15)",
    "BATON_FUSE_PRODUCTS, BATON_OVERLAP_KERNELS": "0 turns off fused GEMMs, or PDL (programmatic dependent launch)",
    "BATON_SKIP_LIBRARIES": (
        "kernel libraries to leave out, joined by commas: cpp, cublas, deep_gemm, flash_mla, flashinfer"
    ),
    "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": "the folder that /dump_expert_distribution_record writes to",
    "SGLANG_TORCH_PROFILER_DIR": "the folder that /start_profile writes to, unless the request names one",
    "SGLANG_HOST_IP, HOST_IP": "the address that a worker bound to 0.0.0.0 or :: advertises to its peers",
    "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "a rank's maximum tokens in a low-latency dispatch",
}


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    cells = ((usage, re.sub(r"(?<![`\w])--[\w-]+", r"`\g<0>`", help)) for usage, help in rows)
    return f"| {heading} | Meaning |\n|---|---|\n" + "".join(f"| `{usage}` | {help} |\n" for usage, help in cells)


def _command(parser: Parser) -> Iterator[str]:
    yield f"## `{parser.prog}`\n"
    yield from (f"{text}\n" for text in (parser.description, parser.epilog) if text)
    for title, rows in parser.sections():
        if title != "options":
            yield f"### {title}\n"
        yield _table("Flag", rows)


def _subcommands(parser: Parser) -> list[Parser]:
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return list(commands.choices.values())


def page() -> str:
    parsers = ServeParser(), router_parser(), *_subcommands(baton_parser())
    environment = (
        "## Environment\n",
        _table("Variable", (_OTHER_VARIABLES | sglang_compat.HONOURED_VARIABLES).items()),
        "### Accepted, with no effect\n",
        _table("Variable", sglang_compat.NEEDLESS_VARIABLES.items()),
    )
    return "\n".join([_INTRODUCTION, *(part for parser in parsers for part in _command(parser)), *environment])


if __name__ == "__main__":
    PAGE.write_text(page())
