"""Network namespaces, for tests of software that listens on every interface or spans several hosts."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from support.stages import missing

CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
# Of two gloo ranks the order of their addresses decides which dials, so these must lie above loopback's.
_SUBNETS = {4: ("192.168.215.", "/24"), 6: ("fd77::", "/64")}
_SWITCH = "switch"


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
    original = os.open(_OWN_NAMESPACE, os.O_RDONLY)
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
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def _bring_up_loopback():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        try:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        except PermissionError:
            return False
    return True


class Host:
    """A namespace with a cable to the switch. Only its network is its own."""

    def __init__(self, stack, version, number):
        self._version, self._port = version, f"port{number}"
        with private_network():
            self._namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        stack.callback(os.close, self._namespace)
        _ip(f"link add name {self._port} type veth peer name eth0 netns /proc/{os.getpid()}/fd/{self._namespace}")
        _ip(f"link set dev {self._port} master {_SWITCH} up")
        self.address = self.add_address(number)

    def add_address(self, number):
        with self.entered():
            return _assign("eth0", self._version, number)

    def cut_off(self):
        """Its packets vanish, and nobody is told."""
        _ip(f"link set dev {self._port} nomaster")

    def reconnect(self):
        _ip(f"link set dev {self._port} master {_SWITCH}")

    @contextmanager
    def entered(self):
        """The processes that this thread starts meanwhile run on this host."""
        libc, original = ctypes.CDLL(None, use_errno=True), os.open(_OWN_NAMESPACE, os.O_RDONLY)
        try:
            _enter(libc, self._namespace)
            yield
        finally:
            _enter(libc, original)
            os.close(original)


@contextmanager
def hosts(count, version=4):
    """Yields hosts that have only this version of IP. They and the calling thread reach each other, and no more."""
    with ExitStack() as stack:
        if not (shutil.which("ip") and stack.enter_context(private_network())):
            missing("several hosts need iproute2, and the right to create network namespaces")
        _ip(f"link add name {_SWITCH} address 02:00:00:00:00:01 type bridge")  # or it would borrow a port's address
        _assign(_SWITCH, version, 254)
        yield [Host(stack, version, number) for number in range(1, count + 1)]


def _assign(interface, version, number):
    prefix, length = _SUBNETS[version]
    _ip(f"address add {prefix}{number}{length} dev {interface}" + " nodad" * (version == 6))
    _ip(f"link set dev {interface} up")
    return f"{prefix}{number}"


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True)
