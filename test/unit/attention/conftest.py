"""The attention tests run on the targets of the kernel tests."""

from unit.kernels.conftest import seeded, target

__all__ = ["seeded", "target"]
