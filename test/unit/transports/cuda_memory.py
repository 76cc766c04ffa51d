import torch

from baton.disaggregation.transports.tensor_memory import TensorMemory
from unit.transports.peers import BLANK

MARGIN_BYTES = 4096


class CudaMemory(TensorMemory):
    """It starts inside its allocation, as a tensor from the caching allocator may."""

    def __init__(self, values, device):
        self._values = torch.zeros(MARGIN_BYTES + len(values), dtype=torch.uint8, device=device)[MARGIN_BYTES:]
        self._values.copy_(torch.from_numpy(values))
        torch.cuda.synchronize(device)
        super().__init__(self._values)

    def values(self, start=0, stop=None):
        return self._values[start:stop].cpu().numpy()

    def blank(self):
        self._values.fill_(BLANK)
        torch.cuda.current_stream(self._values.device).synchronize()
