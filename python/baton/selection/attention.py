"""Selection of attention back ends: an ordered list for prefill and one for decode, for each kind of layer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from baton.layers.attention import backends
from baton.layers.attention.backends import Phase
from baton.layers.attention.base import Attend, AttentionBackend, AttentionMetadata, AttentionShape
from baton.layers.attention.mla import MlaBackend
from baton.selection.compare import MANY_ROUNDINGS, KernelCall, Work, tolerance_for
from baton.selection.selector import Implementation, Operation, Selector
from baton.selection.verdicts import Verdicts
from baton.utils.errors import StartupError
from baton_kernel import KernelKind

logger = logging.getLogger(__name__)

Opener = Callable[[AttentionShape, Tensor, int], AttentionBackend]

_PHASES: tuple[Phase, ...] = "prefill", "decode"
# A draft's layers have gaps, and only the device knows where its pass begins. No vendor's back end serves them.
_FULL, _WINDOW, _MLA, _DRAFT = _KINDS = "", "window_", "mla_", "draft_"
_VENDORS = "fa3", "flashinfer"
_TRIAL_MLA_CHUNK_TOKENS = 1536  # so that prompts of a trial take several chunks, as long contexts do
# From so many heads on a rank, MLA's decode is bound by arithmetic. All other decode is bound by memory.
_WIDE_MLA_HEADS = 64


class AttentionOperations:
    """A model's attention operations. It lists the back ends for each, and opens the selected ones."""

    def __init__(
        self, selector: Selector, named: str | None, layers: Sequence[AttentionShape], shapes: str, own_kind: KernelKind
    ) -> None:
        """`named` is the value of --attention-backend, and `layers` has the shape of each of the target's groups."""
        self._own_kind = own_kind
        self._selector, self._platform = selector, selector.platform
        self._shapes = {_kind(shape, is_draft=False): shape for shape in layers}
        self._main_kind = _FULL if _FULL in self._shapes or not layers else _kind(layers[0], is_draft=False)
        if _FULL in self._shapes:  # a group that keeps every page may hold layers with a window
            self._shapes.setdefault(_WINDOW, replace(self._shapes[_FULL], window=1))
        self._named = self._usable(named)
        self._is_on_trial = False
        self._builds = Verdicts("flashinfer")  # they outlast a new driver or Baton
        self._ready = [name for name in _VENDORS if selector.on_every_rank(self._is_ready(name))]
        self._lists = {(kind, phase): self._operation(kind, phase, shapes) for kind in _KINDS for phase in _PHASES}
        if layers:  # sparse attention has kernels, and no back end
            selector.use(self._lists[self._main_kind, "decode"])  # which decides whether there can be graphs

    @property
    def operations(self) -> list[Operation[Opener]]:
        return list(self._lists.values())

    @property
    def name(self) -> str:
        """The selected back end, as a value of --attention-backend."""
        if not self._shapes:
            return "triton" if self._own_kind == "triton" else "torch_native"
        return self._selector.first(self._lists[self._main_kind, "prefill"]).name

    def open(self, shape: AttentionShape, table: Tensor, page_size: int, is_draft: bool) -> AttentionBackend:
        prefill, decode = (self._lists[_kind(shape, is_draft), phase] for phase in _PHASES)
        if self._is_on_trial:
            return _OnTrial(self._selector, prefill, decode, shape, partial(_open_for_trial, shape, table, page_size))
        opened = cache(lambda opener: opener(shape, table, page_size))
        return _ByPhase(opened(self._selector.choose(prefill)), opened(self._selector.choose(decode)))

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Back ends that are opened inside check each step. FlashInfer builds its kernels only if it was named."""
        self._is_on_trial, is_named = True, self._named == "flashinfer"
        with backends.flashinfer_builds(is_allowed=is_named or not backends.has_prebuilt_flashinfer()):
            yield
        self._is_on_trial = False
        if is_named and (libraries := backends.flashinfer_libraries()):
            self._builds.put(self._libraries_cache_key(), libraries)

    def _usable(self, named: str | None) -> str | None:
        if named is None:
            return None
        chosen = named if self._suits(named, self._main_kind, "prefill") or not self._platform.is_gpu else "triton"
        if obstacle := backends.obstacle(chosen, self._platform):
            raise StartupError(f"--attention-backend {named} {obstacle}; leave the flag out to let Baton choose.")
        if chosen != named:
            logger.warning("--attention-backend %s has no kernel for this model, and is ignored", named)
            return None
        return named

    def _suits(self, name: str, kind: str, phase: Phase) -> bool:
        return name not in _VENDORS or (kind in self._shapes and backends.suits(name, self._shapes[kind], phase))

    def _operation(self, kind: str, phase: Phase, shapes: str) -> Operation[Opener]:
        if self._named is not None and self._suits(self._named, kind, phase):
            names, flag = [self._named], f"--attention-backend {self._named}"
        else:
            vendors = [name for name in self._ready if self._suits(name, kind, phase)]
            names, flag = [name for name in vendors if self._beats_triton(name, kind, phase)], ""
            names += [self._own_kind] * (self._own_kind != "torch")
        # Torch's attention has no fixed shapes.
        implementations = [
            Implementation(name, partial(_opener, name), breaks_graphs=(name, phase) == ("torch_native", "decode"))
            for name in dict.fromkeys([*names, "torch_native"])
        ]
        # Another install builds its kernels again, and only a trial notes them.
        install = backends.flashinfer_install() if "flashinfer" in names else ""
        return Operation(f"{kind}{phase}_attention", implementations, f"{shapes} {install}", flag)

    def _beats_triton(self, name: str, kind: str, phase: Phase) -> bool:
        """Whether a vendor's kernel is the faster: as measured on Hopper, and elsewhere by its design."""
        if name == "fa3":
            return phase == "prefill" or (kind == _MLA and self._shapes[kind].heads >= _WIDE_MLA_HEADS)
        return self._platform.limits.target != "sm_90"

    def _is_ready(self, name: str) -> bool:
        """Whether a vendor's kernels exist. A default start must not wait minutes for nvcc to build FlashInfer's."""
        if not self._suits(name, self._main_kind, "prefill") or backends.obstacle(name, self._platform):
            return False
        if name == "fa3" or backends.has_prebuilt_flashinfer():
            return True
        libraries = self._builds.get(self._libraries_cache_key(), list[str])
        return bool(libraries and all(Path(file).exists() for file in libraries))

    def _libraries_cache_key(self) -> str:
        shape = self._shapes[self._main_kind]
        types = self._platform.limits.target, shape.dtype, shape.cache_dtype, shape.head_dim
        return f"the libraries that {backends.flashinfer_install()} has built for flashinfer with {types}"


