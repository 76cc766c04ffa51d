"""The bodies of admin requests, in SGLang's shapes. `baton.Engine` takes them too, so no web framework here."""

import asyncio
import os
import tempfile
import time
from abc import abstractmethod
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from pydantic import AfterValidator, Field

from baton.config.server_args import ServerArgs
from baton.disaggregation.identity import fingerprint
from baton.engine.client import EngineClient
from baton.models.config import read_config
from baton.models.loader.source import locate
from baton.server.api.parsing import Items, Json, Objects, Schema
from baton.server.local import LocalWorker
from baton.utils import admin_messages
from baton.utils.admin_messages import FromBucket, FromDisk, FromGroup, WeightSource
from baton.utils.errors import RequestError, StartupError, differences
from baton.utils.modes import Mode
from baton.utils.net import canonical_host

_DTYPES = ("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "uint8", "int32", "int64")
_MAX_ELEMENTS = 1 << 36
_FLATTENED = "flattened_bucket"

Name = Annotated[str, Field(min_length=1, max_length=1024)]
FilePath = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
FilePart = Annotated[str, Field(max_length=100, pattern=r"^[\w.-]*$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class AdminBody(Schema):
    """The body of an admin request, which knows how to carry itself out."""

    @abstractmethod
    async def apply(self, worker: LocalWorker) -> Any:
        """Returns the reply, or raises RequestError."""


class PauseBody(AdminBody):
    """The body of `/pause_generation`."""

    mode: Literal["abort", "retract", "in_place"] = "abort"

    async def apply(self, worker: LocalWorker) -> Json:
        await worker.engine.call_admin(admin_messages.Pause(admin_messages.PauseMode(self.mode)))
        return {"message": "Generation is paused.", "status": "ok"}


class ContinueBody(AdminBody):
    """The body of `/continue_generation`."""

    async def apply(self, worker: LocalWorker) -> Json:
        await worker.engine.call_admin(admin_messages.Continue())
        return {"message": "Generation goes on.", "status": "ok"}


class ClearStoreBody(AdminBody):
    """The body of `/hicache/storage-backend/clear`."""

    async def apply(self, worker: LocalWorker) -> str:
        if worker.settings["hicache_storage_backend"] is None:
            raise RequestError("This worker has no store; it was started without --hicache-storage-backend.")
        await worker.engine.call_admin(admin_messages.ClearStore())
        return "The store is cleared.\n"


class TrainerBody(AdminBody):
    """An admin request whose reply has `success`, which trainers read also after a failure."""


class SwitchRoleBody(TrainerBody):
    """The body of `/pd_role_switch`. Both roles' graphs are captured at the start, so there is nothing to prepare."""

    new_role: Literal["prefill", "decode"]
    prepare_only: bool = False

    async def apply(self, worker: LocalWorker) -> Json:
        if worker.roles is None or not worker.roles.can_switch:
            raise RequestError("This worker keeps its role; it was started without --enable-pd-role-switch.")
        old_role = worker.frontend.mode.flag
        if not self.prepare_only:
            await worker.roles.switch(Mode(self.new_role))
        message = f"The worker's role is {worker.frontend.mode}."
        return {"success": True, "message": message, "old_role": old_role, "new_role": self.new_role}


class _WeightChange(TrainerBody):
    """A change of the weights or their version. `flush_cache` is ignored: the old KV cache is always dropped."""

    abort_all_requests: bool = False
    keep_pause: bool = False

    async def _change(self, engine: EngineClient, source: WeightSource | None, version: str | None) -> Json:
        await engine.call_admin(admin_messages.ChangeWeights(source, version, self.abort_all_requests, self.keep_pause))
        message = f"The weights are now {engine.weights}."
        return {"success": True, "message": message, "num_paused_requests": engine.load.paused}


class UpdateFromDisk(_WeightChange):
    """The body of `/update_weights_from_disk`."""

    model_path: FilePath
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | None = None

    async def apply(self, worker: LocalWorker) -> Json:
        try:
            folder = await asyncio.to_thread(self._locate, worker)
        except (StartupError, OSError) as error:
            raise RequestError(str(error), param="model_path") from None
        reply = await self._change(worker.engine, FromDisk(str(folder.absolute())), self.weight_version)
        worker.frontend.set_model_path(self.model_path)
        return reply

    def _locate(self, worker: LocalWorker) -> Path:
        folder = locate(self.model_path, download_dir=worker.settings["download_dir"])
        if (folder / "config.json").exists():
            shaping = "json_model_override_args", "dllm_algorithm", "dllm_algorithm_config"
            args = ServerArgs(model_path=str(folder), **{name: worker.settings[name] for name in shaping})
            theirs = fingerprint(read_config(folder, args.config_overrides()), {})
            if different := differences({name: worker.fingerprint[name] for name in theirs}, theirs):
                raise StartupError(f"{folder} holds another model: {different}.")
        return folder


class _TensorUpdate(_WeightChange):
    """An update by whole tensors, which the body describes and does not hold."""

    names: Items[Name]
    dtypes: Items[str]
    shapes: Items[Annotated[Items[Count], Field(max_length=8)]]
    load_format: str = "auto"
    selector: str = "all"
    weight_version: Name | None = None

    def _tensors(self, *load_formats: str) -> tuple[admin_messages.TensorSpec, ...]:
        dtypes = [dtype.removeprefix("torch.") for dtype in self.dtypes]
        _check_selector(self.selector)
        if self.load_format not in load_formats:
            raise RequestError(f"load_format must be {' or '.join(load_formats)} here.", param="load_format")
        if not len(self.names) == len(dtypes) == len(self.shapes):
            raise RequestError("names, dtypes and shapes must be equally long.", param="names")
        if self.load_format == _FLATTENED and not self.names:
            raise RequestError("A flattened bucket needs at least one tensor.", param="names")
        if not set(dtypes) <= set(_DTYPES):
            raise RequestError(f"Each of dtypes must be one of {', '.join(_DTYPES)}.", param="dtypes")
        if any(prod(filter(None, shape)) > _MAX_ELEMENTS for shape in self.shapes):
            raise RequestError(f"A tensor may have {_MAX_ELEMENTS} elements at most.", param="shapes")
        return tuple(map(admin_messages.TensorSpec, self.names, dtypes, map(tuple, self.shapes)))


def _check_selector(selector: str) -> None:
    if selector not in ("all", "target"):
        raise RequestError("selector must be all or target; a draft model keeps its weights.", param="selector")


class UpdateFromGroup(_TensorUpdate):
    """The body of `/update_weights_from_distributed`."""

    group_name: Name = "weight_update_group"

    async def apply(self, worker: LocalWorker) -> Json:
        try:
            source = FromGroup(self.group_name, self._tensors("auto", _FLATTENED), self.load_format == _FLATTENED)
        except RequestError:
            # Otherwise the next update would receive this one's broadcasts.
            await worker.engine.call_admin(admin_messages.LeaveGroup(self.group_name))
            raise
        return await self._change(worker.engine, source, self.weight_version)


class UpdateFromBucket(_TensorUpdate):
    """The call `Engine.update_weights_from_tensor`, once its tensors are in a file. No route takes it."""

    path: FilePath

    async def apply(self, worker: LocalWorker) -> Json:
        if worker.settings["nnodes"] > 1:
            raise RequestError("Tensors cannot reach the ranks of other nodes; use update_weights_from_distributed.")
        return await self._change(worker.engine, FromBucket(self.path, self._tensors("auto")), self.weight_version)


class UpdateFromPickle(TrainerBody):
    """The body of `/update_weights_from_tensor`, which is always refused: SGLang defines it as pickled objects."""

    async def apply(self, worker: LocalWorker) -> NoReturn:
        message = (
            "serialized_named_tensors holds pickles, which can run any code, and Baton loads none. Send the weights by "
            "/update_weights_from_distributed or /update_weights_from_disk."
        )
        raise RequestError(message, param="serialized_named_tensors", code="unsupported_parameter")


class RepackWeights(TrainerBody):
    """The body of the routes by which SGLang unpacks its weights before updates, and packs them afterwards."""

    selector: str = "all"

    async def apply(self, worker: LocalWorker) -> Json:
        _check_selector(self.selector)
        return {"success": True, "message": "Nothing needs doing: each update packs its own tensors."}


class RenameWeights(_WeightChange):
    """The body of `/update_weight_version`."""

    new_version: Name

    async def apply(self, worker: LocalWorker) -> Json:
        return await self._change(worker.engine, None, self.new_version) | {"new_version": self.new_version}


class JoinGroupBody(TrainerBody):
    """The body of `/init_weights_update_group`."""

    master_address: Annotated[str, Field(max_length=255), AfterValidator(canonical_host)]
    master_port: Annotated[int, Field(ge=1, le=65535, strict=False)]  # some trainers send a string
    rank_offset: Annotated[int, Field(ge=1, le=65536)]
    world_size: Annotated[int, Field(ge=2, le=65536)]
    group_name: Name = "weight_update_group"
    backend: Literal["nccl", "gloo"] = "nccl"
    timeout: Annotated[float, Field(ge=0.1, le=86_400)] = 300.0
    pp_rank: int | None = None

    async def apply(self, worker: LocalWorker) -> Json:
        if self.pp_rank is not None and worker.settings["pp_size"] > 1:
            message = "Baton has no group for one stage: all ranks join, and get all tensors."
            raise RequestError(message, param="pp_rank")
        group = self.master_address, self.master_port, self.rank_offset, self.world_size
        await worker.engine.call_admin(admin_messages.JoinGroup(self.group_name, *group, self.backend, self.timeout))
        return {"success": True, "message": "Every rank has joined the group."}


class LeaveGroupBody(TrainerBody):
    """The body of `/destroy_weights_update_group`."""

    group_name: Name = "weight_update_group"

    async def apply(self, worker: LocalWorker) -> Json:
        await worker.engine.call_admin(admin_messages.LeaveGroup(self.group_name))
        return {"success": True, "message": "No rank is in the group any more."}


class _MemoryChange(AdminBody):
    """A request to release or resume device memory. No tags mean all of it."""

    tags: Objects[Literal["kv_cache", "weights", "cuda_graph"]] = Field(default_factory=list)

    @property
    def memory(self) -> frozenset[admin_messages.MemoryTag]:
        return frozenset(map(admin_messages.MemoryTag, self.tags or admin_messages.MemoryTag))


class ReleaseMemory(_MemoryChange):
    """The body of `/release_memory_occupation`."""

    async def apply(self, worker: LocalWorker) -> None:
        await worker.engine.call_admin(admin_messages.Release(self.memory))


class ResumeMemory(_MemoryChange):
    """The body of `/resume_memory_occupation`."""

    async def apply(self, worker: LocalWorker) -> None:
        await worker.engine.call_admin(admin_messages.Resume(self.memory))


class StartProfileBody(AdminBody):
    """The body of `/start_profile`."""

    output_dir: FilePath | None = None
    start_step: Count = 0
    num_steps: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    activities: Objects[Literal["CPU", "GPU", "MEM"]] = Field(default_factory=list)
    with_stack: bool = False
    record_shapes: bool = False
    profile_id: FilePart = ""
    profile_prefix: FilePart = ""

    async def apply(self, worker: LocalWorker) -> str:
        folder = Path(self.output_dir or os.environ.get("SGLANG_TORCH_PROFILER_DIR") or tempfile.gettempdir())
        name = "-".join(filter(None, (self.profile_prefix, self.profile_id or f"{time.time():.6f}")))
        stem, activities = f"{folder.absolute()}/{name}", self.activities or ("CPU", "GPU")
        details = *(kind in activities for kind in ("CPU", "GPU", "MEM")), self.with_stack, self.record_shapes
        await worker.engine.call_admin(admin_messages.StartProfile(stem, self.start_step, self.num_steps, *details))
        return f"Profiling into {stem}-*.trace.json.gz\n"


class StopProfileBody(AdminBody):
    """The body of `/stop_profile`."""

    async def apply(self, worker: LocalWorker) -> str:
        await worker.engine.call_admin(admin_messages.StopProfile())
        return "No profile is in progress any more.\n"


class StartExpertRecord(AdminBody):
    """The body of `/start_expert_distribution_record`."""

    async def apply(self, worker: LocalWorker) -> str:
        await worker.engine.call_admin(admin_messages.RecordExperts(True))
        return "The experts' tokens are being recorded.\n"


class StopExpertRecord(AdminBody):
    """The body of `/stop_expert_distribution_record`."""

    async def apply(self, worker: LocalWorker) -> str:
        await worker.engine.call_admin(admin_messages.RecordExperts(False))
        return "The experts' tokens are no longer recorded.\n"


class DumpExpertRecord(AdminBody):
    """The body of `/dump_expert_distribution_record`, whose reply is a line with the file's path."""

    async def apply(self, worker: LocalWorker) -> str:
        folder = Path(os.environ.get("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR") or tempfile.gettempdir())
        file = folder.absolute() / f"expert_distribution_recorder_{time.time():.6f}.json"
        await worker.engine.call_admin(admin_messages.DumpExperts(str(file)))
        return f"{file}\n"
