"""A network namespace for tests of software that listens on every interface."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from contextlib import contextmanager

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


@contextmanager
def private_network():
    """Moves the calling thread, and so the sockets, threads and processes that it creates, to a network of only `lo`.

    Yields whether it did: where that is not permitted, nothing changes. Threads that already run (those of a pool,
    say) stay outside, and nothing can be downloaded from inside.
    """
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None, use_errno=True)
    original = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        # Entering the namespace that we are in proves that there is a way back.
        if libc.setns(original, CLONE_NEWNET) != 0 or libc.unshare(CLONE_NEWNET) != 0:
            yield False
            return
        try:
            usable = _bring_up_loopback()
            if not usable:
                _enter(libc, original)
            yield usable
        finally:
            _enter(libc, original)
    finally:
        os.close(original)


def _enter(libc, namespace):
    if libc.setns(namespace, CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot return to the original network namespace")


def _bring_up_loopback():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        try:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        except PermissionError:
            return False
    return True
