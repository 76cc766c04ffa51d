"""Reads a command line with its program's own parser, and runs nothing."""

import argparse
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from baton import launch_router
from baton.cli import read_command
from baton.config.worker_parser import WorkerParser
from baton.launch_server import ServeParser
from support.stages import require

ROOT = Path(__file__).parents[2]
PROGRAM = re.compile(
    r"python3? -m (?P<module>launch_server|baton[\w.]+|benchmark\.[\w.]+|sglang_router[\w.]+)"
    r"|python3? (?P<script>test/[\w/]+\.py)"
    r"|(?<![\w-])(?P<command>baton)(?= (?:serve|up|demo)\b)"
)


def program_in(match):
    return match[match.lastgroup]


def parse(program, arguments):
    """Raises what a mistake would. Returns the settings of a worker, a gateway or a router."""
    if program in ("launch_server", "baton.launch_server"):
        return ServeParser().read_args(arguments)
    if program == "baton":
        return ServeParser().read_args(arguments[1:]) if arguments[0] == "serve" else read_command(arguments)
    if program == "baton.launch_router":
        args, prefill, decode = launch_router.read_command(arguments)
        return argparse.Namespace(**vars(args), prefill=prefill, decode=list(decode))
    if program == "sglang_router.launch_router":
        return require(program).parse_router_args(arguments)
    values, others = parser_of(program).parse_known_args(arguments)
    if program.startswith("benchmark."):  # which give other flags to their workers
        WorkerParser().read(["--model-path", "any", *others])
    elif program != "test/run_suite.py":  # which gives them to pytest
        assert not others, f"{program} takes no {others}"
    return values


def flags_of(program):
    parser = parser_of("baton.cli" if program == "baton" else program)
    parsers = [parser, ServeParser()] if program == "baton" or program.startswith("benchmark.") else [parser]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            parsers += action.choices.values()
    return {name for each in parsers for name in each._option_string_actions}


class _Parsing(BaseException):
    pass


def parser_of(program):
    """Runs the program up to the point at which it would read its arguments."""

    def stop(parser, *arguments, **options):
        raise _Parsing(parser)

    is_script = program.endswith(".py")
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch.object(sys, "path", [str((ROOT / program).parent)] * is_script + sys.path),
        mock.patch("baton.utils.logs.configure_logging"),
        mock.patch.dict(os.environ),
    ):
        try:
            if is_script:
                runpy.run_path(str(ROOT / program), run_name="__main__")
            else:
                runpy.run_module(program, run_name="__main__")
        except _Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"{program} reads no arguments")
