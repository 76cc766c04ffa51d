"""Python runs this in each process that starts with a simulated host's environment."""

from importlib import import_module
from importlib.util import find_spec

from simulated_gpu.install import install

if find_spec("scalar_indices"):  # this file hides the sitecustomize.py beside that one
    import_module("scalar_indices").install()
install()
