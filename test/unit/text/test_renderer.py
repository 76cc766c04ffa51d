"""What a chat template cannot do to the server that renders it."""

import asyncio
from contextlib import closing

import psutil
import pytest

from baton.errors import RequestError
from baton.server.text.files import TextFiles
from baton.server.text.renderer import ChatRenderer
from baton.server.text.template import ChatTemplate

# (source, what the refusal says). Nothing here leaves the template's own process.
ENDLESS = {
    "loops": ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 0.5 s"),
    "power": ("{{ 9 ** (9 ** 12) }}", "more than 0.5 s"),
}
OTHER_EXCESSES = {
    "repeat": ("{{ 'a' * 10 ** 10 }}", "MemoryError"),
    "filter": ("{{ 'a' | center(10000000000) }}", "MemoryError"),
    "long": ("{{ 'a' * 70000000 }}", "more than 67108864 characters"),
    "recursion": ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    "surrogate": ("{{ '%c' % 55296 }}", "surrogate"),
    "objects": ("{{ strftime_now.__globals__.json }}", "unsafe"),
    "formats": ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
    "files": ("{% include 'chat.jinja' %}", "no loader"),
}


# Faulting in 70 MB can take half a second, so the clock must not get to the other excesses before their own limits do.
@pytest.mark.parametrize(("excesses", "limit_s"), [(ENDLESS, 0.5), (OTHER_EXCESSES, 60)], ids=["time", "others"])
def test_an_excess_costs_its_own_request_alone(excesses, limit_s):
    branches = "".join(f"{{% if case == '{name}' %}}{source}{{% endif %}}" for name, (source, _) in excesses.items())
    files = TextFiles("", chat_templates={"default": branches + "{{ messages[0].content }}"})
    ChatTemplate(files)  # compiling, which the server does itself, computes none of it
    others = set(psutil.Process().children())

    async def run(renderer):
        for case, (_, said) in excesses.items():
            with pytest.raises(RequestError, match=said) as caught:
                await renderer.render([{"content": "hi"}], variables={"case": case})
            assert caught.value.status == 400
            assert await renderer.render([{"content": 2**70}]) == str(2**70)

    with closing(ChatRenderer(files, limit_s)) as renderer:
        asyncio.run(run(renderer))
    assert set(psutil.Process().children()) == others


def test_the_loop_runs_while_a_template_does():
    async def run(renderer):
        rendering = asyncio.ensure_future(renderer.render([{"content": "hi"}]))
        await asyncio.sleep(0)
        assert not rendering.done()
        with pytest.raises(RequestError):
            await rendering

    with closing(ChatRenderer(TextFiles("", chat_templates={"default": ENDLESS["loops"][0]}), 0.1)) as renderer:
        asyncio.run(run(renderer))
