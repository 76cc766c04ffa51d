"""The rank worker: all that one rank holds on its device, and what an operator or a trainer can do to it."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch

from baton.config.server_args import ServerArgs
from baton.device.host_memory import check_host_room
from baton.device.platforms import Capture, Platform
from baton.executor.build import ExecutorBuilder
from baton.executor.device import choose_platform
from baton.executor.memory_saver import MemorySaver
from baton.executor.profiler import Profiler
from baton.executor.warm_up import warm_up
from baton.models.config import ModelConfig
from baton.models.loader.digest import Terms
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.updates import Updater
from baton.parallel.buckets import bucket_bytes, read_bucket
from baton.parallel.groups import GroupCoordinator, Mesh
from baton.parallel.topology import ParallelRank
from baton.parallel.weight_sync import TrainerGroup
from baton.selection.selector import Selector
from baton.utils.admin_messages import FromBucket, FromDisk, JoinGroup, WeightSource
from baton.utils.errors import StartupError
from baton.utils.grammar import Vocabulary

logger = logging.getLogger(__name__)

_MAX_TRAINER_GROUPS = 64


class RankWorker:
    """Owns a rank's weights, KV pool and executor. Making one loads the model, so every rank must do it together."""

    @torch.inference_mode()
    def __init__(
        self,
        args: ServerArgs,
        config: ModelConfig,
        folder: Path,
        capture: Capture | None = None,
        mesh: Mesh | None = None,
        vocabulary: Vocabulary | None = None,
        selector_type: Callable[[Platform, GroupCoordinator, float], Selector] = Selector,
    ) -> None:
        """`capture` replaces the GPU's way of capturing graphs, and grammars need a `vocabulary`."""
        mesh = mesh or Mesh()
        self._args, self._ranks_on_host = args, len(args.local_ranks)
        self.rank_info = mesh.rank_info
        self.platform = choose_platform(args, self.rank_info.rank % self._ranks_on_host)
        selector = selector_type(self.platform, mesh.world, _tuning_seconds())
        hasher = Hasher(sharing := Sharing.of(self.rank_info, self._ranks_on_host))
        builder = ExecutorBuilder(args, config, folder, mesh, selector, hasher)
        context = builder.context
        self.executor = builder.build(capture, vocabulary)
        self.kv_pool = self.executor.kv_pool
        self.dispatcher, self.expert_maps = context.dispatcher, context.expert_maps
        self.scheduler_config = builder.scheduler_config
        self.terms = hasher.finish()  # of the hashes of the weights that it has loaded
        self.choices = builder.announce()  # what was chosen for the flags that may be left to Baton
        self.kernels = selector.choices()
        self.updater = Updater(context.parameters, config, sharing)
        self.memory_saver = MemorySaver(context.parameters, self.kv_pool, builder.recorder, self._ranks_on_host)
        self.profiler = Profiler(self.platform, _name_in_traces(args, self.rank_info))
        self._trainer_groups: dict[str, TrainerGroup] = {}

    def warm_up(self) -> None:
        """Does now whatever would otherwise make the first requests wait."""
        if not self._args.skip_server_warmup:
            warm_up(self.executor, self.scheduler_config)
        grammars = self.executor.grammars
        if grammars is not None and self._args.writes_replies:
            grammars.warm_up()
        self.dispatcher.end_startup()
        if self.expert_maps is not None:
            self.expert_maps.take_loads()  # those of made-up requests

    def compile_grammar(self, source: str) -> object:
        """Compiles a grammar, on any thread. It stays compiled for as long as the result is kept."""
        grammars = self.executor.grammars
        return None if grammars is None else grammars.compile(source)

    def stage_weights(self, source: WeightSource) -> Terms:
        """Reads new weights beside the old ones, and returns the terms of their hashes."""
        if isinstance(source, FromDisk):
            return self.updater.stage_checkpoint(Path(source.folder), self._ranks_on_host)
        if isinstance(source, FromBucket):
            check_host_room(self._ranks_on_host * bucket_bytes(source.tensors), "Staging these tensors")
            return self.updater.stage_tensors(read_bucket(source.path, source.tensors), self._ranks_on_host)
        if source.group not in self._trainer_groups:
            raise ValueError(f"this worker is in no group {source.group!r}; call /init_weights_update_group")
        try:
            tensors = self._trainer_groups[source.group].receive(
                source.tensors, self._ranks_on_host, source.is_flattened
            )
        except (RuntimeError, StartupError) as error:
            self.leave_group(source.group)  # what is left of these broadcasts would be taken for the next
            raise ValueError(f"the broadcast failed, and this worker has left the group: {error}") from error
        return self.updater.stage_tensors(tensors, self._ranks_on_host)

    def commit_weights(self) -> None:
        if self.updater.commit():
            logger.info("Weights have moved to fp32, since 16 bits would round their new values")
            self.memory_saver.record_graphs()
        self.platform.release_cached_memory()

    def join_group(self, request: JoinGroup) -> None:
        self.leave_group(request.name)  # a trainer that has restarted uses the name again
        if len(self._trainer_groups) >= _MAX_TRAINER_GROUPS:
            raise ValueError(f"this worker is in {_MAX_TRAINER_GROUPS} groups already")
        self._trainer_groups[request.name] = TrainerGroup(request, self.rank_info.rank, self.platform.device)

    def leave_group(self, name: str) -> None:
        if (group := self._trainer_groups.pop(name, None)) is not None:
            group.close()


def _tuning_seconds() -> int:
    text = os.environ.get("BATON_TUNING_SECONDS", "15")
    if not text.isdecimal():
        raise StartupError(f"BATON_TUNING_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)


def _name_in_traces(args: ServerArgs, rank_info: ParallelRank) -> str:
    topology = rank_info.topology
    parts = (
        (args.mode.value, args.mode.hands_off),
        (f"TP-{rank_info.tp_rank}", True),
        (f"DP-{rank_info.dp_rank}", topology.dp_ranks > 1),
        (f"PP-{rank_info.stage}", topology.pp > 1),
    )
    return "-".join(part for part, is_shown in parts if is_shown)
