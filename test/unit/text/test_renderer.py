"""What a chat template cannot do to the server that renders it."""

import asyncio
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from baton.server.subprocess_pool import MAX_CHILDREN
from baton.server.text.files import TextFiles
from baton.server.text.renderer import ChatRenderer
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError

# (source, what the refusal says). Nothing here leaves the template's own process.
ENDLESS = {
    "loops": ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more than 0.5 s"),
    "power": ("{{ 9 ** (9 ** 12) }}", "more than 0.5 s"),
}
OTHER_LIMITS = {
    "repeat": ("{{ 'a' * 10 ** 10 }}", "MemoryError"),
    "filter": ("{{ 'a' | center(10000000000) }}", "MemoryError"),
    "long": ("{{ 'a' * 70000000 }}", "more than 67108864 characters"),
    "recursion": ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
    "surrogate": ("{{ '%c' % 55296 }}", "surrogate"),
    "objects": ("{{ strftime_now.__globals__.json }}", "unsafe"),
    "formats": ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
    "files": ("{% include 'chat.jinja' %}", "no loader"),
}


# Faulting in 70 MB can take half a second, so the clock must not get to the other cases before their own limits do.
@pytest.mark.parametrize(("cases", "limit_s"), [(ENDLESS, 0.5), (OTHER_LIMITS, 60)], ids=["time", "others"])
def test_an_exceeded_limit_costs_its_own_request_alone(cases, limit_s):
    branches = "".join(f"{{% if case == '{name}' %}}{source}{{% endif %}}" for name, (source, _) in cases.items())
    files = TextFiles("", chat_templates={"default": branches + "{{ messages[0].content }}"})
    ChatTemplate(files)  # compiling, which the server does itself, computes none of it
    others = set(psutil.Process().children())

    async def run(renderer):
        for case, (_, said) in cases.items():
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


SLOW, QUICK = [{"content": "slow"}], [{"content": "hi"}]


@pytest.fixture
def patient():
    """A renderer whose slow chats outlast any test, and a function that lists its children."""
    template = f"{{% if messages[0].content == 'slow' %}}{ENDLESS['loops'][0]}{{% endif %}}done"
    others = set(psutil.Process().children())
    with closing(ChatRenderer(TextFiles("", chat_templates={"default": template}), 3600)) as renderer:
        yield renderer, lambda: set(psutil.Process().children()) - others
    assert set(psutil.Process().children()) == others


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_chats_pass_a_slow_one_and_closing_does_not_wait_for_it(patient):
    renderer, children = patient

    async def run():
        assert not children()
        slow = asyncio.create_task(renderer.render(SLOW))
        await asyncio.sleep(0)
        for _ in range(3):
            assert await renderer.render(QUICK) == "done"
        assert len(children()) == 2
        renderer.close()
        for request in (slow, renderer.render(QUICK)):
            with pytest.raises(RequestError) as caught:
                await request
            assert caught.value.status == 503

    asyncio.run(run())


def test_chats_that_nobody_awaits_are_dropped_whether_they_run_or_wait(patient):
    renderer, children = patient

    async def run():
        slow = [asyncio.create_task(renderer.render(SLOW)) for _ in range(3 * MAX_CHILDREN)]
        await until(lambda: len(children()) == MAX_CHILDREN)
        last = asyncio.create_task(renderer.render(QUICK))
        await asyncio.sleep(0.2)
        assert len(children()) == MAX_CHILDREN and not last.done()
        for request in slow:
            request.cancel()
        assert await last == "done"

    asyncio.run(run())


def test_a_child_that_was_killed_while_idle_fails_no_chat(patient):
    renderer, children = patient
    assert asyncio.run(renderer.render(QUICK)) == "done"
    (child,) = children()
    child.kill()
    asyncio.run(until(lambda: child.status() == psutil.STATUS_ZOMBIE))
    assert asyncio.run(renderer.render(QUICK)) == "done"


@pytest.mark.parametrize("program", ["/bin/false", "/nowhere"])
def test_children_that_cannot_start_fail_each_chat_and_no_later_one(patient, monkeypatch, program):
    renderer, _ = patient

    async def run():
        return await asyncio.gather(*(renderer.render(QUICK) for _ in range(3)), return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", program)
        assert [error.status for error in asyncio.run(run())] == [503] * 3
    assert asyncio.run(run()) == ["done"] * 3


CAPPED = """
import asyncio, resource
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from baton.server.grammars.checker import GrammarChecker
from baton.server.grammars.compiler import CompilerSetup
from baton.server.text.renderer import ChatRenderer
from unit.text.replies import VOCAB_SIZE, text_files
files = text_files(template="done")
asyncio.run(GrammarChecker(CompilerSetup(files.tokenizer_json, VOCAB_SIZE, (258,), 60)).check('start: "a"', "ebnf"))
print(asyncio.run(ChatRenderer(files).render([{"content": "hi"}])))
"""


def test_children_work_under_an_inherited_cap_on_memory(pytestconfig):
    result = subprocess.run([sys.executable, "-c", CAPPED], cwd=pytestconfig.rootpath / "test", capture_output=True)
    assert result.stdout == b"done\n", result.stderr
