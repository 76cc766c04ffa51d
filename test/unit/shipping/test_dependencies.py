"""The ranges in pyproject.toml, and the pins in constraints.txt."""

import itertools
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.commands import ROOT

FILE = tomllib.loads((ROOT / "pyproject.toml").read_text())
LISTS = FILE["build-system"]["requires"], FILE["project"]["dependencies"]
RANGES = [
    each
    for each in map(Requirement, itertools.chain(*LISTS, *FILE["project"]["optional-dependencies"].values()))
    if each.name != FILE["project"]["name"]
]


def test_every_dependency_has_an_upper_bound():
    assert {"setuptools", "tokenizers", "flashinfer-python", "pytest"} <= {each.name for each in RANGES}
    assert [str(each) for each in RANGES if "<" not in {bound.operator for bound in each.specifier}] == []


def test_every_pin_is_one_version_within_its_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {}
    for pin in (Requirement(line) for line in lines if line and not line.startswith("#")):
        assert [bound.operator for bound in pin.specifier] == ["=="], pin
        pins[canonicalize_name(pin.name)] = next(iter(pin.specifier)).version
    pinned = [(each, pins[name]) for each in RANGES if (name := canonicalize_name(each.name)) in pins]
    assert {canonicalize_name(Requirement(each).name) for each in FILE["project"]["dependencies"]} <= pins.keys()
    assert [(str(each), version) for each, version in pinned if version not in each.specifier] == []
