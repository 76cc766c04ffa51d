"""Counts the commands of SGLang's cookbook that `baton serve --dry-run` accepts, and why it refuses the others.

The commands are read from SGLang's wheel: pip download --no-deps sglang==1.0.1
"""

import io
import json
import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from zipfile import BadZipFile, ZipFile

from baton.launch_server import serve
from benchmark.common.arguments import new_parser
from benchmark.common.output import Json, print_table, write_json

_FOLDER = "sglang/cli/_commands/"
# The checkpoints of a family in docs/models.md. The wheel has no configs, so this goes by their names.
_MODELS = re.compile(
    r"DeepSeek-V4-(Flash|Pro)(?!-Vision)"  # deepseek_v4
    r"|GLM-5\.[23](?!-Flash)"  # glm_moe_dsa
    r"|Qwen3\.8-(27B|2\.4T)"  # qwen3_5 and qwen3_5_moe
    r"|granite-4\.2"  # granite
)
_OTHER_GPUS = ("mi350x", "mi355x")  # gfx950; the cookbook's others are NVIDIA's, or gfx942


@dataclass(frozen=True)
class Outcome:
    """What a dry run says of one command."""

    model: str
    gpu: str
    problems: tuple[str, ...]

    @property
    def is_supported(self) -> bool:
        return bool(_MODELS.search(self.model)) and self.gpu not in _OTHER_GPUS


def dry_run(command: str, environment: dict[str, str]) -> tuple[str, ...]:
    """The problems that are reported for a `sglang serve` command."""
    words = shlex.split(command.replace("\\\n", " "))
    with (
        mock.patch.dict(os.environ, environment),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()) as said,
    ):
        serve([*words[words.index("serve") + 1 :], "--dry-run"], "baton serve")
    return tuple(re.findall(r"^error: (.*)", said.getvalue(), re.MULTILINE))


def outcomes(wheel: Path) -> Iterator[Outcome]:
    with ZipFile(wheel) as files:
        for name in sorted(files.namelist()):
            if name.startswith(_FOLDER) and name.endswith(".json"):
                for entry in json.loads(files.read(name)):
                    yield Outcome(Path(name).stem, entry["hw"], dry_run(entry["command"], entry["env"]))


def _share(name: str, found: Sequence[Outcome]) -> Json:
    accepted = sum(not outcome.problems for outcome in found)
    return {"commands for": name, "all": len(found), "accepted": accepted, "%": 100 * accepted / max(1, len(found))}


def main() -> None:
    parser = new_parser("cookbook", __doc__)
    parser.add_argument("wheel", type=Path, help="the file of SGLang's wheel")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the notes on needless flags
    try:
        found = list(outcomes(arguments.wheel))
    except (OSError, BadZipFile) as error:
        parser.error(f"cannot read {arguments.wheel} as a wheel ({error})")
    if not found:
        parser.error(f"{arguments.wheel} has no {_FOLDER}; give the wheel of SGLang 1.0 or later")
    supported = [outcome for outcome in found if outcome.is_supported]
    shares = [_share("supported models and GPUs", supported), _share("any model and GPU", found)]
    print_table("Dry runs", shares)
    refusals = Counter(problem for outcome in supported for problem in outcome.problems)
    print("\nRefusals for supported models and GPUs")
    for problem, count in refusals.most_common():
        print(f"{count:4}  {problem}")
    if arguments.json:
        write_json(arguments.json, {"shares": shares, "refusals": refusals})


if __name__ == "__main__":
    main()
