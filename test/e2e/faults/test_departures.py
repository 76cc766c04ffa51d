"""A client that leaves takes its work for the helper processes with it."""

import json
import socket

import pytest

from support.servers import Gateway, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

SLOW_TEMPLATE = """
{% if messages[0].content == 'slow' %}
{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}
{% endif %}
{{ messages[0].content }}
"""
CLIENTS = 60  # their work would take 2 s each


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2, **fields}


def send(server, body):
    connection, data = socket.create_connection((server.reached_at, server.port)), json.dumps(body).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def slow_grammar(index):
    rules = "".join(f'r{n} ::= "{index}" r{n + 1} | "b"\n' for n in range(25_000))
    return chat("hello", ebnf=f'root ::= r0\n{rules}r25000 ::= "c"')


@pytest.mark.parametrize("way", ["worker", "gateway"])
@pytest.mark.parametrize("work", ["template", "grammar"])
def test_the_work_of_clients_that_have_left_is_dropped(scene, tmp_path, way, work):
    (template := tmp_path / "chat.jinja").write_text(SLOW_TEMPLATE)
    server = scene.workers("null", chat_template=template)
    if way == "gateway":
        server = scene.start(Gateway([], [server]))
    module = {"template": "baton.server.text.renderer", "grammar": "baton.server.grammars.compiler"}[work]
    bodies = [chat("slow") if work == "template" else slow_grammar(index) for index in range(CLIENTS)]
    clients = [send(server, body | {"stream": index % 2 == 1}) for index, body in enumerate(bodies)]
    wait_until(lambda: sum(module in process.cmdline() for process in server.family()) > 1, 30)
    for client in clients:
        client.close()
    response = server.post("/v1/chat/completions", chat("hello", regex="a+"), timeout=20)
    assert response.status_code == 200, response.text
