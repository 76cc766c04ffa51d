"""The gateway's series for each model: its workers, and what it has done to balance them."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

from msgspec import Struct

from baton.server.gateway.balancer import Balancer
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import WorkerState
from baton.server.gateway.routed import MigrationCause
from baton.server.group import FrontEndGroup
from baton.server.observe.series import Labels, Table
from baton.utils.modes import Mode

_COUNTS = {
    "local_prefills": "Prompts that the gateway sent to decode with no optimistic prefill",
    "resumed_streams": "Samples that the gateway resumed on another decode worker after a failure",
    "role_changes": "Changes of a worker's role that the gateway has followed",
    "spilled_prompts": "Prompts that one worker computed and answered, to keep the targets",
    "overload_refusals": "Requests that the gateway refused, to keep the targets for the others",
}


class _TakeCounts(Struct, frozen=True):
    """Asks another front end for what it has counted since the last time, by model."""


def share_counts(registry: WorkerRegistry, group: FrontEndGroup) -> None:
    """Has the first front end take over the others' counts. All of them follow each change of a role."""

    def take(request: _TakeCounts) -> dict[str, dict[str, Any]]:
        taken = {model: vars(counts) for model, counts in registry.counts.items()}
        registry.counts.clear()
        return taken

    def add(taken: dict[str, dict[str, Any]]) -> None:
        for model, theirs in taken.items():
            ours = registry.counts[model]
            ours.migrations.update(theirs["migrations"])
            for name in _COUNTS.keys() - {"role_changes"}:
                setattr(ours, name, getattr(ours, name) + theirs[name])

    group.handle(_TakeCounts, take)
    group.gather(_TakeCounts, dict[str, dict[str, Any]], add)


def fleet_series(
    registry: WorkerRegistry, balancer: Balancer | None, models: Collection[str]
) -> Iterator[tuple[Labels, Table]]:
    """A worker whose name is none of the `models` counts for the only listed model, or else for none."""
    listed = registry.models()
    unknown = next(iter(listed)) if len(listed) == 1 else ""
    workers = Counter((w.model if w.model in listed else unknown, w.role, w.state) for w in registry.workers.values())
    for model in dict.fromkeys([*models, *(model for model, _, _ in workers)]):
        for role, state in product((Mode.PREFILL, Mode.DECODE), WorkerState):
            labels = {"model_name": model, "role": role, "state": state}
            yield labels, {"baton:workers": ("The gateway's workers", workers[model, role, state])}
    for model in models:
        counts, labels = registry.counts[model], {"model_name": model}
        yield labels, {f"baton:{name}_total": (help, getattr(counts, name)) for name, help in _COUNTS.items()}
        for cause in MigrationCause:
            moved = "Streams that the gateway has moved to another worker while they ran", counts.migrations[cause]
            yield labels | {"cause": cause}, {"baton:migrations_total": moved}
        if balancer is not None and model in listed:
            yield labels, {"baton:needed_workers": ("The workers that the load needs", balancer.needed_workers(model))}
