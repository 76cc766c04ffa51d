"""A name service of the test's own, in a process that can reach nothing but loopback."""

import socket
from ipaddress import ip_address


class Resolver:
    """`names` maps a name to its addresses. `strays` has the other hosts that anything has tried to connect to."""

    def __init__(self, monkeypatch):
        self.names, self.asked, self.strays = {}, [], []
        self._getaddrinfo, connect = socket.getaddrinfo, socket.socket.connect

        def connect_locally(connection, address):
            if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1"):
                self.strays.append(address[0])
                raise ConnectionRefusedError
            return connect(connection, address)

        monkeypatch.setattr(socket, "getaddrinfo", self._look_up)
        monkeypatch.setattr(socket.socket, "connect", connect_locally)

    def _look_up(self, host, port, family=0, type=0, proto=0, flags=0):
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            self.asked.append(host)
            addresses = self.names.get(host, ())
        if not (addresses := addresses() if callable(addresses) else addresses):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [e for a in addresses for e in self._getaddrinfo(a, port, 0, type, proto, socket.AI_NUMERICHOST)]
