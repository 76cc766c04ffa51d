"""A TCP relay in front of a prefill worker, which can hold, cut or damage the cache on its way to decode."""

import contextlib
import socket
import threading

import requests

from support.servers import bootstrap_fields

HOST = "127.0.0.2"
_HANDSHAKE_BYTES = 256  # a transport's greeting is shorter than this, and a page is longer


class Relay:
    """Listens on the worker's own port numbers at another loopback address, so it need not read the protocol.

    To a router it looks like the worker. Only the transport's bytes are tampered with; messages always pass.
    """

    def __init__(self, prefill):
        self.url = f"http://{HOST}:{prefill.port}"
        self.bootstrap_port = prefill.bootstrap_port
        self.is_holding_bytes = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._damages = False
        self._sockets, self._data_sockets = [], []
        manager_port = requests.get(f"http://127.0.0.1:{prefill.bootstrap_port}/baton/worker", timeout=5).json()["port"]
        for _, port in prefill.listeners():
            listener = socket.create_server((HOST, port), backlog=512)
            self._sockets.append(listener)
            carries_data = port not in (prefill.port, prefill.bootstrap_port, manager_port)
            _spawn(self._accept, listener, port, carries_data)

    def address(self, room):
        return bootstrap_fields(self.bootstrap_port, room, HOST)

    def hold(self):
        self._flowing.clear()

    def release(self):
        self.is_holding_bytes = False
        self._flowing.set()

    def cut(self):
        _shut(*self._data_sockets)
        self.release()

    def flip_a_byte(self):
        self._damages = True

    def close(self):
        _shut(*self._sockets)
        self.release()
        for each in self._sockets:
            each.close()

    def _accept(self, listener, port, carries_data):
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", port))
                except ConnectionError:
                    near.close()
                    continue
                self._sockets += [near, far]
                self._data_sockets += [near, far] * carries_data
                for source, target in ((near, far), (far, near)):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _spawn(self._pump, source, target, carries_data and source is far)

    def _pump(self, source, target, is_cache):
        passed_bytes = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                passed_bytes += len(data)
                if is_cache and passed_bytes > _HANDSHAKE_BYTES:
                    self.is_holding_bytes = not self._flowing.is_set()
                    self._flowing.wait()
                    if self._damages and len(data) > _HANDSHAKE_BYTES:
                        data[_HANDSHAKE_BYTES] ^= 0x40
                        self._damages = False
                target.sendall(data)
        _shut(source, target)


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
