"""Replaces a running model's weights. All is staged first, so an update that fails changes nothing."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from torch import Tensor

from baton.errors import StartupError
from baton.models.checkpoint import own_name, read_checkpoint, weights_digest
from baton.models.config import ModelConfig
from baton.models.decoder.vocabulary import HEAD
from baton.models.parameters import Parameters
from baton.models.slots import SCALE_SUFFIX, Part, Slot
from baton.models.weights import check_fit, fill_slot, load_weights, owners
from baton_kernel.fp8 import Fp8

_HOST = torch.device("cpu")
_SUMMED_RUN = 1024


@dataclass(frozen=True)
class _Origin:
    """Where the weights came from: a checkpoint, and then single tensors. Every rank knows all of it."""

    sampled: str
    whole: str = ""  # only if the sample could not tell this checkpoint from the one before
    tensors: tuple[tuple[str, str], ...] = ()

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32] if self.whole or self.tensors else self.sampled


class Updater:
    def __init__(self, parameters: Parameters, config: ModelConfig) -> None:
        self._parameters = parameters
        self._config = config
        self._origin = _Origin(weights_digest(parameters.stored) if parameters.stored else "dummy")
        self._staged: tuple[dict[str, Slot], _Origin] | None = None

    @property
    def digest(self) -> str:
        return self._origin.digest

    @torch.inference_mode()
    def stage_checkpoint(self, folder: Path, ranks_on_host: int) -> None:
        """In host memory: the device has no room for a second copy."""
        stored = read_checkpoint(folder, self._config)
        if self._is_tied:
            stored.pop(f"{HEAD}.weight", None)
        check_fit(folder, replace(self._parameters, stored=stored))
        needed_bytes = ranks_on_host * sum(tensor.nbytes for tensor in self._parameters.tensors())
        if needed_bytes > (total_bytes := psutil.virtual_memory().available):
            raise StartupError(
                f"Staging the weights takes {needed_bytes} bytes of host memory; {total_bytes} are free."
            )
        slots = {name: _blank(slot, _HOST) for name, slot in self._parameters.slots.items()}
        load_weights(replace(self._parameters, stored=stored, slots=slots))
        sampled = weights_digest(stored)
        whole = weights_digest(stored, reads_all=True) if sampled == self._origin.sampled else ""
        self._staged = slots, _Origin(sampled, whole)

    @torch.inference_mode()
    def stage_tensors(self, given: Mapping[str, Tensor]) -> None:
        """Takes whole tensors, under the names that a checkpoint gives them."""
        tensors = {name: tensor for stored, tensor in given.items() if (name := own_name(stored, self._config))}
        if self._is_tied:
            tensors.pop(f"{HEAD}.weight", None)
        slots, elsewhere = {}, set(self._parameters.elsewhere)
        for name in tensors:
            if (slot := self._parameters.slots.get(name)) is not None:
                slots[name] = _blank(slot, self._parameters.device)
                fill_slot(slots[name], self._checked(name, slot, tensors), self._parameters)
            elif name.endswith(SCALE_SUFFIX) and name.removesuffix(SCALE_SUFFIX) in tensors:
                continue
            elif elsewhere.isdisjoint(owners(name)):
                raise StartupError(f"The model has no tensor {name!r}; use the names of the checkpoint that it loaded.")
        sums = dict(self._origin.tensors) | {name: _checksum(tensor) for name, tensor in tensors.items()}
        self._staged = slots, replace(self._origin, tensors=tuple(sorted(sums.items())))

    @torch.inference_mode()
    def commit(self) -> None:
        assert self._staged is not None
        (slots, self._origin), self._staged = self._staged, None
        self._parameters.unseal()
        while slots:
            name, staged = slots.popitem()
            for part, new in zip(self._parameters.slots[name].parts, staged.parts, strict=True):
                for target, source in zip(part.tensors, new.tensors, strict=True):
                    target.copy_(source)
        self._parameters.seal()

    def discard(self) -> None:
        self._staged = None

    @property
    def _is_tied(self) -> bool:
        """A trainer's state has a tied head under both its names."""
        return self._config.tie_word_embeddings and f"{HEAD}.weight" not in self._parameters.stored

    def _checked(self, name: str, slot: Slot, tensors: Mapping[str, Tensor]) -> Tensor | Fp8:
        tensor, scales, (down, across) = tensors[name], tensors.get(name + SCALE_SUFFIX), self._parameters.fp8.block
        if tensor.shape != slot.shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, not {list(slot.shape)}.")
        if scales is None and tensor.is_floating_point() and tensor.itemsize > 1:
            return tensor
        if scales is not None and tensor.dtype == torch.float8_e4m3fn and tensor.dim() > 1:
            *stack, rows, columns = slot.shape
            if scales.shape == (*stack, -(-rows // down), -(-columns // across)):
                return Fp8(tensor, scales.float(), (down, across))
        raise StartupError(f"{name} must be plain floats, or FP8 that comes with its block scales in the same call.")


def _blank(slot: Slot, device: torch.device) -> Slot:
    def like(part: Part) -> Part:
        values, *scales = (torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in part.tensors)
        return replace(
            part, target=Fp8(values, scales[0], part.target.block) if isinstance(part.target, Fp8) else values
        )

    return replace(slot, parts=[like(part) for part in slot.parts])


def _checksum(tensor: Tensor) -> str:
    """Covers every byte, and is summed on the device along two axes, so that changes hardly ever cancel."""
    words = tensor.reshape(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    whole = len(words) - len(words) % _SUMMED_RUN
    grid = words[:whole].view(-1, _SUMMED_RUN)
    sums = torch.cat([grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32), words[whole:].int()])
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()[:32]
