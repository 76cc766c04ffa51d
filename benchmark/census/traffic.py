"""A step's memory traffic: the bytes of its launches' operands, beside the floor of those that it must read."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor, UntypedStorage

from baton_kernel.quantized import Quantized
from benchmark.census.rank import MetaRank
from benchmark.census.recorder import Launch
from benchmark.census.shapes import Step

# These operators touch only as much of their largest operand as the next one has.
_LOOK_UPS = {"embedding", "gather", "index", "index_add_", "index_put_", "index_select", "scatter_add_"}


class Traffic:
    """Counts a rank's bytes. A launch moves each operand once, and tokens choose their experts at random."""

    def __init__(self, rank: MetaRank) -> None:
        self._moe, self._dp = rank.context.config.moe, rank.context.topology.dp
        self._layout, table = rank.executor.kv_pool.layout, rank.executor.request_table
        self._weight_bytes, self._routed_bytes = Counter[UntypedStorage](), Counter[UntypedStorage]()
        targets = (part.target for slot in rank.context.parameters.slots.values() for part in slot.parts)
        self._packed = {each.values.untyped_storage() for each in targets if isinstance(each, Quantized)}
        for name, slot in rank.context.parameters.slots.items():
            for tensor in (tensor for part in slot.parts for tensor in part.tensors):
                self._weight_bytes[tensor.untyped_storage()] += tensor.nbytes
                self._routed_bytes[tensor.untyped_storage()] += tensor.nbytes * (".experts." in name)
        # Kernels read little of the tables, such as RoPE's. What they need of the KV pool is counted for the step.
        uploaded = [launch.operands[0] for launch in rank.start if launch.name == "upload"]
        tables = rank.executor.kv_pool.blocks, table.tokens, *table.blocks, *uploaded
        self._tables = {tensor.untyped_storage() for tensor in tables}

    def floor_bytes(self, step: Step, launches: Sequence[Launch]) -> int:
        """The weights that the step uses, and its requests' cache."""
        operands = (each for launch in launches for each in _operands(launch))
        used = Counter[UntypedStorage]()
        for storage, _, view_bytes in {(x.untyped_storage(), x.storage_offset(), size_bytes(x)) for x in operands}:
            used[storage] += view_bytes
        weights = used & self._weight_bytes  # the lesser of the two, since views may overlap
        weight_bytes = sum(weights[storage] * self._used_share(step, storage) for storage in weights)
        return round(weight_bytes) + self._cache_bytes(step, launches)

    def moved_bytes(self, step: Step, launches: Sequence[Launch]) -> int:
        dispatches = (launch.operands for launch in launches if launch.name == "deepep_low_latency_dispatch")
        slots, filled = 0, 0
        if self._moe and (operands := next(dispatches, None)):
            slots, filled = math.prod(operands[0].shape[:2]), len(operands[-1]) * self._moe.top_k

        def share(launch: Launch, tensor: Tensor) -> float:
            if (storage := tensor.untyped_storage()) in self._weight_bytes:
                return self._used_share(step, storage)
            if launch.kind == "torch":
                return 1
            if storage in self._tables:
                return 0
            # A row of the indexer's scores has room for the longest context.
            if launch.name.endswith(("._index_scores", "._top_k")) and tensor is launch.arguments["scores"]:
                return (step.cached_tokens + step.new_tokens) / int(launch.arguments["RATIO"] * tensor.shape[1])
            # A kernel can skip the empty slots of DeepEP's buffer, which torch's operators cannot.
            has_slots = slots and slots in (math.prod(tensor.shape[:1]), math.prod(tensor.shape[:2]))
            return filled / slots if has_slots else 1

        moved = sum(size_bytes(each) * share(launch, each) for launch in launches for each in _operands(launch))
        return round(moved) + self._cache_bytes(step, launches)

    def packed_reads(self, launches: Sequence[Launch]) -> int | None:
        """The most times that a step reads a 4-bit weight, or None if it has none.

        Each of a dense GEMM's tiles of tokens counts. Any other launch would widen it, which writes and reads it again.
        """
        reads = Counter[UntypedStorage]()
        for launch in launches:
            count = 1 if launch.name.endswith("_gemm") else 3
            if launch.name.endswith("_dense_gemm"):
                count = math.ceil(launch.arguments["tokens"] / launch.arguments["BLOCK_TOKENS"])
            reads.update(dict.fromkeys(self._packed & {each.untyped_storage() for each in launch.operands}, count))
        return max(reads.values(), default=None)

    def _used_share(self, step: Step, storage: UntypedStorage) -> float:
        """The expected share of a weight that the step reads: all but the experts that no token chooses."""
        if self._moe is None or not self._routed_bytes[storage]:
            return 1
        unchosen = (1 - self._moe.top_k / self._moe.experts) ** (self._dp * step.requests * step.new_tokens)
        return 1 - unchosen * self._routed_bytes[storage] / self._weight_bytes[storage]

    def _cache_bytes(self, step: Step, launches: Sequence[Launch]) -> int:
        """Each token's entry once, but with sparse attention only the new ones and those that a kernel is to read.

        A recurrent state is read, and written again.
        """
        total = 0.0
        for group in self._layout.groups:
            for field in group.fields:
                tokens = step.new_tokens + (0 if field.has_own_table else step.cached_tokens)
                total += len(field.layers) * field.layer_bytes(1) * (2 if group.recurrent else tokens / field.ratio)
        sets = ((launch, each) for launch in launches for each in _key_sets(launch, step.cached_tokens))
        gathered = sum(len(launch.arguments["q"]) * keys * cache[0, 0].nbytes for launch, (cache, keys) in sets)
        return round(step.requests * total) + gathered


def attended_keys(step: Step, launches: Sequence[Launch]) -> int | None:
    """The most keys that a token attends to in a layer of sparse attention, or None if there is no such layer."""
    tokens, sparse = step.cached_tokens + step.new_tokens, (x for x in launches if x.name.endswith("_attend_sparsely"))
    return max((sum(keys for _, keys in _key_sets(launch, tokens)) for launch in sparse), default=None)


def _key_sets(launch: Launch, tokens: int) -> Iterator[tuple[Tensor, int]]:
    """Each field that sparse attention or its indexer reads, and the keys that it takes from a context of `tokens`."""
    arguments = launch.arguments
    for prefix in ("", "more_") if launch.name.endswith(("_attend_sparsely", "_index_scores")) else ():
        if (cache := arguments.get(f"{prefix}cache")) is not None:
            yield cache, min(tokens // arguments[f"{prefix.upper()}RATIO"], arguments.get(f"{prefix}limit", tokens))


def _operands(launch: Launch) -> Sequence[Tensor]:
    if launch.name not in _LOOK_UPS:
        return launch.operands
    touched = sorted(launch.operands, key=size_bytes)[:-1]
    return [*touched, touched[-1]]


def size_bytes(tensor: Tensor) -> int:
    """A tensor's bytes, without those that broadcasting repeats."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return math.prod(sizes) * tensor.itemsize
