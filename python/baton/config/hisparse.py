"""The options of `--hisparse-config`, which have SGLang's names and defaults."""

from typing import Annotated

import msgspec

from baton.utils.errors import StartupError
from baton.utils.flags import json_object

_Keys = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_EXAMPLE = """like '{"top_k": 2048, "device_buffer_size": 4096, "host_to_device_ratio": 8}'"""


class HiSparseConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How HiSparse divides a model's keys between the device and the host."""

    top_k: _Keys | None = None  # only repeats the model's
    device_buffer_size: _Keys | None = None  # keys for each row and layer
    host_to_device_ratio: Annotated[float, msgspec.Meta(ge=1, le=1 << 20)] = 2
    swap_in_block_size: int | None = None  # tunes SGLang's kernel, and has no effect

    def buffer_size(self, top_k: int) -> int:
        """The size of a hot buffer, for a model that attends to `top_k` keys."""
        if self.top_k not in (None, top_k):
            raise StartupError(f"--hisparse-config has a top_k of {self.top_k}; give the model's {top_k}, or none.")
        if (size := self.device_buffer_size or 2 * top_k) < top_k:
            raise StartupError(f"--hisparse-config needs a device_buffer_size of at least the top_k, which is {top_k}.")
        return size


def read_hisparse(is_enabled: bool, text: str) -> HiSparseConfig | None:
    """Checks the values of `--enable-hisparse` and `--hisparse-config`. It returns None if HiSparse is off."""
    options = json_object(text, f"--hisparse-config must be a JSON object, {_EXAMPLE}.")
    if options and not is_enabled:
        raise StartupError("--hisparse-config needs --enable-hisparse.")
    try:
        return msgspec.convert(options, HiSparseConfig) if is_enabled else None
    except msgspec.ValidationError as error:
        raise StartupError(f"--hisparse-config is wrong ({error}); it should be {_EXAMPLE}.") from None
