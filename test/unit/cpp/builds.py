"""The C++ kernels as installed, and built anew for sanitizers, other compilers and other instruction sets."""

import platform
import runpy
import shutil
import struct
import subprocess
from pathlib import Path

import torch

from baton_kernel.cpp.kernels import pack
from baton_kernel.cpp.library import library
from baton_kernel.packed import Packed
from support.stages import missing

ROOT = Path(__file__).parents[3]
SETUP = runpy.run_path(str(ROOT / "setup.py"))
_OWN = next(iter(SETUP["BUILDS"].get(platform.machine(), {"": []}).values()))
_CHECKED = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The compiler, its flags, and what runs the program. No emulator has AVX-512, so its tile sizes run on AVX2.
OTHER_BUILDS = {
    "address-sanitizer": ("g++", [*_OWN, *_CHECKED], []),
    "16-lanes": ("g++", [*_OWN, *_CHECKED, "-DLANES=16", "-Wno-psabi"], []),
    "thread-sanitizer": ("g++", [*_OWN, "-O1", "-g", "-fsanitize=thread"], ["setarch", "-R"]),
    "clang": ("clang++", _OWN, []),
    "neon": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]),
}


class Installed:
    """Takes the kernels' calls in place of a capture. Outputs begin as junk, so that a gap in one shows."""

    def __init__(self):
        self.panel_rows = library().panel_rows

    def add(self, encoded, arguments):
        library().run(encoded)

    def empty(self, shape, dtype):
        return torch.full(shape, torch.nan if dtype.is_floating_point else 2**40, dtype=dtype)

    def packed(self, plain):
        pack(weight := Packed(plain.clone(), self.panel_rows))
        return weight

    def close(self):
        pass


class Driven(Installed):
    """Sends each call to driver.cpp."""

    def __init__(self, name, folder):
        compiler, flags, runner = OTHER_BUILDS[name]
        if absent := [program for program in (compiler, *runner[:1]) if not shutil.which(program)]:
            missing(f"needs {' and '.join(absent)}")
        sources = f"-I{ROOT / SETUP['SOURCES']}", Path(__file__).with_name("driver.cpp")
        warnings = "-Wall", "-Wextra", "-Werror"
        subprocess.run([compiler, *SETUP["FLAGS"], *warnings, *flags, *sources, "-o", folder / name], check=True)
        self._process = subprocess.Popen([*runner, folder / name], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.panel_rows = self._number()

    def add(self, encoded, arguments):
        storages = {a.untyped_storage().data_ptr(): a.untyped_storage() for a in arguments if torch.is_tensor(a)}
        buffers = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values()]
        self._send(torch.get_num_threads(), len(buffers))
        for content in (*buffers, encoded):
            self._send(len(content))
            self._process.stdin.write(content)
        for each in arguments:
            if torch.is_tensor(each) and each.data_ptr():
                address = each.untyped_storage().data_ptr()
                self._send(list(storages).index(address), each.data_ptr() - address)
            else:
                self._send(-1, 0)
        self._process.stdin.flush()
        refusal = self._process.stdout.read(self._number())
        for buffer in buffers:
            memoryview(buffer)[:] = self._process.stdout.read(self._number())
        if refusal:
            raise ValueError(refusal.decode())

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0, "see the sanitizer's report"

    def _send(self, *numbers):
        self._process.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))

    def _number(self):
        word = self._process.stdout.read(8)
        assert word, "the driver has ended; see its report"
        return struct.unpack("q", word)[0]
