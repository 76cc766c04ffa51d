"""A rank's part in what operators and trainers order."""

import logging
from pathlib import Path

import torch

from baton.args import ServerArgs
from baton.core.control import FromDisk, FromGroup, JoinGroup, LeaveGroup, StartProfile, StopProfile
from baton.engine.rank_wire import Chore, Commit, Done, KeepReleased, RecordGraphs, StageWeights, Unstage
from baton.errors import StartupError
from baton.executor.build import Built
from baton.executor.profiler import Profiler
from baton.parallel.topology import Place
from baton.parallel.trainer import TrainerGroup

logger = logging.getLogger(__name__)

_MAX_GROUPS = 64


class Chores:
    def __init__(self, args: ServerArgs, built: Built, place: Place) -> None:
        self._device = built.executor.arena.blocks.device
        self.profiler = Profiler(self._device, _name_in_traces(args, place))
        self._built = built
        self._rank = place.rank
        self._ranks_on_host = len(args.local_ranks)
        self._groups: dict[str, TrainerGroup] = {}

    def do(self, chore: Chore | JoinGroup) -> Done:
        # A failure in the first two ends the worker: half of two models must not serve, nor ranks wait for each other.
        if isinstance(chore, Commit):
            self._built.updater.commit()
        elif isinstance(chore, RecordGraphs):
            self._built.residence.record_graphs()
        else:
            try:
                return self._try(chore)
            except (StartupError, OSError, ValueError, RuntimeError, MemoryError) as error:
                logger.debug("%s has failed", type(chore).__name__, exc_info=error)
                return Done(str(error).partition("\n")[0] or type(error).__name__)
        return Done()

    def _try(self, chore: Chore | JoinGroup) -> Done:
        match chore:
            case StageWeights(FromDisk(folder)):
                return Done(terms=self._built.updater.stage_checkpoint(Path(folder), self._ranks_on_host))
            case StageWeights(FromGroup() as source):
                return Done(terms=self._built.updater.stage_tensors(self._receive(source)))
            case Unstage():
                self._built.updater.discard()
            case KeepReleased(memory):
                self._built.residence.keep_released(memory, self._ranks_on_host)
            case JoinGroup(name):
                self._leave(name)  # a trainer that has restarted uses the name again
                if len(self._groups) >= _MAX_GROUPS:
                    raise ValueError(f"this worker is in {_MAX_GROUPS} groups already")
                self._groups[name] = TrainerGroup(chore, self._rank, self._device)
            case LeaveGroup(name):
                self._leave(name)
            case StartProfile():
                self.profiler.start(chore)
            case StopProfile():
                self.profiler.stop()
        return Done()

    def _receive(self, source: FromGroup) -> dict[str, torch.Tensor]:
        if source.group not in self._groups:
            raise ValueError(f"this worker is in no group {source.group!r}; call /init_weights_update_group")
        try:
            return self._groups[source.group].receive(source.tensors, self._ranks_on_host)
        except (RuntimeError, StartupError) as error:
            self._leave(source.group)  # what is left of these broadcasts would be taken for the next
            raise ValueError(f"the broadcast failed, and this worker has left the group: {error}") from error

    def _leave(self, name: str) -> None:
        if (group := self._groups.pop(name, None)) is not None:
            group.close()


def _name_in_traces(args: ServerArgs, place: Place) -> str:
    topology = place.topology
    parts = (
        (args.mode.value, args.mode.hands_off),
        (f"TP-{place.rank % topology.tp}", True),
        (f"DP-{place.dp_rank}", topology.dp_ranks > 1),
        (f"PP-{place.stage}", topology.pp > 1),
    )
    return "-".join(part for part, is_shown in parts if is_shown)
