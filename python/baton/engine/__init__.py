"""The step loop, its process, and the Python API."""
