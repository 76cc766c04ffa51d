"""Selection of attention back ends: an ordered list for prefill and one for decode, for each kind of layer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor

from baton.layers.attention import backends
from baton.layers.attention.base import Attend, AttentionBackend, AttentionMetadata, AttentionShape
from baton.selection.compare import MANY_ROUNDINGS, KernelCall, Work, tolerance_for
from baton.selection.selector import Implementation, Operation, Selector
from baton.selection.verdicts import Verdicts
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

Opener = Callable[[AttentionShape, Tensor, int], AttentionBackend]
_Phase = Literal["prefill", "decode"]

_PHASES: tuple[_Phase, ...] = "prefill", "decode"
# Only the device knows where a draft's pass begins, which FlashInfer would have to plan for on the host.
_FULL, _WINDOW, _MLA, _DRAFT = _KINDS = "", "window_", "mla_", "draft_"
# `fa3` has only a prefill kernel, and decodes as `flashinfer` does.
_FLASHINFER = {"prefill": ("fa3", "flashinfer"), "decode": ("flashinfer",)}


class AttentionOperations:
    """A model's attention operations. It lists the back ends for each, and opens the selected ones."""

    def __init__(
        self, selector: Selector, named: str | None, layers: Sequence[AttentionShape], shapes: str, has_triton: bool
    ) -> None:
        """`named` is the value of --attention-backend, and `layers` has the shape of each of the target's groups."""
        self._has_triton = has_triton
        self._selector, self._platform = selector, selector.platform
        self._full = next((shape for shape in layers if _kind(shape, is_draft=False) == _FULL), None)
        self._named = self._usable(named)
        self._is_on_trial = False
        self._builds = Verdicts("flashinfer")  # they outlast a new driver or Baton
        self._built = [name for name in _FLASHINFER["prefill"] if selector.on_every_rank(self._is_built(name))]
        self._lists = {(kind, phase): self._operation(kind, phase, shapes) for kind in _KINDS for phase in _PHASES}
        self._main_kind = _FULL if self._full else _kind(layers[0], is_draft=False)
        selector.use(self._lists[self._main_kind, "decode"])  # which decides whether there can be graphs

    @property
    def operations(self) -> list[Operation[Opener]]:
        return list(self._lists.values())

    @property
    def name(self) -> str:
        """The selected back end, as a value of --attention-backend."""
        return self._selector.first(self._lists[self._main_kind, "prefill"]).name

    def open(self, shape: AttentionShape, table: Tensor, page_size: int, is_draft: bool) -> AttentionBackend:
        prefill, decode = (self._lists[_kind(shape, is_draft), phase] for phase in _PHASES)
        if self._is_on_trial:
            return _OnTrial(self._selector, prefill, decode, shape, lambda opener: opener(shape, table, page_size))
        opened = cache(lambda opener: opener(shape, table, page_size))
        return _ByPhase(opened(self._selector.choose(prefill)), opened(self._selector.choose(decode)))

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Back ends that are opened inside check each step. FlashInfer builds its kernels only if it was named."""
        self._is_on_trial = True
        with backends.flashinfer_builds(is_allowed=self._named is not None or not backends.has_prebuilt_flashinfer()):
            yield
        self._is_on_trial = False
        if self._named in _FLASHINFER["prefill"] and (libraries := backends.flashinfer_libraries()):
            for name in {self._named, "flashinfer"}:
                self._builds.put(self._libraries_question(name), libraries)

    def _usable(self, named: str | None) -> str | None:
        if named is None:
            return None
        is_suited = named not in _FLASHINFER["prefill"] or (self._full and backends.suits(named, self._full))
        chosen = named if is_suited or not self._platform.is_gpu else "triton"
        if obstacle := backends.obstacle(chosen, self._platform):
            raise StartupError(f"--attention-backend {named} {obstacle}; leave the flag out to let Baton choose.")
        if chosen != named:
            logger.warning("--attention-backend %s has no kernel for this model, and is ignored", named)
            return None
        return named

    def _operation(self, kind: str, phase: _Phase, shapes: str) -> Operation[Opener]:
        named, vendors = self._named, _FLASHINFER[phase] if kind == _FULL else ()
        if named in _FLASHINFER["prefill"]:
            named = next((name for name in (named, *vendors) if name in vendors), None)
        if named is not None:
            names = [named]
        else:
            names = [name for name in vendors if name in self._built] + ["triton"] * self._has_triton
        # Torch's attention has no fixed shapes.
        implementations = [
            Implementation(name, partial(_opener, name), breaks_graphs=(name, phase) == ("torch_native", "decode"))
            for name in dict.fromkeys([*names, "torch_native"])
        ]
        flag = f"--attention-backend {self._named}" if named else ""
        # Another install builds its kernels again, and only a trial notes them.
        install = backends.flashinfer_install() if set(names) & set(vendors) else ""
        return Operation(f"{kind}{phase}_attention", implementations, f"{shapes} {install}", flag)

    def _is_built(self, name: str) -> bool:
        """Whether FlashInfer's kernels exist. A default start must not wait minutes for nvcc to build them."""
        if not (self._full and backends.suits(name, self._full)) or backends.obstacle(name, self._platform):
            return False
        libraries = self._builds.get(self._libraries_question(name), list[str])
        return backends.has_prebuilt_flashinfer() or bool(libraries and all(Path(f).exists() for f in libraries))

    def _libraries_question(self, name: str) -> str:
        assert self._full is not None
        types = self._platform.limits.target, self._full.dtype, self._full.cache_dtype, self._full.head_dim
        return f"the libraries that {backends.flashinfer_install()} has built for {name} with {types}"


def _kind(shape: AttentionShape, is_draft: bool) -> str:
    return _DRAFT if is_draft else _MLA if shape.mla else _WINDOW if shape.window else _FULL


@cache
def _opener(name: str) -> Opener:
    backends.load(name)
    return partial(backends.open_attention, name)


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
        return self._attend(self.prefills, lambda opener: self.opened(opener).prefill(sequences), sequences)

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        """A back end may plan in another way for a graph, so both plans are checked."""

        def plan(for_graph: bool, opener: Opener) -> Attend:
            is_reference = opener is self.decodes.reference.loaded
            return self.opened(opener).decode(sequences, in_graph=for_graph and not is_reference)

        variants = [self._attend(self.decodes, partial(plan, for_graph), sequences) for for_graph in (True, False)]
        return lambda q, keys, values, out=None: [attend(q, keys, values, out) for attend in variants][-1]

    def _attend(
        self, operation: Operation[Opener], plan: Callable[[Opener], Attend], sequences: AttentionMetadata
    ) -> Attend:
        planned, step = cache(plan), object()
        tolerance = tolerance_for(self.shape.dtype, MANY_ROUNDINGS)

        def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None) -> Tensor:
            work = partial(_work, self.shape, sequences, q)
            call: KernelCall[Opener] = KernelCall(lambda opener: planned(opener)(q, keys, values), tolerance, work)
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
