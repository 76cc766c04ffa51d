"""Python runs this in each process that starts with a simulated host's environment."""

from simulated_gpu.install import install

install()
