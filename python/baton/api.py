"""`baton.Engine`: a worker as a Python object."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Thread
from typing import Any, Self, TypeVar

from baton.config.worker_parser import from_keywords
from baton.server import info
from baton.server.api import admin, offline
from baton.server.api.parsing import parse
from baton.server.api.reply import Prepare
from baton.server.local import start_worker
from baton.utils.errors import RequestError

T = TypeVar("T")
Json = dict[str, Any]


class Engine:
    """An offline engine: it takes the server's flags as keywords, and generates, chats or embeds without HTTP.

        with Engine(model_path="HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
            print(engine.generate("The capital of France is", {"max_new_tokens": 8})["text"])

    The model runs in a child process, which ends with this one. Any thread may call any method.
    """

    def __init__(self, model_path: str | PathLike[str], **flags: Any) -> None:
        args = from_keywords({"model_path": str(model_path), "log_level": "warning", **flags})
        args = replace(args, tokenizer_worker_num=1)  # the others would serve HTTP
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

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        *,
        stream: bool = False,
        progress: bool | None = None,
        **fields: Any,
    ) -> Any:
        """Returns the reply of `/generate`, or with `stream` an iterator of its events.

        `prompt` is a text or a list of any length; `fields` are the route's others, such as `input_ids`. By default, a
        batch shows a progress bar on a terminal.
        """
        body = {"text": prompt, "sampling_params": sampling_params, **fields}
        return self._answer(offline.prepare_generate, body, stream, progress)

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, *, stream: bool = False, **fields: Any
    ) -> Any:
        """As `generate`, from any event loop; with `stream` it returns an asynchronous iterator."""
        body = {"text": prompt, "sampling_params": sampling_params, **fields}
        return await self._async_answer(offline.prepare_generate, body, stream)

    def chat(self, messages: Any, *, stream: bool = False, progress: bool | None = None, **fields: Any) -> Any:
        """Returns the reply of `/v1/chat/completions`, or with `stream` an iterator of its chunks.

        For a list of chats, it returns a list of replies. `fields` are the route's others, such as `max_tokens`.
        """
        return self._answer(offline.prepare_chat, {"messages": messages, **fields}, stream, progress)

    async def async_chat(self, messages: Any, *, stream: bool = False, **fields: Any) -> Any:
        """As `chat`, from any event loop."""
        return await self._async_answer(offline.prepare_chat, {"messages": messages, **fields}, stream)

    def encode(self, prompt: Any = None, *, progress: bool | None = None, **fields: Any) -> Any:
        """Returns the reply of `/encode`. The engine must have been made with `is_embedding=True`."""
        return self._answer(offline.prepare_encode, {"text": prompt, **fields}, False, progress)

    async def async_encode(self, prompt: Any = None, **fields: Any) -> Any:
        """As `encode`, from any event loop."""
        return await self._async_answer(offline.prepare_encode, {"text": prompt, **fields}, False)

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

    def update_weights_from_tensor(self, named_tensors: Iterable[tuple[str, Any]], **fields: Any) -> Any:
        """Takes whole tensors under a checkpoint's names. They reach the ranks through a temporary file."""
        from baton.parallel.buckets import write_bucket  # it imports torch, which only this method's callers need

        with NamedTemporaryFile(prefix="baton-weights-") as file:
            specs = write_bucket(file, named_tensors)
            fields |= {"names": [spec.name for spec in specs], "dtypes": [spec.dtype for spec in specs]}
            fields |= {"shapes": [list(spec.shape) for spec in specs], "path": file.name}
            return self._call_admin(admin.UpdateFromBucket, **fields)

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

    def start_expert_distribution_record(self) -> Any:
        return self._call_admin(admin.StartExpertRecord)

    def stop_expert_distribution_record(self) -> Any:
        return self._call_admin(admin.StopExpertRecord)

    def dump_expert_distribution_record(self) -> Path:
        """Returns the file, which `init_expert_location` takes."""
        return Path(self._call_admin(admin.DumpExpertRecord).removesuffix("\n"))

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

    def _answer(self, prepare: Prepare, body: Json, stream: bool, progress: bool | None) -> Any:
        if stream:
            return self._iterate(offline.stream(prepare, self._worker.frontend, body))
        return self._wait(offline.whole(prepare, self._worker.frontend, body, progress))

    async def _async_answer(self, prepare: Prepare, body: Json, stream: bool) -> Any:
        if stream:
            return self._async_iterate(offline.stream(prepare, self._worker.frontend, body))
        return await asyncio.wrap_future(self._start(offline.whole(prepare, self._worker.frontend, body)))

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
