"""What routers and trainers read in `/server_info` before they attach to a worker."""

import pytest

from baton.config.worker_parser import from_keywords
from baton.server import info
from baton.utils.flags import public_values
from unit.api.test_dp_ranks import front_end


def told(**flags):
    args, frontend = from_keywords({"model_path": "m"} | flags), front_end()
    frontend.mode = args.mode
    return info.server_info(frontend, public_values(args))


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(
    "expected",
    [
        {},
        {"disaggregation_mode": "prefill", "load_balance_method": "follow_bootstrap_room"},
        {"disaggregation_mode": "decode", "prefill_round_robin_balance": True},
    ],
)
def test_it_has_the_settings_that_slime_asserts(expected, offloads):
    settings = told(disaggregation_mode=expected.get("disaggregation_mode"), enable_memory_saver=offloads)
    assert (expected | {"enable_memory_saver": offloads}).items() <= settings.items()
    assert "enable_return_routed_experts" not in settings


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [({"pp": 2}, 8), ({"dp": 2}, 8), ({"dp": 2, "enable_dp_attention": True}, 4), ({"attn_dp_size": 2, "dp": 3}, 12)],
)
def test_it_counts_every_rank_that_would_join_a_group(flags, ranks):
    assert told(tp=4, **flags)["num_gpus"] == ranks


def test_it_has_the_types_that_sgl_router_parses():
    plain, with_variables = told(), told(default_chat_template_kwargs='{"thinking": true}')
    assert [each["default_chat_template_kwargs"] for each in (plain, with_variables)] == [None, {"thinking": True}]
    assert plain["enable_cache_report"] is True and plain["incremental_streaming_output"] is False
    assert not plain.get("enable_http2")  # it would speak nothing else to the worker
