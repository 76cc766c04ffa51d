"""What the suite runs. Each part is a command of its own, which can also be run by hand."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree

from common.output import Json

SMALL, LARGE = STANDARD_SHAPES = "qwen3-0.6b", "llama-3.1-8b"
_HANDOFF_PAGES = 512  # of 8,192 tokens
_SERVING = "test/gpu/test_serving.py"
_TESTS = {
    "tests-unit-1": ["test/unit", "--shard=1/2"],
    "tests-unit-2": ["test/unit", "--shard=2/2"],
    "tests-serving": [_SERVING, "-k", "not two_processes"],
    "tests-handoff": [_SERVING, "-k", "two_processes"],
    "tests-others": ["test/gpu", f"--ignore={_SERVING}", "--ignore=test/gpu/test_sanitizer.py"],  # that takes hours
}


def _read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text()))


@dataclass(frozen=True)
class Part:
    arguments: Sequence[str]  # for Python, in the repository's root; the last takes the path of the results
    read: Callable[[Path], Json] = _read_json
    environment: Mapping[str, str] = field(default_factory=dict)


def _tuned_at_once(part: Part) -> Part:
    """offline.py starts its engine until all kernels are chosen. Other scripts get the time for that in one start."""
    return replace(part, environment={"BATON_TUNING_SECONDS": "120"})


def _read_junit(path: Path) -> Json:
    passed, others = 0, {"failed": dict[str, str](), "skipped": dict[str, str]()}
    for case in ElementTree.parse(path).iter("testcase"):
        notes = [child for child in case if child.tag in ("failure", "error", "skipped")]
        passed += not notes
        for note in notes:
            name = f"{case.get('classname')}::{case.get('name')}"
            others["skipped" if note.tag == "skipped" else "failed"][name] = note.get("message", "")
    return {"passed": passed, **others}


def _tests(chosen: Sequence[str], is_tiny: bool) -> Part:
    """With no GPU, a few quick tests stand in."""
    chosen = ["--stage=cpu", "test/unit/benchmarks/test_compare.py"] if is_tiny else ["--stage=1-gpu", *chosen]
    return Part(["test/run_suite.py", *chosen, "-v", "--junit"], _read_junit)


def all_parts(is_tiny: bool) -> dict[str, Part]:
    device, size = ("cpu", ["--tiny"]) if is_tiny else ("cuda", [])

    def benchmark(script: str, *flags: str) -> Part:
        return Part([f"benchmark/{script}.py", *flags, "--json"])

    def on_shape(script: str, shape: str, part: str) -> Part:
        return benchmark(script, f"--shape={'tiny' if is_tiny else shape}", f"--device={device}", "--parts", part)

    backend, pages = ("tcp", 2) if is_tiny else ("cuda_ipc", _HANDOFF_PAGES)
    return {
        "prepare": on_shape("offline", SMALL, "prepare"),  # both shapes take the same attention kernels
        **{shape: on_shape("offline", shape, "standard") for shape in STANDARD_SHAPES},
        "fp8": on_shape("offline", LARGE, "fp8"),
        "gaps": on_shape("offline", SMALL, "gaps"),
        "start": on_shape("offline", LARGE, "start"),
        "deepseek-step": _tuned_at_once(benchmark("deepseek", *size, "--parts", "step")),
        "deepseek-attention": benchmark("deepseek", *size, "--parts", "attention"),
        "moe": benchmark("moe", *size),
        "transfer": benchmark("transfer", f"--device={device}", f"--pages={pages}", "--backends", backend),
        "handoff": _tuned_at_once(on_shape("disaggregation", LARGE, "handoff")),
        "delta-net": benchmark("delta_net", *size),
        "speculation": _tuned_at_once(
            benchmark("speculation", *(size or [f"--shape={LARGE}"]), f"--device={device}", "--parts", "costs")
        ),
        **{name: _tests(chosen, is_tiny) for name, chosen in _TESTS.items()},
    }
