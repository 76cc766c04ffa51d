"""The gateway's cache-aware choices: a prompt's worker, those to read its prefix from, and whether to hand off."""

from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse

from baton.core.kv_cache.hashes import page_hashes, root_hash, shortened
from baton.core.messages import MAX_HOLDERS, Holder, Load, Weights
from baton.core.tokens import TokenIds
from baton.server.gateway.remote import RemoteWorker
from baton.utils.modes import Mode

# How many tokens of load one missing token of prefix is worth. On prefill both are work to be done. On decode load is
# memory, and a miss is a transfer and a second copy, which is worth some imbalance to avoid.
_MISS_COST = {Mode.PREFILL: 1, Mode.DECODE: 4}


class Prompt:
    """A prompt, and how much of it each worker has. Workers may differ in their weights and page sizes."""

    def __init__(self, tokens: TokenIds, salt: str) -> None:
        self.tokens = tokens
        self._salt = salt
        self._hashes: dict[tuple[Weights, int], list[int]] = {}

    def hashes(self, worker: RemoteWorker) -> list[int]:
        if (key := (worker.weights, worker.peering.page_size)) not in self._hashes:
            root = root_hash(worker.weights, self._salt)
            self._hashes[key] = shortened(page_hashes(root, self.tokens[:-1], worker.peering.page_size))
        return self._hashes[key]

    def cached_on(self, worker: RemoteWorker, or_coming: bool = False) -> int:
        """The tokens that a worker's events tell of, and with `or_coming` those of the prompts that it works on."""
        hashes, cached, coming = self.hashes(worker), worker.index.pages, worker.open_pages if or_coming else ()
        if worker.peering.has_only_windows:  # which need no early pages
            return worker.peering.page_size * max(
                (n for n, h in enumerate(hashes, 1) if h in cached or h in coming), default=0
            )
        gap = next(filterfalse(coming.__contains__, filterfalse(cached.__contains__, hashes)), None)
        return worker.peering.page_size * (len(hashes) if gap is None else hashes.index(gap))


def load_tokens(worker: RemoteWorker) -> int:
    # A decode worker's own count has the replies' tokens, and other gateways' requests, but comes late.
    reported = worker.load.waiting_tokens + (worker.load.used_tokens if worker.role is Mode.DECODE else 0)
    return max(worker.assigned_tokens, reported)


def cheapest(
    workers: Sequence[RemoteWorker],
    prompt: Prompt | None,
    avoided: Sequence[RemoteWorker | None],
    extra_tokens: Callable[[RemoteWorker], int] = lambda worker: 0,
) -> RemoteWorker:
    """Chooses a worker, weighing its load in tokens against how much of the prompt it has."""

    def cost(worker: RemoteWorker) -> int:
        cached = prompt.cached_on(worker, or_coming=True) if prompt else 0
        return load_tokens(worker) + extra_tokens(worker) - _MISS_COST[worker.role] * cached

    # Among equals, the one that has waited longest: an idle gateway must not send everything to its first worker.
    return min(workers, key=lambda worker: (worker.is_paused, worker in avoided, cost(worker), worker.last_request_id))


def prefill_loads(decodes: Iterable[RemoteWorker], prefills: Iterable[RemoteWorker]) -> dict[RemoteWorker, int]:
    """What a prompt would wait for in each decode worker's version, whose share of prefill workers a rollout changes.

    Without any, the worker computes prompts between its streams' tokens, so its own load counts again.
    """
    least = {worker.version.key: load_tokens(worker) for worker in sorted(prefills, key=load_tokens, reverse=True)}
    return {decode: least.get(decode.version.key, 1 + load_tokens(decode)) for decode in decodes}


def holders_for(reader: RemoteWorker, prompt: Prompt, workers: Iterable[RemoteWorker]) -> tuple[Holder, ...]:
    """The workers that have more of a prompt than the one which is to compute it, the best first."""
    if not reader.peering.manager_port:
        return ()
    own = prompt.cached_on(reader)
    peers = (w for w in workers if w.peering.manager_port and w.version == reader.version)
    found = [(tokens, peer) for peer in peers if (tokens := prompt.cached_on(peer)) > own]
    found.sort(key=lambda pair: (-pair[0], pair[1].load.usage))
    return tuple(Holder(peer.host, peer.peering.manager_port, tokens) for tokens, peer in found[:MAX_HOLDERS])


def local_tokens(decode: RemoteWorker, prefill: RemoteWorker, cached: int) -> int:
    """The most missing tokens that a decode worker computes at less cost than a hand-off of them would have.

    Computing them there holds up each of its streams, so it counts once for each. A prompt that is mostly new is no
    next turn, and is always handed off.
    """
    there_s = _token_s(prefill.load)
    if decode.handoff_s is None or not (here_s := _token_s(decode.load) or there_s):
        return 0
    excess_s = here_s * (1 + decode.streams) - there_s
    return cached if excess_s <= 0 else min(cached, int(decode.handoff_s / excess_s))


def _token_s(load: Load) -> float:
    return load.timed_s / load.timed_tokens if load.timed_tokens else 0.0
