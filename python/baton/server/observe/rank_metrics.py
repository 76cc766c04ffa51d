"""The series that are read at each scrape from what the engine last said of its ranks."""

from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from baton.core.messages import Counters, Load, RankReport
from baton.engine.messages import Update
from baton.parallel.topology import ParallelRank, Topology
from baton.server.observe.series import Labels, Table, Throughput, families
from baton.server.types import Backend


def rank_labels(topology: Topology, rank: int) -> Labels:
    rank_info = ParallelRank(topology, rank)
    stage, experts = rank_info.stage, rank_info.experts
    return {"tp_rank": str(rank_info.tp_rank), "pp_rank": str(stage), "moe_ep_rank": str(experts.index)}


class RankMetrics:
    """The Prometheus collector of each DP rank's load and counters, and of each rank's MoE dispatch."""

    def __init__(self, labels: Labels, backend: Backend, topology: Topology, throughput: Throughput) -> None:
        self._labels = labels
        self._backend = backend
        self._topology = topology
        self._throughput = throughput
        self._counters = [Counters() for _ in range(topology.dp_ranks)]
        self._reports: dict[int, RankReport] = {}
        self._dp_labels = [_dp_labels(topology, dp_rank) for dp_rank in range(topology.dp_ranks)]

    def observe(self, update: Update) -> None:
        for dp_rank, (old, new) in enumerate(zip(self._counters, update.counters, strict=True)):
            self._throughput.count_decoded(dp_rank, new.decode_tokens - old.decode_tokens)
        self._counters = update.counters
        self._reports |= {report.rank: report for observed in update.observations for report in observed.ranks}

    def collect(self) -> Iterator[Metric]:
        return families(self._tables(), self._labels)

    def _tables(self) -> Iterator[tuple[Labels, Table]]:
        columns = zip(self._dp_labels, self._backend.loads, self._counters, self._throughput.tokens_per_s, strict=True)
        for labels, load, counters, tokens_per_s in columns:
            yield labels, _gauges(load, tokens_per_s, self._throughput.cache_hit_rate) | _totals(counters)
            prefilled = {"prefill_compute": counters.prefill_tokens, "prefill_cache": counters.cached_tokens}
            for mode, tokens in (prefilled | {"decode": counters.decode_tokens}).items():
                help = "Tokens prefilled, cached or decoded"
                yield labels | {"mode": mode}, {"sglang:realtime_tokens_total": (help, tokens)}
        for rank, report in sorted(self._reports.items()):
            labels = rank_labels(self._topology, rank) | {"dp_rank": str(ParallelRank(self._topology, rank).dp_rank)}
            yield labels, _dispatch_totals(report)
            for expert, tokens in enumerate(report.expert_tokens, report.first_expert):
                help = "Tokens sent to an expert, over this rank's layers"
                yield labels | {"expert": str(expert)}, {"baton:expert_tokens_total": (help, tokens)}


def _dp_labels(topology: Topology, dp_rank: int) -> Labels:
    """The labels of a DP rank. As in SGLang they are its first rank's, with `dp_rank` only if there are others."""
    labels = rank_labels(topology, topology.members(dp_rank)[0])
    return labels | {"dp_rank": str(dp_rank)} if topology.dp_ranks > 1 else labels


def _gauges(load: Load, tokens_per_s: float, cache_hit_rate: float) -> Table:
    free_tokens = load.total_tokens - load.used_tokens - load.evictable_tokens
    reserved_share = load.receiving_tokens / max(1, load.total_tokens)
    return {
        "sglang:num_running_reqs": ("Samples that are running", load.running),
        "sglang:num_queue_reqs": ("Samples that wait to run", load.waiting),
        "sglang:num_retracted_reqs": ("Preempted samples that wait to run again", load.retracted),
        "sglang:num_paused_reqs": ("Samples that a pause holds up", load.paused),
        "sglang:utilization": ("Running samples over --max-running-requests", load.running / max(1, load.max_running)),
        "sglang:num_used_tokens": ("KV cache in use, without what is evictable", load.used_tokens),
        "sglang:max_total_num_tokens": ("Size of the KV cache", load.total_tokens),
        "sglang:token_usage": ("Share of the KV cache in use", load.usage),
        "sglang:kv_used_tokens": ("KV cache in use, without what is evictable", load.used_tokens),
        "sglang:kv_evictable_tokens": ("KV cache that only the prefix cache holds", load.evictable_tokens),
        "sglang:kv_available_tokens": ("KV cache that is free", free_tokens),
        "sglang:gen_throughput": ("Tokens generated a second, lately", tokens_per_s),
        "sglang:cache_hit_rate": ("Share of all prompt tokens that were cached", cache_hit_rate),
        "sglang:num_prefill_bootstrap_queue_reqs": ("Optimistic prefills that nobody wants yet", load.unwanted),
        "sglang:num_prefill_inflight_queue_reqs": ("Prompts wanted and not yet confirmed", load.sending),
        "sglang:num_decode_prealloc_queue_reqs": ("Hand-offs waiting for a peer or blocks", load.awaiting_blocks),
        "sglang:num_decode_transfer_queue_reqs": ("Hand-offs reserved and not yet confirmed", load.receiving),
        "sglang:pending_prealloc_token_usage": ("Share of the KV cache reserved for hand-offs", reserved_share),
        "sglang:num_decode_deferred_kv_release_reqs": ("Ended hand-offs whose reads may still land", load.quarantined),
        "sglang:hicache_host_used_tokens": ("KV cache in the host tier", load.host_used_tokens),
        "sglang:hicache_host_total_tokens": ("Size of the host tier", load.host_total_tokens),
        "baton:prefetching_reqs": ("Samples whose prefix is on its way into the cache", load.prefetching),
        "baton:lent_tokens": ("KV cache that other workers are reading from the prefix cache", load.lent_tokens),
        "baton:quarantined_tokens": ("KV cache that an abandoned read may still write", load.quarantined_tokens),
    }


def _totals(counters: Counters) -> Table:
    accept_length = 1 + counters.accepted_drafts / counters.verifications if counters.verifications else 0
    drops = counters.optimistic_drops
    return {
        "sglang:spec_accept_length": ("Tokens gained by a verification of drafts, since the start", accept_length),
        "baton:draft_verifications_total": ("Steps of one sample that verified drafts", counters.verifications),
        "baton:accepted_drafts_total": ("Drafts that were accepted", counters.accepted_drafts),
        "baton:non_finite_requests_total": ("Requests that met NaN or infinity", counters.non_finite_requests),
        "sglang:num_retracted_requests_total": ("Requests that were preempted", counters.retractions),
        "sglang:evicted_tokens_total": ("Tokens evicted from the prefix cache", counters.evicted_tokens),
        "sglang:num_prefill_retries_total": ("Optimistic prefills preempted by other prompts", drops),
        "baton:steps_total": ("Steps planned", counters.steps),
        "baton:graph_steps_total": ("Steps that replayed a CUDA graph", counters.graph_steps),
    }


def _dispatch_totals(report: RankReport) -> Table:
    return {
        "baton:dispatch_timed_total": ("Dispatches to experts that were timed", report.timed_dispatches),
        "baton:dispatch_wait_seconds_total": ("Timed dispatches' waiting for the slowest rank", report.wait_s),
        "baton:dispatch_move_seconds_total": ("Timed dispatches' moving of tokens", report.move_s),
    }
