"""The trainer's side of a weight update, opened the way that RL frameworks open it."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import Backend, _new_process_group_helper, _world

from support.servers import free_port

_NUMBERS = count()


class Trainer:
    """`members` maps a function that posts (route, body) to that worker's number of ranks."""

    def __init__(self, members, timeout_s=60, address="127.0.0.1"):
        name = f"policy_{next(_NUMBERS)}"  # torch never takes a name twice
        self._members, self._name, self._pool = members, name, ThreadPoolExecutor(len(members))
        port, size, offset, joining = free_port(), 1 + sum(members.values()), 1, []
        for post, ranks in members.items():
            place = {"master_address": address, "master_port": str(port), "rank_offset": offset, "world_size": size}
            body = place | {"group_name": name, "backend": "gloo", "timeout": timeout_s}
            joining.append(self._pool.submit(post, "/init_weights_update_group", body))
            offset += ranks
        timeout = timedelta(seconds=60)
        with socket.create_server((address, port)) as listener:
            store = dist.TCPStore(address, port, size, True, timeout, master_listen_fd=listener.detach())
        self._group, _ = _new_process_group_helper(
            size, 0, [], Backend("gloo"), dist.PrefixStore(name, store), group_name=name, timeout=timeout
        )
        _world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
        assert all(reply.result()["success"] for reply in joining)

    def send(self, tensors, *, broadcasts=None, **fields):
        """Returns each worker's reply. It may stop after some of the broadcasts, like a trainer that dies."""
        body = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
            "group_name": self._name,
        }
        replies = [self._pool.submit(post, "/update_weights_from_distributed", body | fields) for post in self._members]
        sent = list(tensors.values())
        if fields.get("load_format") == "flattened_bucket":
            sent = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in sent])]
        for tensor in sent[:broadcasts]:
            dist.broadcast(tensor, 0, group=self._group)
        return [reply.result() for reply in replies]

    def close(self):
        for post in self._members:
            assert post("/destroy_weights_update_group", {"group_name": self._name})["success"]
        self._group.abort()
        for registry in (_world.pg_map, _world.pg_names, _world.pg_group_ranks, _world.pg_backend_config):
            registry.pop(self._group, None)
        self._pool.shutdown()
