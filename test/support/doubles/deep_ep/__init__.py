"""A double of DeepEP 2.1's `Buffer` on gloo. It refuses what the library refuses, and leaves junk where that may.

Put the folder above on PYTHONPATH. For tiny models, DEEP_EP_DOUBLE_HIDDEN_SIZES lists more hidden sizes for low-latency
mode, with commas between.
"""

from .buffer import Buffer
from .limits import Config, topk_idx_t

__all__ = ["Buffer", "Config", "topk_idx_t"]
