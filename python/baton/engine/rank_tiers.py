"""A rank's part in the cache tiers: the threads on which it copies blocks, and reads and writes the store."""

import asyncio
import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.tier_calls import CopyBlocks, StoreAction, TierResult, UseStore
from baton.device.platforms import Platform
from baton.engine.rank_messages import ControlResult, OpenStore, TierRequest
from baton.executor.host_tier import HostBlocks
from baton.models.loader.source import read_json
from baton.storage.options import read_store_options
from baton.storage.pages import PageStore
from baton.utils.admin_messages import ClearStore
from baton.utils.errors import StartupError

_STORE_READERS = 4
_IMMATERIAL_KEYS = ("_name_or_path", "transformers_version")


class TierWorker:
    """Carries out the core's tier calls. A slow store holds up no copy, and its writes hold up none of its reads."""

    def __init__(self, args: ServerArgs, host: HostBlocks, platform: Platform, model: str) -> None:
        self._args, self._host, self._model = args, host, model
        self._copiers = [ThreadPoolExecutor(1, "baton-copy", platform.bind_thread) for _ in range(2)]  # by direction
        self._readers = ThreadPoolExecutor(_STORE_READERS, "baton-store-read")
        self._writer = ThreadPoolExecutor(1, "baton-store-write")  # one, so that a removal follows its write
        self._store: PageStore | None = None

    async def handle(self, request: TierRequest) -> TierResult | ControlResult:
        run: Callable[..., asyncio.Future[TierResult]] = asyncio.get_running_loop().run_in_executor
        if isinstance(request, CopyBlocks):
            await run(self._copiers[request.to_host], self._host.copy, request)
            return TierResult()
        if isinstance(request, OpenStore):
            return await asyncio.to_thread(self._open, request)
        assert self._store is not None
        if isinstance(request, ClearStore):
            return ControlResult((await run(self._writer, self._store.clear)).detail)
        return await run(self._readers if _only_reads(request) else self._writer, self._store.use, request)

    def _open(self, request: OpenStore) -> ControlResult:
        args, memory = self._args, self._host.blocks.numpy()
        assert args.hicache_storage_backend is not None
        try:
            options = read_store_options(
                args.hicache_storage_backend, args.hicache_storage_backend_extra_config, os.environ
            )
            self._store = PageStore(options, self._model, request.layouts, request.index, memory, args.host)
        except StartupError as error:
            return ControlResult(str(error))
        return ControlResult()


def _only_reads(request: UseStore) -> bool:
    return request.action in (StoreAction.FIND, StoreAction.GET)


def stored_model_name(args: ServerArgs, folder: Path, settings: dict[str, str]) -> str:
    """Stands for all that decides a page's bytes beside the weights, which are in its hash.

    A hand-off's fingerprint would not do: it changes with the release, and stored pages must outlast that.
    """
    config = {key: value for key, value in read_json(folder / "config.json").items() if key not in _IMMATERIAL_KEYS}
    described = [config, args.config_overrides(), settings, args.load_format == "dummy"]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
