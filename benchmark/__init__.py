"""Baton's benchmarks. Run one from the repository's root, as `python -m benchmark.NAME`; see docs/benchmarks.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
