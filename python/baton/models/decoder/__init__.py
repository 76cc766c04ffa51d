"""The decoder-only transformer that all families share.

A sublayer takes the output of the one before, and the residual stream. It begins with the norm that adds the two, so
that this can be fused into its first GEMM. It returns its rank's term of the all-reduce, and the residual stream.
"""
