import json

import pytest

from baton.config.kv_events import read_kv_events_config
from baton.utils.errors import StartupError


def read(**keys):
    return read_kv_events_config(json.dumps({"publisher": "zmq", **keys}))


@pytest.mark.parametrize("text", [None, "", "{}", '{"publisher": "null", "endpoint": "tcp://*:5557"}'])
def test_no_publisher_is_off(text):
    assert read_kv_events_config(text) is None


@pytest.mark.parametrize(
    ("keys", "address", "binds", "is_local"),
    [
        ({}, "tcp://127.0.0.1:5557", True, True),
        ({"endpoint": "tcp://*:6000"}, "tcp://*:6000", True, False),
        ({"endpoint": "tcp://0.0.0.0:6000"}, "tcp://0.0.0.0:6000", True, False),
        ({"endpoint": "tcp://[::]:6000"}, "tcp://[::]:6000", True, False),
        ({"endpoint": "tcp://router.test:6000"}, "tcp://router.test:6000", False, False),
        ({"endpoint": "tcp://[::1]:6000"}, "tcp://[::1]:6000", False, True),
        ({"endpoint": "tcp://localhost:6000", "bind": True}, "tcp://127.0.0.1:6000", True, True),
        ({"endpoint": "ipc:///run/events"}, "ipc:///run/events", True, True),
    ],
)
def test_it_binds_loopback_unless_told_otherwise_and_connects_to_a_named_host(keys, address, binds, is_local):
    live = read(**keys).live
    assert (str(live), live.binds, live.is_local) == (address, binds, is_local)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"publisher": "kafka"}, "'kafka' - at `$.publisher`"),
        ({"replay": "tcp://*:1"}, "unknown field `replay`"),
        ({"endpoint": "5557"}, "write it like tcp://127.0.0.1:5557"),
        ({"endpoint": ""}, "write it like"),
        ({"endpoint": "tcp://*:*"}, "write it like"),
        ({"endpoint": "tcp://::1:5557"}, "write it like"),
        ({"endpoint": "tcp://a b:5557"}, "write it like"),
        ({"endpoint": "inproc://events"}, "write it like"),
        ({"replay_endpoint": "tcp://*:0"}, "port 0"),
        ({"endpoint": "tcp://*:70000"}, "port 70000"),
        ({"endpoint": "tcp://*:5557", "bind": False}, "cannot connect"),
        ({"replay_endpoint": "tcp://*:5557"}, "collide"),
        ({"buffer_steps": -1}, "buffer_steps"),
        ({"hwm": 0}, "hwm"),
        ({"format": "vllm"}, "format"),
        ({"topic": "\ud800"}, "surrogates"),
    ],
)
def test_a_mistake_is_named(keys, said):
    with pytest.raises(StartupError, match="--kv-events-config") as raised:
        read(**keys)
    assert said in str(raised.value)


@pytest.mark.parametrize(("text", "said"), [("zmq", "JSON object"), ("[1]", "JSON object"), ('{"topic": "a"}', "add")])
def test_text_that_names_no_publisher_is_refused(text, said):
    with pytest.raises(StartupError, match=said):
        read_kv_events_config(text)


def test_each_dp_rank_takes_the_next_port():
    config = read(replay_endpoint="tcp://*:5559")
    assert config.bound_ports(2) == [5557, 5558, 5559, 5560]
    with pytest.raises(StartupError, match="at least 3 away"):
        config.bound_ports(3)
    with pytest.raises(StartupError, match="port 65536"):
        read(endpoint="tcp://*:65535").bound_ports(2)


def test_another_worker_gets_other_listeners_and_the_same_subscriber():
    def moved(**keys):
        return read_kv_events_config(read(**keys).with_ports_moved(10))

    default = moved(replay_endpoint="tcp://*:6000", topic="kv@é", buffer_steps=5)
    assert (str(default.live), default.bound_ports(1)) == ("tcp://127.0.0.1:5567", [5567, 6010])
    assert (default.topic, default.buffer_steps) == ("kv@é", 5)
    assert moved(endpoint="tcp://router.test:6000").live == read(endpoint="tcp://router.test:6000").live
    assert str(moved(endpoint="ipc:///run/events").live.moved(1)) == "ipc:///run/events_10_dp1"