def _kind(shape: AttentionShape, is_draft: bool) -> str:
    return _DRAFT if is_draft else _MLA if shape.mla else _WINDOW if shape.window else _FULL


@cache
def _opener(name: str) -> Opener:
    backends.load(name)
    return partial(backends.open_attention, name)


def _open_for_trial(shape: AttentionShape, table: Tensor, page_size: int, opener: Opener) -> AttentionBackend:
    if isinstance(backend := opener(shape, table, page_size), MlaBackend):
        backend.chunk_tokens = min(backend.chunk_tokens, _TRIAL_MLA_CHUNK_TOKENS)
    return backend


class _ByPhase:
    """An attention back end that joins the one selected for prefill with the one selected for decode."""

    def __init__(self, prefill: AttentionBackend, decode: AttentionBackend) -> None:
        self.reads_host_lengths = decode.reads_host_lengths
        self.prefill, self.decode = prefill.prefill, decode.decode


@dataclass(eq=False)
class _OnTrial:
    """An attention back end for the start-up checks, which compares the first layer of each step with the reference.

    Each step opens a back end of its own, and keeps its plan.
    """

    selector: Selector
    prefills: Operation[Opener]
    decodes: Operation[Opener]
    shape: AttentionShape
    opened: Callable[[Opener], AttentionBackend]
    reads_host_lengths = True

    def prefill(self, sequences: AttentionMetadata) -> Attend:
        prefill = self._attend(self.prefills, lambda opener: self.opened(opener).prefill(sequences), sequences)
        if self.shape.block == 1:
            return prefill
        # Long blocks reach the decode kernel only in graphs, which a trial has none of.
        decode = self.decode(replace(sequences, counts=np.ones_like(sequences.counts)))

        def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None, *sinks: Tensor) -> Tensor:
            decode(q[: len(sequences)], keys, values, None, *sinks)
            return prefill(q, keys, values, out, *sinks)

        return attend

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        """A back end may plan in another way for a graph, so both plans are checked."""

        def plan(for_graph: bool, opener: Opener) -> Attend:
            is_reference = opener is self.decodes.reference.loaded
            return self.opened(opener).decode(sequences, in_graph=for_graph and not is_reference)

        variants = [self._attend(self.decodes, partial(plan, for_graph), sequences) for for_graph in (True, False)]
        return lambda q, keys, values, out=None, *sinks: [each(q, keys, values, out, *sinks) for each in variants][-1]

    def _attend(
        self, operation: Operation[Opener], plan: Callable[[Opener], Attend], sequences: AttentionMetadata
    ) -> Attend:
        planned, step = cache(plan), object()
        tolerance = tolerance_for(self.shape.dtype, MANY_ROUNDINGS)

        def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None, *sinks: Tensor) -> Tensor:
            work = partial(_work, self.shape, sequences, q)
            call: KernelCall[Opener] = KernelCall(
                lambda opener: planned(opener)(q, keys, values, None, *sinks), tolerance, work
            )
            result: Tensor = self.selector.run(operation, step, lambda: call)
            return result if out is None else out.copy_(result)

        return attend


def _work(shape: AttentionShape, sequences: AttentionMetadata, queries: Tensor, result: Tensor) -> Work:
    counts, window = sequences.counts, shape.window or np.inf
    keys = np.minimum(sequences.visible_lengths, counts + window - 1).sum()
    pairs = (counts * np.minimum(sequences.visible_lengths - (counts - 1) / 2, window)).sum()
    entry = shape.mla.rank + shape.mla.rope_dim if shape.mla else 2 * shape.kv_heads * shape.head_dim
    return Work(
        int(keys * entry * shape.cache_dtype.itemsize) + queries.nbytes + result.nbytes,
        int(2 * pairs * shape.heads * (queries.shape[2] + result.shape[2])),
    )
