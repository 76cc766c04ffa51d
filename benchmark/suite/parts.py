"""The suite's parts, the most telling first. Each is a command of its own, which can also be run by hand."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark.common.output import Json

SMALL, LARGE = STANDARD_SHAPES = "qwen3-0.6b", "llama-3.1-8b"
_HANDOFF_PAGES = 512  # of 8,192 tokens
_SERVING = "test/gpu/test_serving.py"
# The other folders of test/unit have no GPU tests, and import clients that a bare host lacks.
_UNITS = "test/unit/kernels", "test/unit/attention"
_LIBRARIES, _NIXL = "(flashinfer or fa3)", "Nixl"
_MAX_JOBS = 12


@dataclass(frozen=True)
class Part:
    """One command of the suite, which writes its results to a JSON file."""

    arguments: Sequence[str]  # for Python, in the repository's root; the last takes the path of the results
    min_s: float = 60  # with less of the budget left, it would only be cut off
    needs: Sequence[str] = ()  # it is left out if none of these modules is installed

    def command(self, path: str) -> list[str]:
        return [*self.arguments, path]

    def read(self, path: Path) -> Json:
        return dict(json.loads(path.read_text()))

    def resume(self, path: Path, earlier: Json) -> None:
        """Does nothing, as a benchmark that was cut off starts again."""


class PytestPart(Part):
    """A part that runs tests, and goes on after those that an earlier run has passed."""

    def command(self, path: str) -> list[str]:
        return [*self.arguments, "-p", "support.progress", f"--progress={path}"]

    def read(self, path: Path) -> Json:
        notes = [json.loads(line) for line in path.read_text().splitlines()]
        outcomes = {name: [note for note in notes if note["outcome"] == name] for name in ("failed", "skipped")}
        whys = {name: {note["test"]: note["why"] for note in own} for name, own in outcomes.items()}
        return {"passed": [note["test"] for note in notes if note["outcome"] == "passed"], **whys}

    def resume(self, path: Path, earlier: Json) -> None:
        """Marks the tests that have passed. The others run again, so that the status is that of them all."""
        path.write_text("".join(json.dumps({"test": test, "outcome": "passed"}) + "\n" for test in earlier["passed"]))


def all_parts(is_tiny: bool) -> dict[str, Part]:
    device, size = ("cpu", ["--tiny"]) if is_tiny else ("cuda", [])

    def benchmark(module: str, *flags: str, min_s: float = 60) -> Part:
        return Part(["-m", f"benchmark.{module}", *flags, "--json"], min_s)

    def on_shape(module: str, shape: str, part: str, min_s: float = 60) -> Part:
        flags = f"--shape={'tiny' if is_tiny else shape}", f"--device={device}", "--parts", part
        return benchmark(module, *flags, min_s=min_s)

    def tests(*chosen: str, needs: Sequence[str] = ()) -> Part:
        """Tests spend their time compiling, so several share the GPU. With --tiny, a few quick ones stand in."""
        jobs = max(1, min(_MAX_JOBS, len(os.sched_getaffinity(0)) - 2))
        stage = ["--stage=1-gpu", f"--jobs={jobs}", "--ignore=test/gpu/test_sanitizer.py", *chosen]  # that takes hours
        stage = ["--stage=cpu", "test/unit/benchmarks/test_compare.py"] if is_tiny else stage
        return PytestPart(["test/run_suite.py", *stage, "-q"], 30, needs)

    backend, pages = ("tcp", 2) if is_tiny else ("cuda_ipc", _HANDOFF_PAGES)
    return {
        "selftest": Part(["-m", "baton.cli", "selftest", f"--device={device}", "--json"]),
        "tests-serving": tests(_SERVING, "test/gpu/test_features.py", "-k", f"not {_LIBRARIES}"),
        **{shape: on_shape("offline", shape, "standard", min_s=100) for shape in (LARGE, SMALL)},
        "tests-kernels": tests(*_UNITS, "test/gpu/test_kernels.py", "-k", f"not {_LIBRARIES}"),
        "transfer": benchmark("transfer", f"--device={device}", f"--pages={pages}", "--backends", backend, min_s=20),
        "handoff": on_shape("disaggregation", LARGE, "handoff"),
        "tests-others": tests(
            *(f"test/gpu/test_{name}.py" for name in ("transports", "ranks", "deepep")), "-k", f"not {_NIXL}"
        ),
        "start": on_shape("offline", LARGE, "start", min_s=100),
        "gaps": on_shape("offline", SMALL, "gaps"),
        "fp8": on_shape("offline", LARGE, "fp8", min_s=150),
        "deepseek-step": benchmark("kernels.deepseek", *size, "--parts", "step"),
        "moe": benchmark("kernels.moe", *size),
        "delta-net": benchmark("kernels.delta_net", *size),
        "speculation": benchmark(
            "speculation", *(size or [f"--shape={LARGE}"]), f"--device={device}", "--parts", "costs"
        ),
        "tests-nixl": tests("test/gpu/test_transports.py", "-k", _NIXL, needs=["nixl_cu12", "nixl_cu13"]),
        "tests-fa3": tests(*_UNITS, _SERVING, "-k", "fa3", needs=["sgl_kernel"]),
        # FlashInfer takes minutes to build its kernels.
        "deepseek-attention": benchmark("kernels.deepseek", *size, "--parts", "attention", min_s=120),
        "tests-flashinfer": tests(*_UNITS, _SERVING, "-k", "flashinfer", needs=["flashinfer"]),
    }
