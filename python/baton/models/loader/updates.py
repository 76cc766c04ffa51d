"""Replaces a running model's weights. All is staged first, so an update that fails changes nothing."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from baton.device.host_memory import check_host_room
from baton.layers.quantization.base import QuantMethod, map_tensors
from baton.models.config import ModelConfig
from baton.models.decoder.embedding import EMBEDDING, HEAD
from baton.models.loader.checkpoint import own_name, read_checkpoint
from baton.models.loader.digest import Terms
from baton.models.loader.formats import method_of_tensor
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.source import StoredTensor
from baton.models.loader.weights import (
    assemble,
    check_fit,
    describe_mismatch,
    dtype_name,
    fill_slot,
    load_weights,
    name_and_modules,
    read_tensor,
    slot_tensors,
    spare_tensors,
)
from baton.models.parameters import Parameters, WeightSlot
from baton.utils.errors import StartupError

T = TypeVar("T")

_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"
_HOST = torch.device("cpu")


class Updater:
    """The weight updater of one rank: stages new weights, then commits or discards them."""

    def __init__(self, parameters: Parameters, config: ModelConfig, sharing: Sharing) -> None:
        self._parameters = parameters
        self._config = config
        self._sharing = sharing
        self._staged: dict[str, WeightSlot] | None = None
        self._outgrown: list[Tensor] = []  # a CPU's 16-bit weights that would round their staged values

    @torch.inference_mode()
    def stage_checkpoint(self, folder: Path, ranks_on_host: int) -> Terms:
        """Stages a checkpoint in host memory, since the device has no room for a second copy."""
        stored = self._tied_alike(read_checkpoint(folder, self._config), read_tensor)
        incoming, hasher = replace(self._parameters, stored=stored), Hasher(self._sharing)
        check_fit(folder, incoming)
        incoming.slots = {name: self._blank(slot, _HOST, stored[name].dtype) for name, slot in incoming.slots.items()}
        check_host_room(ranks_on_host * incoming.size_bytes, "Staging the weights")
        load_weights(incoming, hasher)
        self._stage(incoming.slots, ranks_on_host)
        return hasher.finish()

    @torch.inference_mode()
    def stage_tensors(self, given: Mapping[str, Tensor], ranks_on_host: int = 1) -> Terms:
        """Takes whole tensors, under the names that a checkpoint gives them, and stages each where it is."""
        named = {name: tensor for stored, tensor in given.items() if (name := own_name(stored, self._config))}
        tensors, slots, skipped = self._tied_alike(named, lambda tensor: tensor), {}, set(self._parameters.skipped)
        hasher, quant = Hasher(self._sharing), self._parameters.quant.for_stored(map(dtype_name, tensors.values()))
        described = {
            name: StoredTensor(name, Path(), dtype_name(t), tuple(t.shape), 0, t.nbytes) for name, t in tensors.items()
        }
        for name in tensors:
            if (slot := self._parameters.slots.get(name)) is not None:
                reader = method_of_tensor(quant, name, slot.shape, described)
                skipped.update(_check_given(name, slot, reader, described), spare_tensors(name, reader))
                weight = assemble(name, slot, reader, tensors.__getitem__)
                slots[name] = self._blank(slot, tensors[name].device, dtype_name(tensors[name]))
                hasher.add_slot(name, slot, weight)
                fill_slot(name, slots[name], weight, reader, self._parameters.device)
        if unknown := [name for name in tensors if skipped.isdisjoint(name_and_modules(name))]:
            raise StartupError(
                f"The model has no tensor {unknown[0]!r}; use the names of the checkpoint that it loaded."
            )
        self._stage(slots, ranks_on_host)
        return hasher.finish()

    @torch.inference_mode()
    def commit(self) -> bool:
        """Returns whether weights have moved, which outdates graphs."""
        slots, outgrown = self._staged, self._outgrown
        assert slots is not None
        self.discard()
        self._parameters.unseal()
        self._parameters.widen(outgrown)
        for held, new in self._pairs(slots):
            held.copy_(new)
        self._parameters.seal()
        return bool(outgrown)

    def discard(self) -> None:
        self._staged, self._outgrown = None, []

    def _stage(self, slots: dict[str, WeightSlot], ranks_on_host: int) -> None:
        pairs = ((held, new) for held, new in self._pairs(slots) if held.dtype != new.dtype)
        outgrown = [held for held, new in pairs if not torch.equal(new.to(held.dtype).to(new.dtype), new)]
        # Each doubles with all that is fused or stacked with it, and both copies of one exist for a moment.
        storages = (held.untyped_storage() for held in outgrown)
        if sizes := list({storage.data_ptr(): storage.nbytes() for storage in storages}.values()):
            check_host_room(ranks_on_host * (sum(sizes) + max(sizes)), "Widening the weights to fp32")
        self._staged, self._outgrown = slots, outgrown

    def _blank(self, slot: WeightSlot, device: torch.device, given_dtype: str) -> WeightSlot:
        """Where a slot's new values are staged. They are rounded no further than to the type of activations."""

        def empty(tensor: Tensor) -> Tensor:
            would_round = tensor.itemsize == 2 and dtype_name(tensor) != given_dtype
            is_widened = would_round and self._parameters.dtype == torch.float32
            return torch.empty(tensor.shape, dtype=torch.float32 if is_widened else tensor.dtype, device=device)

        return replace(slot, parts=[replace(part, target=map_tensors(part.target, empty)) for part in slot.parts])

    def _pairs(self, slots: Mapping[str, WeightSlot]) -> Iterator[tuple[Tensor, Tensor]]:
        for name, staged in slots.items():
            for part, new in zip(self._parameters.slots[name].parts, staged.parts, strict=True):
                yield from zip(part.tensors, new.tensors, strict=True)

    def _tied_alike(self, tensors: dict[str, T], read: Callable[[T], Tensor]) -> dict[str, T]:
        """A tied head may come under both its names or either, whichever the loaded checkpoint had."""
        if not self._config.tie_word_embeddings:
            return tensors
        if _HEAD in self._parameters.stored:
            return {_HEAD: tensors[_EMBEDDING]} | tensors if _EMBEDDING in tensors else tensors
        if _HEAD not in tensors:
            return tensors
        has_head = f"{HEAD}." not in self._parameters.skipped
        if has_head and _EMBEDDING in tensors and not torch.equal(read(tensors[_HEAD]), read(tensors[_EMBEDDING])):
            raise StartupError(
                f"{_HEAD} differs from {_EMBEDDING}, and would be ignored, since this worker has tied the two; "
                "start it from a checkpoint that stores a head."
            )
        return {_EMBEDDING: tensors[_HEAD]} | {name: tensor for name, tensor in tensors.items() if name != _HEAD}


def _check_given(
    name: str, slot: WeightSlot, reader: QuantMethod | None, given: Mapping[str, StoredTensor]
) -> list[str]:
    """Checks the tensors that a trainer has sent for a weight, and returns their names."""
    expected = slot_tensors(name, slot, reader)
    for own, each in expected.items():
        if own not in given:
            raise StartupError(f"{name} must be plain floats, or be quantized and come with {own} in the same call.")
        if fault := describe_mismatch(given[own], each):
            raise StartupError(f"{own} {fault}.")
    return list(expected)
