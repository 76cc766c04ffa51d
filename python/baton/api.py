"""`baton.Engine`: a worker as a Python object."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, Awaitable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from os import PathLike
from threading import Thread
from typing import Any, Self, TypeVar

from baton.config.server_args import from_keywords
from baton.server import info
from baton.server.api import admin, embeddings, native
from baton.server.api.parsing import parse
from baton.server.local import start_worker
from baton.utils.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]


class Engine:
    """An offline engine: it takes the server's flags as keywords, and speaks `/generate` or `/encode` without HTTP.

        with Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            print(engine.generate("The capital of France is", {"max_new_tokens": 8})["text"])

    The model runs in a child process, which ends with this one. Any thread may call any method.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        args = from_keywords({"model_path": str(model_path), "log_level": "warning", **flags})
        self._resources = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="baton-front-end", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)
        try:
            self._worker = self._wait(self._resources.enter_async_context(start_worker(args)))
        except BaseException:
            self.shutdown()
            raise

    def generate(self, prompt: Any = None, sampling_params: Any = None, *, stream: bool = False, **fields: Any) -> Any:
        """Returns the reply of `/generate`, or with `stream` an iterator of its events.

        `prompt` is a text or a list of texts; `fields` are the route's others, such as `input_ids`.
        """
        body = {"text": prompt, "sampling_params": sampling_params, **fields}
        if stream:
            return self._iterate(native.generate_stream(self._worker.frontend, body))
        return self._wait(native.generate(self._worker.frontend, body))

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, *, stream: bool = False, **fields: Any
    ) -> Any:
        """As `generate`, from any event loop; with `stream` it returns an asynchronous iterator."""
        body = {"text": prompt, "sampling_params": sampling_params, **fields}
        if stream:
            return self._async_iterate(native.generate_stream(self._worker.frontend, body))
        return await asyncio.wrap_future(self._start(native.generate(self._worker.frontend, body)))

    def encode(self, prompt: Any = None, **fields: Any) -> Any:
        """Returns the reply of `/encode`. The engine must have been made with `is_embedding=True`."""
        return self._wait(embeddings.encode(self._worker.frontend, {"text": prompt, **fields}))

    async def async_encode(self, prompt: Any = None, **fields: Any) -> Any:
        """As `encode`, from any event loop."""
        body = {"text": prompt, **fields}
        return await asyncio.wrap_future(self._start(embeddings.encode(self._worker.frontend, body)))

    def flush_cache(self) -> bool:
        """Returns False, and keeps the cache, if requests are in progress."""
        return self._wait(self._worker.engine.flush_cache())

    # Each of these takes the fields of the route of its name, and returns that route's reply or raises RequestError.

    def pause_generation(self, mode: str = "abort") -> Any:
        return self._call_admin(admin.PauseBody, mode=mode)

    def continue_generation(self) -> Any:
        return self._call_admin(admin.ContinueBody)

    def update_weights_from_disk(self, model_path: str | PathLike[str], **fields: Any) -> Any:
        return self._call_admin(admin.UpdateFromDisk, model_path=str(model_path), **fields)

    def init_weights_update_group(
        self, master_address: str, master_port: int, rank_offset: int, world_size: int, **fields: Any
    ) -> Any:
        fields |= {"master_address": master_address, "master_port": master_port}
        return self._call_admin(admin.JoinGroupBody, rank_offset=rank_offset, world_size=world_size, **fields)

    def update_weights_from_distributed(
        self, names: Sequence[str], dtypes: Sequence[object], shapes: Sequence[Sequence[int]], **fields: Any
    ) -> Any:
        """Call it beside the broadcasts, from another thread. It takes torch's own dtypes and sizes too."""
        fields |= {"names": list(names), "dtypes": list(map(str, dtypes)), "shapes": list(map(list, shapes))}
        return self._call_admin(admin.UpdateFromGroup, **fields)

    def destroy_weights_update_group(self, group_name: str | None = None) -> Any:
        return self._call_admin(admin.LeaveGroupBody, group_name=group_name)

    def update_weight_version(self, new_version: str, **fields: Any) -> Any:
        return self._call_admin(admin.RenameWeights, new_version=new_version, **fields)

    def get_weight_version(self) -> Json:
        return {"weight_version": self._worker.engine.weight_version}

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> Any:
        return self._call_admin(admin.ReleaseMemory, tags=list(tags or ()))

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> Any:
        return self._call_admin(admin.ResumeMemory, tags=list(tags or ()))

    def start_profile(self, output_dir: str | PathLike[str] | None = None, **fields: Any) -> Any:
        return self._call_admin(admin.StartProfileBody, output_dir=output_dir and str(output_dir), **fields)

    def stop_profile(self) -> Any:
        return self._call_admin(admin.StopProfileBody)

    def get_server_info(self) -> Json:
        async def read() -> Json:
            return info.server_info(self._worker.frontend, self._worker.settings)

        return self._wait(read())

    def shutdown(self) -> None:
        """Stops the worker. Requests in progress raise RequestError."""
        if self._loop.is_closed():
            return
        atexit.unregister(self.shutdown)
        self._wait(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _call_admin(self, kind: type[admin.AdminBody], **fields: Any) -> Any:
        return self._wait(parse(kind, fields).apply(self._worker))

    async def _close(self) -> None:
        await self._resources.aclose()
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
        await self._loop.shutdown_asyncgens()

    def _start(self, work: Awaitable[T]) -> Future[T]:
        async def run() -> T:
            return await work

        if self._loop.is_closed():
            if asyncio.iscoroutine(work):
                work.close()
            raise RequestError("The engine has been shut down.", status=503)
        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def _wait(self, work: Awaitable[T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after a KeyboardInterrupt, this aborts the request

    # A stream that is dropped is closed by the loop that ran it, which aborts its request.

    def _iterate(self, events: AsyncGenerator[Json, None]) -> Iterator[Json]:
        while (event := self._wait(_next(events))) is not None:
            yield event

    async def _async_iterate(self, events: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        while (event := await asyncio.wrap_future(self._start(_next(events)))) is not None:
            yield event


async def _next(events: AsyncGenerator[Json, None]) -> Json | None:
    return await anext(events, None)
