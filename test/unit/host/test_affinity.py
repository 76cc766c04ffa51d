"""Placement, on a made-up sysfs of a server with two sockets, eight GPUs and eight NICs."""

import json
import os
import subprocess
import sys

import pytest

from baton.parallel import affinity
from baton.utils.errors import StartupError

NICS = [f"mlx5_{i}" for i in range(8)]
ALL = ",".join(NICS)
GPUS = [f"0000:{0x1B + 0x10 * i:02x}:00.0" for i in range(8)]


def plug(root, bridges, address, node, nic=None):
    device = root.joinpath("devices", *bridges, address)
    device.mkdir(parents=True)
    (device / "numa_node").write_text(f"{node}\n")
    links = {f"bus/pci/devices/{address}": device}
    if nic:
        (device / "infiniband" / nic).mkdir(parents=True)
        (device / "infiniband" / nic / "device").symlink_to(device)
        links[f"class/infiniband/{nic}"] = device / "infiniband" / nic
    for link, target in links.items():
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        (root / link).symlink_to(target)


def switch(number):
    """Two switches hang on each host bridge."""
    return [f"pci0000:{number // 2:02x}", f"0000:{number // 2:02x}:0{number % 2}.0", f"0000:{0xE0 + number:x}:00.0"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Slot i holds GPU i and the NIC numbered 7 - i, so that neither names nor ranks give the answer away."""

    def build(bridges_of_slot=switch, node_of_slot=lambda slot: slot // 4):
        for slot in range(8):
            bridges, node = bridges_of_slot(slot), node_of_slot(slot)
            plug(tmp_path, bridges, GPUS[slot], node)
            plug(tmp_path, bridges, f"0000:{0x1C + 0x10 * slot:02x}:00.0", node, NICS[7 - slot])
        return tmp_path

    monkeypatch.setattr(affinity, "SYSFS", tmp_path)
    return build


def chosen(setting=ALL):
    """Each rank's one NIC, by its number."""
    choices = [affinity.nearest_ib_devices(setting, gpu, GPUS[gpu].upper(), gpu) for gpu in range(8)]
    return [NICS.index(name) for (name,) in choices]


def test_each_gpu_takes_the_nic_on_its_switch(server):
    server()
    assert chosen() == [7, 6, 5, 4, 3, 2, 1, 0]


def test_gpus_that_share_a_switch_share_out_its_nics(server):
    server(lambda slot: switch(slot // 2))
    assert chosen() == [6, 7, 4, 5, 2, 3, 0, 1]


def test_a_host_bridge_is_nearer_than_a_node_and_a_node_than_the_rest(server):
    server()
    assert chosen("mlx5_0, mlx5_5, mlx5_6") == [6, 6, 5, 5, 0, 0, 0, 0]


def test_on_a_flat_bus_the_node_decides(server):
    server(lambda slot: ["pci0000:00"])
    assert chosen() == [4, 5, 6, 7, 0, 1, 2, 3]


def test_with_nothing_known_the_ranks_take_turns(server):
    server(lambda slot: ["pci0000:00"], lambda slot: -1)
    assert chosen() == list(range(8))
    assert affinity.nearest_ib_devices(ALL, 0, None, 3) == ("mlx5_3",)
    assert affinity.nearest_ib_devices(ALL, 0, "0000:ff:00.0", 5) == ("mlx5_5",)


def test_a_software_device_is_the_farthest(server):
    (server() / "class/infiniband/rxe0").mkdir()
    assert affinity.nearest_ib_devices("rxe0,mlx5_4", 0, GPUS[0], 0) == ("mlx5_4",)


def test_a_list_stays_whole_without_a_gpu_or_with_a_name_that_the_transport_will_refuse(server):
    server()
    assert affinity.nearest_ib_devices(ALL, None, None, 3) == tuple(NICS)
    assert affinity.nearest_ib_devices("mlx5_7,mxl5_0", 0, GPUS[0], 0) == ("mlx5_7", "mxl5_0")
    assert affinity.nearest_ib_devices(None, 0, GPUS[0], 0) == ()


def test_a_map_is_read_by_gpu_from_the_flag_or_a_file(server):
    file = server() / "nics.json"
    file.write_text(json.dumps({"4": "mlx5_0, mlx5_7", "5": "mlx5_1", "6": "mlx5_1"}))
    for setting in (file.read_text(), str(file)):
        assert affinity.nearest_ib_devices(setting, 4, GPUS[4], 0) == ("mlx5_0", "mlx5_7")
        assert affinity.nearest_ib_devices(setting, None, None, 0) == ("mlx5_0", "mlx5_7", "mlx5_1")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('{"1": "mlx5_1"}', "add an entry for GPU 0"),
        ('{"0":\n', "must map GPU numbers"),
        ('{"first": "mlx5_0"}', "must map GPU numbers"),
        ('{"0": 3}', "must map GPU numbers"),
        ('["mlx5_0"]', "must map GPU numbers"),
        ("{}", "must map GPU numbers"),
        ('{"0": ""}', "with commas"),
        ("mlx5_0\nmlx5_1", "with commas"),
        (",", "with commas"),
        ("absent.json", "cannot be read"),
    ],
)
def test_a_bad_setting_gets_one_line(setting, cause):
    with pytest.raises(StartupError, match=f"^--disaggregation-ib-device .*{cause}.*$"):
        affinity.nearest_ib_devices(setting, 0, GPUS[0], 0)


BIND = """
import json, logging, os, pathlib, sys
from concurrent.futures import ThreadPoolExecutor
from baton.parallel import affinity

def cpus(pool):
    return sorted(pool.submit(os.sched_getaffinity, 0).result())

logging.basicConfig(level="INFO")
affinity.SYSFS = pathlib.Path(sys.argv[1])
earlier = ThreadPoolExecutor(1)
cpus(earlier)
for device in sys.argv[2:]:
    affinity.bind_to_numa_node(device)
    maps = pathlib.Path("/proc/self/numa_maps")
    policy = maps.read_text().split()[1] if maps.exists() else None
    print(json.dumps([[sorted(os.sched_getaffinity(0)), cpus(earlier), cpus(ThreadPoolExecutor(1))], policy]))
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_every_thread_is_bound_to_the_allowed_cpus_of_a_known_node(server):
    allowed = sorted(os.sched_getaffinity(0))
    root = server(node_of_slot=lambda slot: [0, 1, 2, -1][slot % 4])
    for node, cpus in enumerate([f"{allowed[-1]}-{allowed[-1] + 3},9000", "9001-9004"]):
        (root / f"devices/system/node/node{node}").mkdir(parents=True)
        (root / f"devices/system/node/node{node}/cpulist").write_text(cpus + "\n")
    devices = ["0000:ff:00.0", GPUS[3], GPUS[2], GPUS[1], GPUS[0]]
    command = [sys.executable, "-c", BIND, root, *devices]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    *unbound, (threads, policy) = map(json.loads, child.stdout.splitlines())
    assert [threads for threads, _ in unbound] == [[allowed] * 3] * 4
    assert threads == [allowed[-1:]] * 3
    is_forbidden = "Operation not permitted" in child.stderr
    assert policy in ("prefer:0", None) or is_forbidden


def test_without_libnuma_the_cpus_are_still_bound_and_one_line_says_what_to_install(server):
    cpu, node = max(os.sched_getaffinity(0)), server() / "devices/system/node/node0"
    node.mkdir(parents=True)
    (node / "cpulist").write_text(f"{cpu}\n")
    script = BIND.replace("earlier = ", "affinity._LIBNUMA = 'no-such-library.so'\nearlier = ")
    command = [sys.executable, "-c", script, affinity.SYSFS, GPUS[0]]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(child.stdout)[0] == [[cpu]] * 3
    assert child.stderr.count("install libnuma") == 1
