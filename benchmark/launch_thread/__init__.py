"""The benchmark of the kernel-launching thread during hand-offs."""
