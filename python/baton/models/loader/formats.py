"""Finds the format in which a checkpoint stores a weight, and the tensors that this needs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from baton.layers.quantization.base import PLAIN_DTYPES, QuantMethod
from baton.models.loader.source import StoredTensor


class Expected(NamedTuple):
    """What one of a weight's stored tensors must be."""

    suffix: str
    shape: tuple[int, ...]
    dtypes: Collection[str]

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether a stored shape matches. Libraries give scales more or fewer dimensions of size 1."""
        if not self.suffix and self.shape != (1,):
            return shape == self.shape
        return [size for size in shape if size != 1] == [size for size in self.shape if size != 1]

    def accepts(self, tensor: StoredTensor | None) -> bool:
        return tensor is not None and tensor.dtype in self.dtypes and self.has_shape(tensor.shape)


def tensor_name(weight: str, suffix: str) -> str:
    return (weight.rpartition(".")[0] if suffix.startswith(".") else weight) + suffix


def expected_tensors(method: QuantMethod, name: str, shape: tuple[int, ...]) -> dict[str, Expected]:
    shapes = method.stored_shapes(shape).items()
    return {tensor_name(name, suffix): Expected(suffix, each, method.stored_dtypes(suffix)) for suffix, each in shapes}


def method_of_tensor(
    quant: QuantMethod, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]
) -> QuantMethod | None:
    """The method of the scheme in which a weight is stored, or None if it is plain.

    Of the schemes whose tensors are all there, the one with the most wins. If there is no such scheme, the closest
    does, so that the loader's check names what is wrong.
    """
    if len(shape) < 2 or name not in stored or stored[name].dtype in PLAIN_DTYPES:
        return None
    methods = [method for method in (quant, *quant.others) if stored[name].dtype in method.stored_dtypes("")]

    def fit(method: QuantMethod) -> tuple[bool, int, int]:
        expected = expected_tensors(method, name, shape)
        matches = [each.accepts(stored.get(own)) for own, each in expected.items()]
        return all(matches), sum(matches), sum(own in stored for own in expected)

    return max(methods, key=fit) if len(methods) > 1 else next(iter(methods), None)
