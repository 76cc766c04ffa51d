"""The statements that only a GPU reaches, and which of them the stage has executed.

They are found in the source: the parts in `WHOLE`, any branch that is taken only if a device is a CUDA device, and any
statement that calls `torch.cuda`. Each is given a probe as its module loads. A probe writes at once, where a coverage
tool would lose what a worker ran before it was killed, and would slow every other line.
"""

import ast
import builtins
import os
import re
from functools import cache
from pathlib import Path

LOG = "BATON_TEST_GPU_ONLY_LOG"
MIN_PERCENT = 90
ROOT = Path(__file__).parents[2]
_PACKAGES = {"baton": ROOT / "python/baton", "baton_kernel": ROOT / "sgl-kernel/baton_kernel"}

# For each file, the classes and functions that nothing on a CPU uses. No names stand for all of them.
WHOLE = {
    "python/baton/disaggregation/transports/cuda_ipc.py": (),
    "python/baton/disaggregation/transports/tensor_memory.py": ("Copier", "_PinnedStaging"),
    "python/baton/executor/memory.py": ("_gpu_budget_bytes", "_workspace_bytes"),
    "python/baton/device/platforms.py": (
        *("CudaPlatform", "SideStream", "GraphCapture", "_borrowed", "_run_all"),
        *("gpu_of", "open_gpu", "check_triton_can_build"),
    ),
    "python/baton/selection/gemm.py": (),
    "python/baton/selection/timing.py": ("GraphTimer",),
}
_ON_GPU = re.compile(
    r"(is_cuda|(is|has|on)_gpu|has_cuda_libraries|== 'cuda'|== 'nccl'|cuda_device is not None)$|CudaPlatform"
)
_OFF_GPU = re.compile(r"^not .*(is_cuda|(is|has|on)_gpu|has_cuda_libraries)$|(!= 'cuda'|== 'cpu'|cuda_device is None)$")


def statements_in(tree, whole=None):
    """`whole` names the parts that count whole, or is empty if all do."""
    found = {}

    def visit(block, is_gpu_only, is_in_function):
        for node in block:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                is_whole = is_gpu_only or whole == () or node.name in (whole or ())
                visit(node.body, is_whole, is_in_function or not isinstance(node, ast.ClassDef))
                continue
            if not is_in_function or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                continue
            if is_gpu_only or (not hasattr(node, "body") and _always_calls_cuda(node)):
                found[node.lineno] = node
            is_on, is_off = _sides_of(node.test) if isinstance(node, ast.If | ast.While) else (False, False)
            visit(getattr(node, "body", ()), is_gpu_only or is_on, True)
            visit(getattr(node, "orelse", ()), is_gpu_only or is_off, True)
            for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                visit(part.body, is_gpu_only, True)
            visit(getattr(node, "finalbody", ()), is_gpu_only, True)
            is_gpu_only |= is_off and isinstance(node.body[-1], ast.Return | ast.Raise)

    visit(tree.body, False, False)
    return found


def _sides_of(test):
    """Whether only a GPU passes the test, and whether only a GPU fails it."""
    terms = [ast.unparse(term) for term in (test.values if isinstance(test, ast.BoolOp) else [test])]
    operator = type(getattr(test, "op", None))
    names_gpu, names_cpu = any(map(_ON_GPU.search, terms)), any(map(_OFF_GPU.search, terms))
    return names_gpu and not names_cpu and operator is not ast.Or, names_cpu and operator is not ast.And


def _always_calls_cuda(node):
    is_conditional = any(isinstance(part, ast.IfExp | ast.BoolOp) for part in ast.walk(node))
    return not is_conditional and "torch.cuda." in ast.unparse(node)


def _read(file):
    name, source = str(file.relative_to(ROOT)), file.read_text()
    if name not in WHOLE and not re.search("cuda|gpu", source):
        return name, None, {}
    tree = ast.parse(source, file)
    return name, tree, statements_in(tree, WHOLE.get(name))


def traced(module, path):
    """The module's code with its probes, or None if it needs none."""
    if module.partition(".")[0] not in _PACKAGES or not Path(path).is_relative_to(ROOT):
        return None
    name, tree, statements = _read(Path(path))
    if not statements:
        return None

    class Probes(ast.NodeTransformer):
        """Puts a probe before each of the statements."""

        def visit(self, node):
            self.generic_visit(node)
            if statements.get(getattr(node, "lineno", None)) is not node:
                return node
            probe = ast.parse(f"__reached__('{name}:{node.lineno}')").body[0]
            for part in ast.walk(probe):
                ast.copy_location(part, node)
            return [probe, node]

    builtins.__reached__ = _reached
    return compile(Probes().visit(tree), path, "exec", dont_inherit=True)


@cache
def _reached(place):
    with Path(os.environ[LOG]).open("a") as log:
        log.write(f"{place}\n")


def all_statements():
    """The first line of each, by `file:line`."""
    read = {name: rest for folder in _PACKAGES.values() for name, *rest in map(_read, sorted(folder.rglob("*.py")))}
    for name, parts in WHOLE.items():
        defined = {getattr(node, "name", None) for node in ast.walk(read[name][0])}
        assert defined >= set(parts), f"{name} has no {set(parts) - defined}"
    return {
        f"{name}:{line}": ast.unparse(node).splitlines()[0]
        for name, (_, statements) in read.items()
        for line, node in sorted(statements.items())
    }


def verdict(log):
    """Prints what was missed, and returns a complaint if that is too much."""
    statements, reached = all_statements(), set(log.read_text().split()) if log.exists() else set()
    missed = {place: text for place, text in statements.items() if place not in reached}
    percent = 100 * (1 - len(missed) / len(statements))
    print(f"Executed {percent:.1f}% of the {len(statements)} statements that only a GPU reaches. The rest:")
    for place, text in missed.items():
        print(f"  {place}: {text[:100]}")
    return 0 if percent >= MIN_PERCENT else f"That is under {MIN_PERCENT}%."
