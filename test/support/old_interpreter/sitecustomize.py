"""Under Triton 3.6 this folder is on the PYTHONPATH of the processes that tests start."""

import scalar_indices

scalar_indices.install()
