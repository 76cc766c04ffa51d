"""The 4-bit formats as they are published. Each says how its tensors become a `Quantized`, which the kernels take."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.layers.quantization.base import Shapes, Weight, map_tensors
from baton.layers.quantization.weight_only import WeightOnlyMethod
from baton.utils.errors import StartupError
from baton_kernel.quantized import Quantized, as_floats, nibbles

_PER_WORD = 8


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of a 4-bit matrix, or of a stack of them, as a checkpoint has them."""

    values: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    factor: Tensor | None = None
    groups: Tensor | None = None

    def __getitem__(self, index: int) -> "StoredMatrix":
        matrix: StoredMatrix = map_tensors(self, lambda tensor: tensor[index])
        return matrix


class FourBitMethod(WeightOnlyMethod):
    """A 4-bit format. It only reads checkpoints, since good rounding to so few bits needs calibration."""

    @abstractmethod
    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        """Converts some rows of a stored matrix to the kernels' layout, on `device` if that is faster than the host."""

    def load_weight(
        self, target: Weight, source: Weight, rows: range, columns: range | None, device: torch.device
    ) -> None:
        if isinstance(source, Tensor):
            raise StartupError("it is not quantized, and Baton cannot round it to 4 bits")
        found = self.decode(source, slice(rows.start, rows.stop), device)
        taken = columns or range(found.shape[1])
        if found.groups is not None and not 0 <= found.groups.min() <= found.groups.max() < found.scales.shape[1]:
            raise StartupError("its g_idx names a group that has no scale")
        if isinstance(target, Tensor):
            target.copy_(
                map_tensors(found, lambda part: part.to(device)).dequantize(target.dtype)[:, taken.start : taken.stop]
            )
            return
        if getattr(target, "code", None) != found.code or target.tensors.keys() != found.tensors.keys():
            raise StartupError("it has another scheme than the weight that it would replace")
        target.values.copy_(found.values[:, taken.start // 2 : taken.stop // 2])
        groups: Tensor | slice = slice(None)
        if found.groups is None:
            groups = torch.arange(taken.start, taken.stop, target.group_size, device=found.scales.device)
            groups //= found.group_size
        else:
            target.groups.copy_(found.groups[:, taken.start : taken.stop])
        scales = found.scales if found.scales.dtype == target.scales.dtype else as_floats(found.scales)
        target.scales.copy_(scales[:, groups])
        if found.zeros is not None:
            target.zeros.copy_(found.zeros[:, groups])
        if found.factors is not None:
            target.factors.copy_(found.factors)

    def _count_groups(self, columns: int) -> int:
        return cdiv(columns, self.group_size or columns)

    def _quantized(self, values: Tensor, scales: Tensor, **others: Tensor | None) -> Quantized:
        plain = Quantized(values, scales, None, None, None, self.code, self.group_size or 2 * values.shape[1])
        return replace(plain, **others)  # type: ignore[arg-type]


class Nvfp4Method(FourBitMethod):
    """NVFP4: e2m1 under an e4m3 scale for 16 columns, and one for the tensor, by which compressed-tensors divides."""

    code, scale_dtype, has_factors, group_size = "e2m1", torch.float8_e4m3fn, True, 16
    stored_dtype = "U8"

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        *rows, columns = shape
        scales = *rows, self._count_groups(columns)
        return {"": (*rows, columns // 2), "_scale": scales, self.settings["suffix"]: shape[:-2]}

    def stored_dtypes(self, suffix: str) -> Collection[str]:
        return ("F8_E4M3",) if suffix == "_scale" else super().stored_dtypes(suffix)

    def assemble(self, tensors: Mapping[str, Tensor]) -> StoredMatrix:
        return StoredMatrix(tensors[""], tensors["_scale"], factor=tensors[self.settings["suffix"]])

    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        assert stored.factor is not None
        values, factor = stored.values[rows], stored.factor.float() ** (-1 if self.settings["divides"] else 1)
        return self._quantized(values, stored.scales[rows], factors=factor.expand(len(values), 1))


class Mxfp4Method(FourBitMethod):
    """MXFP4: e2m1 under a power of two for 32 columns. gpt-oss gives each group's bytes a dimension of their own."""

    code, scale_dtype, group_size = "e2m1", torch.uint8, 32

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        *rows, columns = shape
        scales = *rows, self._count_groups(columns)
        return {
            "": (*scales, 16) if self.settings.get("in_blocks") else (*rows, columns // 2),
            self.settings["suffix"]: scales,
        }

    def stored_dtypes(self, suffix: str) -> Collection[str]:
        return ("U8", "F8_E8M0") if suffix else ("U8", "I8")

    def assemble(self, tensors: Mapping[str, Tensor]) -> StoredMatrix:
        values, scales = (tensors[suffix].view(torch.uint8) for suffix in ("", self.settings["suffix"]))
        return StoredMatrix(values.flatten(scales.dim() - 1), scales)

    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        return self._quantized(stored.values[rows], stored.scales[rows])


class _Int4Method(FourBitMethod):
    """Unsigned 4-bit integers, eight to a word, of which the zero points are too."""

    code = "int4"
    stored_dtype = "I32"

    def stored_dtypes(self, suffix: str) -> Collection[str]:
        return super().stored_dtypes(suffix) if "scale" in suffix else ("I32", "I64") if "g_idx" in suffix else ("I32",)


class CompressedInt4Method(_Int4Method):
    """The INT4 of compressed-tensors, which packs codes along a row and zero points along a column."""

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        *stack, rows, columns = shape
        groups = self._count_groups(columns)
        shapes = {"": (*stack, rows, cdiv(columns, _PER_WORD)), "_scale": (*stack, rows, groups)}
        shapes |= {"_zero_point": (*stack, cdiv(rows, _PER_WORD), groups)} if self.settings["has_zeros"] else {}
        return shapes | ({"_g_idx": (*stack, columns)} if self.settings["has_groups"] else {})

    def assemble(self, tensors: Mapping[str, Tensor]) -> StoredMatrix:
        return StoredMatrix(tensors[""], tensors["_scale"], tensors.get("_zero_point"), groups=tensors.get("_g_idx"))

    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        zeros = None if stored.zeros is None else nibbles(stored.zeros.T).T[rows]
        groups = None if stored.groups is None else stored.groups[None]
        return self._quantized(stored.values[rows].view(torch.uint8), stored.scales[rows], zeros=zeros, groups=groups)


class AwqMethod(_Int4Method):
    """AWQ, which stores the transpose. A word has eight outputs, the even ones first."""

    has_zeros = True

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        *stack, rows, columns = shape
        words, groups = cdiv(rows, _PER_WORD), self._count_groups(columns)
        return {"": (*stack, columns, words), ".scales": (*stack, groups, rows), ".qzeros": (*stack, groups, words)}

    def assemble(self, tensors: Mapping[str, Tensor]) -> StoredMatrix:
        return StoredMatrix(tensors[""], tensors[".scales"], tensors[".qzeros"])

    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        def unpacked(packed: Tensor) -> Tensor:
            words = packed[:, rows.start // _PER_WORD : cdiv(rows.stop, _PER_WORD)].to(device)
            in_order = torch.unflatten(nibbles(words), 1, (-1, 2, 4)).transpose(2, 3).flatten(1)
            return in_order.narrow(1, rows.start % _PER_WORD, rows.stop - rows.start).T

        assert stored.zeros is not None
        codes, scales = unpacked(stored.values), stored.scales[:, rows].to(device).T
        return self._quantized(codes[:, 0::2] | codes[:, 1::2] << 4, scales, zeros=unpacked(stored.zeros))


class GptqMethod(_Int4Method):
    """GPTQ, which stores the transpose. A word has eight inputs. Its first version stores each zero point less one."""

    has_zeros = True
    spare_suffixes = (".bias",)  # AutoGPTQ writes zeros for a layer that has none

    def stored_shapes(self, shape: tuple[int, ...]) -> Shapes:
        *stack, rows, columns = shape
        groups = self._count_groups(columns)
        shapes = {"": (*stack, cdiv(columns, _PER_WORD), rows), ".scales": (*stack, groups, rows)}
        shapes[".qzeros"] = *stack, groups, cdiv(rows, _PER_WORD)
        return shapes | ({".g_idx": (*stack, columns)} if self.settings["stores_groups"] else {})

    def assemble(self, tensors: Mapping[str, Tensor]) -> StoredMatrix:
        return StoredMatrix(tensors[""], tensors[".scales"], tensors[".qzeros"], groups=tensors.get(".g_idx"))

    def decode(self, stored: StoredMatrix, rows: slice, device: torch.device) -> Quantized:
        assert stored.zeros is not None
        # The one was taken from the whole word, so a zero point of 0 has borrowed from its neighbour.
        zeros = nibbles(stored.zeros.to(device) + 0x11111111 * self.settings["is_v1"])[:, rows].T
        values = stored.values[:, rows].to(device).T.contiguous().view(torch.uint8)
        found = self._quantized(values, stored.scales[:, rows].to(device).T, zeros=zeros)
        if stored.groups is None:
            return found
        if self.settings["has_groups"]:
            return replace(found, groups=stored.groups[None].to(device))
        if (stored.groups != torch.arange(len(stored.groups), device=stored.groups.device) // found.group_size).any():
            raise StartupError("its g_idx is not in order, although quantization_config does not set desc_act")
        return found
