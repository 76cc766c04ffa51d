"""Storages on the device and in pinned memory, and copies between them."""

import torch

from simulated_gpu import streams
from simulated_gpu.allocator import allocator
from simulated_gpu.state import fault, plain_torch, process, use

CPU = torch.device("cpu")
MAX_COMPUTED_INTEGERS = 2**18  # in a tensor, without values
_storage_at = torch._C._construct_storage_from_data_pointer
_registered = set()  # the address and size of each storage that has been pinned in place


class Marks:
    """What is added to torch's storages. Torch keeps a storage's Python object for as long as any tensor uses it."""

    is_on_device = False
    is_page_locked = False
    downloads = ()  # the byte ranges of those into it that are still queued

    @property
    def device(self):
        return torch.device("cuda", process.index) if self.is_on_device else torch._C.StorageBase.device.__get__(self)

    def resize_(self, size_bytes):
        if not self.is_on_device:
            return torch._C.StorageBase.resize_(self, size_bytes)
        assert not (size_bytes and self.nbytes()), "the simulator only empties storages, and refills them"
        other = new_storage(size_bytes)
        self._swap_data_ptr_(other)
        self.allocation = other.allocation
        return self


def is_on_device(tensor):
    return tensor.layout is torch.strided and tensor.untyped_storage().is_on_device


def is_pinned(tensor):
    storage = tensor.untyped_storage()
    return storage.is_page_locked or (
        not storage.is_on_device and (storage.data_ptr(), storage.nbytes()) in _registered
    )


def is_small_and_integral(tensor):
    return not tensor.is_floating_point() and tensor.numel() <= MAX_COMPUTED_INTEGERS


def storage_at(address, device, size_bytes):
    storage = _storage_at(address, CPU, size_bytes)
    if device.type == "cuda":
        use(device)
        storage.is_on_device = True
    return storage


def new_storage(size_bytes):
    allocation = allocator().allocate(size_bytes)
    storage = _storage_at(allocation.address, CPU, size_bytes)
    storage.is_on_device, storage.allocation = True, allocation
    return storage


def new_like(meta):
    """A tensor on the device with the layout of one on the meta device."""
    return _over(new_storage(meta.untyped_storage().nbytes()), meta)


def borrowed(tensor):
    """What queued work holds of a tensor: on the device only an address, which keeps nothing alive."""
    storage = tensor.untyped_storage()
    if not storage.is_on_device:
        return tensor
    if tensor.numel() and not storage.nbytes():
        raise fault("An illegal memory access: the tensor's storage has been emptied.")
    return _over(_storage_at(storage.data_ptr(), CPU, storage.nbytes()), tensor)


def _over(storage, like):
    return torch.empty(0, dtype=like.dtype, device=CPU).set_(storage, like.storage_offset(), like.shape, like.stride())


def as_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def pin(tensor):
    streams.refuse_in_capture("Pinning memory")
    tensor.untyped_storage().is_page_locked = True
    return tensor


def register(address, size_bytes, flags):
    """Stands in for `cudaHostRegister`, and returns its error code."""
    streams.refuse_in_capture("Pinning memory")
    use()
    if not size_bytes:
        return 1  # cudaErrorInvalidValue
    _registered.add((address, size_bytes))
    return 0


def check_arrived(tensor):
    if tensor.layout is torch.strided and (downloads := tuple(tensor.untyped_storage().downloads)):
        start, stop = _extent_of(tensor)
        if any(start < other_stop and other_start < stop for other_start, other_stop in downloads):
            raise fault("The host uses a result before it has waited for the copy from the device.")


def _extent_of(tensor):
    """From its first byte to just past its last, in its storage."""
    with plain_torch():
        start = tensor.storage_offset()
        last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return start * tensor.itemsize, (last + 1) * tensor.itemsize


def move(tensor, device, dtype=None, non_blocking=False):
    """From the host to the device, or back."""
    with plain_torch():
        like = as_meta(tensor).to(dtype or tensor.dtype, copy=True)
        if device.type == "cuda":
            use(device)
            return copy(new_like(like), tensor, non_blocking)
        target = torch.zeros_like(like, device=CPU)
        return copy(pin(target) if non_blocking else target, tensor, non_blocking)


def copy(target, source, non_blocking=False):
    """Between the host and the device."""
    source.expand_as(target)
    if not target.numel():
        return target
    streams.refuse_in_capture("A copy between the host and the device")
    if is_on_device(target):
        _upload(borrowed(target), source)
    else:
        _download(target, borrowed(source))
    if not non_blocking or not (is_on_device(target) or is_pinned(target)):
        streams.wait("A blocking copy")
    return target


def _upload(target, source):
    """The driver stages pageable memory at once. Pinned memory is read only when the stream gets there."""
    check_arrived(source)
    is_computed = process.has_values or is_small_and_integral(target)
    staged = source.clone() if is_computed or is_pinned(source) else None

    def work():
        if is_pinned(source) and not torch.equal(_bytes_of(source), _bytes_of(staged)):
            raise fault("A pinned buffer was refilled while a copy from it was in flight.")
        if is_computed:
            target.copy_(staged)

    streams.launch(work, work)


def _download(target, source):
    is_computed, extent = process.has_values or is_small_and_integral(source), _extent_of(target)
    downloads = vars(target.untyped_storage()).setdefault("downloads", [])
    downloads.append(extent)

    def work():
        downloads.remove(extent)
        if is_computed:
            target.copy_(source)

    streams.launch(work, work)


def _bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)
