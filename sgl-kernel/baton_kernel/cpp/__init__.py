"""The CPU's kernels, in C++. They compute in fp32, and widen 16-bit weights in registers.

`csrc` is built once for each instruction set, into a plain shared library that needs neither Python nor torch.
`library.py` loads the one that suits this CPU, `kernels.py` gives its kernels the references' signatures, and
`graph.py` records a step's calls so that one call of the library replays them.
"""
