"""The chaos benchmark: streamed load while workers are killed and frozen."""
