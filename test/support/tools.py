"""Other people's programs, each in a virtual environment of its own, built on first use."""

import os
import subprocess
import sys
import sysconfig
import venv
import zlib
from pathlib import Path
from unittest import mock

from support.stages import missing

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
_ACCOUNTS = ("ANTHROPIC_", "CLAUDE", "OPENAI_", "CODEX_")  # a developer's own keys and servers
# Caches go to the run's own folder, and only the modules that a run needs get compiled, once.
_NOT_INHERITED = ("HF_", "XDG_", "PYTHONDONTWRITEBYTECODE", *_ACCOUNTS)


class Tool:
    """Has the packages of a requirements file, and borrows the rest, torch above all, from the tests' environment."""

    def __init__(self, pins):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-tests"
        key = zlib.crc32(f"{sys.prefix} {sys.version} {pins.read_text()}".encode())
        self._folder = cache / f"{pins.stem}-{key:08x}"
        self.python = self._folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": self._folder}))
        if not (done := self._folder / "installed").exists():
            self._install(pins)
            done.touch()

    def _install(self, pins):
        venv.create(self._folder, clear=True, symlinks=True)
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        command = [self.python, "-m", "pip", "install", "--quiet", "--no-compile", "--requirement", pins]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            missing(f"cannot install {pins}: {result.stderr[-2000:]}")

    def run(self, program, *arguments, home, env=None, timeout_s=600):
        """Runs one of its programs, which must succeed, in a folder that also takes its caches. Returns the output."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        result = subprocess.run(
            [self._folder / "bin" / program, *map(str, arguments)],
            cwd=home,
            env=inherited | OFFLINE | {"HOME": str(home)} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout_s,
        )
        assert result.returncode == 0, f"{program} exited with {result.returncode}:\n{result.stdout[-20_000:]}"
        return result.stdout


def sglang_file(name):
    """A file of SGLang's package, which is installed without what it depends on."""
    with mock.patch.dict("os.environ", PIP_NO_DEPS="1"):
        folder = Tool(Path(__file__).parent / "pins" / "sglang.txt").python.parents[1]
    (path,) = folder.glob(f"lib/python*/site-packages/sglang/{name}")
    return path
