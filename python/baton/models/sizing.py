"""Checks that a topology divides a model's sizes. It imports no torch."""

from collections.abc import Callable, Iterable

from baton.models.architecture import ModelConfig
from baton.parallel.topology import Topology
from baton.utils.errors import StartupError


def check_topology(config: ModelConfig, topology: Topology, redundant_experts: int = 0) -> None:
    if topology.pp > config.num_layers:
        raise StartupError(f"--pp-size {topology.pp} is more than the model's layers; use at most {config.num_layers}.")
    if topology.pp > (most := len(config.stage_starts or config.layer_kinds)):
        raise StartupError(f"--pp-size {topology.pp} would part layers that share an indexer; use at most {most}.")
    moe, tp, dp = config.moe, topology.tp, topology.dp
    if size := _indivisible_size(config, topology.attention_ranks):
        sizes = _sizes(range(dp, config.num_heads * dp + 1, dp), lambda n: not _indivisible_size(config, n // dp))
        groups = f" in {dp} attention groups" if dp > 1 else ""
        raise StartupError(f"--tp {tp}{groups} does not divide the model's {size}; use one of {sizes}.")
    if moe is None:
        if topology.ep > 1:
            raise StartupError("The model has no experts; leave out --ep and --moe-a2a-backend.")
        return
    slots = moe.experts + redundant_experts

    def divides(ep: int, slots: int = slots) -> bool:
        return tp % ep == 0 and slots % ep == 0 and moe.intermediate_size % (tp // ep) == 0

    if not divides(topology.ep):
        sizes = _sizes(range(1, tp + 1), divides)
        advice, missing = f"use one of {sizes}" if sizes else "choose another --tp", -slots % topology.ep
        if divides(topology.ep, slots + missing):
            advice += f", or --ep-num-redundant-experts {redundant_experts + missing}"
        experts = f"{moe.experts} experts" + f" and {redundant_experts} redundant ones" * bool(redundant_experts)
        raise StartupError(
            f"--ep {topology.ep} with --tp {tp} does not divide {experts} of size {moe.intermediate_size}; {advice}."
        )


def _sizes(candidates: Iterable[int], works: Callable[[int], bool]) -> str:
    return ", ".join(map(str, filter(works, candidates)))


def _indivisible_size(config: ModelConfig, ranks: int) -> str | None:
    """The first size of the model that cannot be split over so many ranks, if any."""
    split, repeatable = {"attention heads": config.num_heads}, {"KV heads": config.num_kv_heads}
    if config.moe is None or len(config.moe.layers) < config.num_layers:
        split["MLP channels"] = config.intermediate_size
    if config.moe is not None:
        split["channels of shared experts"] = config.moe.shared_size
    for mixer in config.mixer_configs:
        split |= mixer.split_sizes()
        repeatable |= mixer.repeatable_sizes()
    uneven = [f"{count} {name}" for name, count in split.items() if count % ranks]
    uneven += [f"{count} {name}" for name, count in repeatable.items() if count % ranks and ranks % count]
    return uneven[0] if uneven else None
