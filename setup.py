"""Builds the CPU's kernels, once for each instruction set of this architecture. All else is in pyproject.toml."""

import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("sgl-kernel/baton_kernel/cpp/csrc")
# Multiply-adds are fused, but there is no -ffast-math: the check for NaN needs it to spread.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-pthread"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86 = {"avx2": _AVX2, "avx512": [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]}
BUILDS = {"x86_64": _X86, "aarch64": {"neon": []}, "arm64": {"neon": []}}


def library(name: str, flags: list[str]) -> Extension:
    """A plain shared library, which suits every Python and torch. If it cannot be built, Baton installs without it."""
    return Extension(
        f"baton_kernel.cpp._{name}",
        [str(SOURCES / "library.cpp")],
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=[*FLAGS, "-fvisibility=hidden", *flags],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )


class InTurn(build_ext):
    """The builds share an object file, so they must not run side by side."""

    def build_extensions(self) -> None:
        self.parallel = None
        super().build_extensions()


if __name__ == "__main__":
    has_stable_abi = not sysconfig.get_config_var("Py_GIL_DISABLED")
    setup(
        ext_modules=[library(name, flags) for name, flags in BUILDS.get(platform.machine(), {}).items()],
        cmdclass={"build_ext": InTurn},
        options={"bdist_wheel": {"py_limited_api": "cp311"}} if has_stable_abi else {},
    )
