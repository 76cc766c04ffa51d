"""Replaces a running model's weights. All is staged first, so an update that fails changes nothing."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from baton.errors import StartupError
from baton.host_memory import check_host_room
from baton.models.checkpoint import own_name, read_checkpoint, weights_digest
from baton.models.config import ModelConfig
from baton.models.decoder.vocabulary import EMBEDDING, HEAD
from baton.models.parameters import Parameters
from baton.models.slots import SCALE_SUFFIX, Part, Slot
from baton.models.weights import check_fit, fill_slot, load_weights, owners
from baton_kernel.fp8 import Fp8

T = TypeVar("T")

_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"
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
    def stage_checkpoint(self, folder: Path, ranks_on_host: int) -> str:
        """In host memory: the device has no room for a second copy. Returns the digest that it would have."""
        stored = read_checkpoint(folder, self._config)
        incoming = replace(self._parameters, stored=self._tied_alike(stored))
        check_fit(folder, incoming)
        check_host_room(ranks_on_host * self._parameters.size_bytes, "Staging the weights")
        incoming.slots = {name: _blank(slot, _HOST) for name, slot in incoming.slots.items()}
        load_weights(incoming)
        sampled = weights_digest(stored)
        whole = weights_digest(stored, reads_all=True) if sampled == self._origin.sampled else ""
        self._staged = incoming.slots, _Origin(sampled, whole)
        return self._staged[1].digest

    @torch.inference_mode()
    def stage_tensors(self, given: Mapping[str, Tensor]) -> str:
        """Takes whole tensors, under the names that a checkpoint gives them, and stages each where it is."""
        named = {name: tensor for stored, tensor in given.items() if (name := own_name(stored, self._config))}
        tensors, slots, elsewhere = self._tied_alike(named), {}, set(self._parameters.elsewhere)
        for name in tensors:
            if (slot := self._parameters.slots.get(name)) is not None:
                slots[name] = _blank(slot, tensors[name].device)
                fill_slot(slots[name], self._checked(name, slot, tensors), self._parameters)
            elif name.endswith(SCALE_SUFFIX) and name.removesuffix(SCALE_SUFFIX) in tensors:
                continue
            elif elsewhere.isdisjoint(owners(name)):
                raise StartupError(f"The model has no tensor {name!r}; use the names of the checkpoint that it loaded.")
        sums = dict(self._origin.tensors) | {name: _checksum(tensor) for name, tensor in named.items()}
        self._staged = slots, replace(self._origin, tensors=tuple(sorted(sums.items())))
        return self._staged[1].digest

    @torch.inference_mode()
    def has_staged_what_it_holds(self) -> bool:
        """If that is so on every rank, the digest must stay: peers that were not told to load again still match."""
        assert self._staged is not None
        slots, origin = self._staged
        if not origin.whole or origin.tensors:
            return False
        self._parameters.unseal()
        is_same = all(
            torch.equal(held.cpu().view(torch.uint8), new.view(torch.uint8)) for held, new in self._pairs(slots)
        )
        self._parameters.seal()
        return is_same

    @torch.inference_mode()
    def commit(self) -> None:
        assert self._staged is not None
        (slots, self._origin), self._staged = self._staged, None
        self._parameters.unseal()
        for held, new in self._pairs(slots):
            held.copy_(new)
        self._parameters.seal()

    def discard(self) -> None:
        self._staged = None

    def _pairs(self, slots: Mapping[str, Slot]) -> Iterator[tuple[Tensor, Tensor]]:
        for name, staged in slots.items():
            for part, new in zip(self._parameters.slots[name].parts, staged.parts, strict=True):
                yield from zip(part.tensors, new.tensors, strict=True)

    def _tied_alike(self, tensors: dict[str, T]) -> dict[str, T]:
        """A tied head may come under both its names or one, whichever the loaded checkpoint had."""
        if not self._config.tie_word_embeddings:
            return tensors
        if _HEAD not in self._parameters.stored:
            return {name: tensor for name, tensor in tensors.items() if name != _HEAD}
        return {_HEAD: tensors[_EMBEDDING]} | tensors if _EMBEDDING in tensors else tensors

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
