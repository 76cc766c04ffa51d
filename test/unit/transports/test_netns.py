import socket
import subprocess
import sys

import pytest

from support.netns import private_network


def test_a_private_network_has_a_loopback_of_its_own_and_is_left_afterwards():
    with socket.create_server(("127.0.0.1", 0)) as outside:
        address = outside.getsockname()
        with private_network() as private:
            if not private:
                pytest.skip("this user may not create network namespaces")
            code = f"import socket; server = socket.create_server({address}); socket.create_connection({address})"
            subprocess.run([sys.executable, "-c", code], check=True)
        socket.create_connection(address).close()
