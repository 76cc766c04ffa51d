"""A simulated CUDA device, on which a CPU runs the code that is written for a GPU.

Tensors stay plain CPU tensors, and one is on the device if its storage is marked so. Work for the device is queued
with raw addresses, and a stream runs only when something waits for it. That is the latest that a real GPU may run it,
so a missing wait always shows.

With values, operators run on the CPU and Triton's kernels in its interpreter. Without, only operators on small integer
tensors run, so lengths and tables are right, while real shapes and 80 GB cost nothing.

Only `hooks.py`, `gpu_only.py` and `gpu_tests.py` know Baton.
"""
