"""The benchmark of one tensor-parallel rank of DeepSeek-V3.1."""
