"""The manual's tour of the code names files and functions that exist, and the source says what each part is."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SOURCE = ROOT / "python/baton"
TOUR = re.findall(r"`([\w/]+\.py)`((?:(?:,| and) `[\w.]+(?<!\.py)`)+)", (ROOT / "docs/architecture.md").read_text())


def defined_in(file):
    tree = ast.parse(file.read_text())
    named = [node for node in tree.body if hasattr(node, "name")]
    methods = {f"{node.name}.{inner.name}" for node in named for inner in node.body if hasattr(inner, "name")}
    return {node.name for node in named} | methods


def test_the_tour_names_what_exists():
    assert len(TOUR) > 25
    wrong = {
        (file, name) for file, names in TOUR for name in set(re.findall("`(.+?)`", names)) - defined_in(SOURCE / file)
    }
    assert not wrong


@pytest.mark.parametrize("package", [SOURCE, ROOT / "sgl-kernel/baton_kernel"], ids=lambda path: path.name)
def test_every_module_and_class_says_what_it_is(package):
    silent = []
    for file in package.rglob("*.py"):
        tree = ast.parse(file.read_text())
        for node in [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))] if tree.body else []:
            if (ast.get_docstring(node) or "It").split()[0] in ("It", "Its", "Those", "They", "Of"):
                silent.append((str(file.relative_to(ROOT)), getattr(node, "name", "")))
    assert not silent
