from unit.kernels.conftest import seeded, target

__all__ = ["seeded", "target"]
