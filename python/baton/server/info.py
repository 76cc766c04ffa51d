"""The replies of `/model_info`, `/server_info` and the load routes, in the shapes that SGLang's clients read."""

import json
import time
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from baton.core.messages import Counters, Load
from baton.server.api.parsing import Json
from baton.server.checks import check_dp_rank
from baton.server.frontend import Frontend
from baton.utils.modes import Mode
from baton.utils.version import __version__

_STARTED = int(time.time())


def model_entry(frontend: Frontend) -> Json:
    name = frontend.card.served_model_name
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "sglang",  # routers choose their dialect by this
        "root": name,
        "parent": None,
        "max_model_len": frontend.card.context_length,
    }


def model_info(frontend: Frontend) -> Json:
    card = frontend.card
    return {
        "model_path": card.model_path,
        "served_model_name": card.served_model_name,
        "tokenizer_path": card.tokenizer_path,
        "model_type": card.model_type,
        "architectures": card.architectures,
        "is_generation": not card.is_embedding,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "preferred_sampling_params": card.preferred_sampling or None,
        "weight_version": frontend.backend.weight_version,
        "load_format": card.load_format,
        "disaggregation_mode": frontend.mode.flag,
        "tool_call_parser": card.tool_call_parser,
        "reasoning_parser": card.reasoning_parser,
    }


def server_info(frontend: Frontend, settings: Mapping[str, Any]) -> Json:
    card = frontend.card
    return {
        **settings,
        "disaggregation_mode": frontend.mode.flag,  # which may have changed since the start
        **_for_routers(settings),
        **_for_trainers(frontend.mode, settings),
        "model_path": card.model_path,
        "served_model_name": card.served_model_name,
        "tokenizer_path": card.tokenizer_path,
        "context_length": card.context_length,
        "tool_call_parser": card.tool_call_parser,
        "reasoning_parser": card.reasoning_parser,
        "weight_version": frontend.backend.weight_version,
        "status": "ready" if frontend.is_healthy else "unavailable",
        "dp_size": frontend.dp_ranks,
        "max_total_num_tokens": min(load.total_tokens for load in frontend.backend.loads),
        "max_req_input_len": card.longest_prompt(new_tokens=1),
        "version": __version__,
        "internal_states": [
            {"last_gen_throughput": rate} | _speculation(counters)
            for rate, counters in zip_longest(frontend.throughput.tokens_per_s, frontend.counters)
        ],
    }


def _for_routers(settings: Mapping[str, Any]) -> Json:
    """What sgl-router reads to write OpenAI's replies itself from those of `/generate`, in the types that it needs."""
    variables = json.loads(settings.get("default_chat_template_kwargs", "{}"))
    return {"default_chat_template_kwargs": variables or None, "enable_cache_report": True}


def _for_trainers(mode: Mode, settings: Mapping[str, Any]) -> Json:
    """What slime reads of a worker before it attaches, beside its flags."""
    if "enable_dp_attention" not in settings:  # a gateway has no such flags
        return {}
    replicas = 1 if settings["enable_dp_attention"] else settings["dp_size"]
    told: Json = {"num_gpus": settings["tp_size"] * settings["pp_size"] * replicas}  # the ranks that join its group
    told["speculative_eagle_topk"] = 1  # drafts form a chain, whatever the flag says
    # SGLang's words for what always holds here: the room leads decode to prefill's DP rank, whichever that is.
    if mode is Mode.PREFILL:
        told["load_balance_method"] = "follow_bootstrap_room"
    if mode is Mode.DECODE:
        told["prefill_round_robin_balance"] = True
    return told


def _speculation(counters: Counters | None) -> Json:
    if counters is None or not counters.verifications:
        return {}
    return {"avg_spec_accept_length": 1 + counters.accepted_drafts / counters.verifications}


def short_load(frontend: Frontend) -> list[Json]:
    return [
        {
            "dp_rank": dp_rank,
            "num_reqs": load.running + load.waiting,
            "num_waiting_reqs": load.waiting,
            "num_tokens": load.used_tokens + load.waiting_tokens,
        }
        for dp_rank, load in enumerate(frontend.backend.loads)
    ]


def loads(frontend: Frontend, settings: Mapping[str, Any], dp_rank: int | None = None) -> Json:
    check_dp_rank(dp_rank, frontend.dp_ranks, "dp_rank")
    states = zip(frontend.backend.loads, frontend.throughput.tokens_per_s, strict=True)
    ranks = [{"dp_rank": i, **_long_load(frontend, *state)} for i, state in enumerate(states) if dp_rank in (None, i)]
    timestamp = time.strftime("%FT%TZ", time.gmtime())
    return {"timestamp": timestamp, "version": __version__, **_accelerators(settings), "loads": ranks}


def _accelerators(settings: Mapping[str, Any]) -> Json:
    """The kind and number of devices of one DP rank. A gateway has none."""
    if "device" not in settings:
        return {"accelerator": None, "num_accelerators": 0}
    groups = settings["dp_size" if settings["enable_dp_attention"] else "attn_dp_size"]
    return {"accelerator": settings["device"], "num_accelerators": settings["tp_size"] * settings["pp_size"] // groups}


def _long_load(frontend: Frontend, load: Load, tokens_per_s: float) -> Json:
    transfer = frontend.metrics.last_transfer
    return {
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_total_reqs": load.running + load.waiting,
        "num_waiting_uncached_tokens": load.waiting_tokens,
        "num_used_tokens": load.used_tokens,
        "num_total_tokens": load.used_tokens + load.waiting_tokens,
        "max_total_num_tokens": load.total_tokens,
        "max_running_requests": load.max_running,
        "token_usage": load.usage,
        "gen_throughput": tokens_per_s,
        "cache_hit_rate": frontend.throughput.cache_hit_rate,
        "utilization": load.running / max(1, load.max_running),
        "disaggregation": {
            "mode": frontend.mode.flag,
            "prefill_bootstrap_queue_reqs": load.unwanted,
            "prefill_inflight_queue_reqs": load.sending,
            "decode_prealloc_queue_reqs": load.awaiting_blocks,
            "decode_transfer_queue_reqs": load.receiving,
            "decode_retracted_queue_reqs": load.retracted,
            "kv_transfer_speed_gb_s": transfer.gib_per_s if transfer else 0.0,
            "kv_transfer_latency_ms": transfer.latency_s * 1e3 if transfer else 0.0,
        },
    }
