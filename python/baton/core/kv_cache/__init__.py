"""The KV cache as the scheduler sees it: block numbers and layouts, but no tensors."""
