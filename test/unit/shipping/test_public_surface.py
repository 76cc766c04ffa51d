"""What programs may be written against. A line of surface.txt, once released, is never removed or changed."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import baton
from baton.cli import baton_parser
from baton.launch_router import router_parser
from baton.launch_server import ServeParser
from unit.api import servers

PINNED = Path(__file__).with_name("surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def python_names():
    for name in baton.__all__:
        yield f"baton.{name}"
        for member, value in vars(getattr(baton, name)).items() if inspect.isclass(getattr(baton, name)) else ():
            if inspect.isfunction(value) and (member.startswith("__") or not member.startswith("_")):
                yield f"baton.{name}.{member}{signature(value)}"


def flags():
    (commands,) = (action.choices for action in baton_parser()._actions if action.dest == "command")
    for parser in (ServeParser(), router_parser(), baton_parser(), *commands.values()):
        yield from (f"{parser.prog} {flag}" for flag in parser._option_string_actions)
    for module in ("baton.bench_serving", "baton.compare"):
        usage = subprocess.check_output([sys.executable, "-m", module, "--help"], text=True)
        listed = (line for line in usage.splitlines() if line.startswith("  -"))
        yield from (
            f"python -m {module} {flag}" for line in listed for flag in re.findall(r"--[\w-]+", line.split("  ")[1])
        )


def routes():
    """Those under /baton/ are between Baton's own processes."""
    with servers.worker() as worker, servers.gateway(worker) as gateway:
        for name, server in (("worker", worker), ("gateway", gateway)):
            yield from (f"{name} {method} {path}" for method, path in server.routes() if not path.startswith("/baton/"))


def surface():
    return {*python_names(), *flags(), *routes()}


def test_the_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert not pinned - found, "users' programs need these"
    assert not found - pinned, f"add these to {PINNED.name}, if they can be kept for good"
