"""Every command in the README and the manual is one that its program takes."""

import itertools
import re
import runpy
import shlex

import pytest

from support.commands import PROGRAM, ROOT, flags_of, parse, program_in

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def case(page, match, *values):
    """The benchmarks load torch and more before they parse."""
    program = program_in(match)
    marks = pytest.mark.stage("integration" if program.startswith(("benchmark.", "test/simulation/")) else "cpu")
    return pytest.param(program, match.string[match.end() :], *values, marks=marks, id=f"{page.name}-{program}")


def whole_commands():
    """Those in blocks of code, each with the last block of YAML before it. `test_guides.py` runs the guides' own."""
    for page in (page for page in PAGES if page.parent.name != "guides"):
        yaml = ""
        for language, code in BLOCK.findall(page.read_text()):
            yaml = code if language == "yaml" else yaml
            lines = code.replace("\\\n", " ").splitlines() if language in ("sh", "bash", "") else ()
            yield from (case(page, match, yaml) for line in lines for match in PROGRAM.finditer(line))


def mentions():
    """Those in the text, which may leave things out."""
    for page in PAGES:
        spans = re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text()))
        yield from (case(page, match) for span in spans if (match := PROGRAM.search(span)))


def arguments_in(text):
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return list(itertools.takewhile(lambda word: word.strip("|&;<>()"), lexer))


@pytest.mark.parametrize(("program", "rest", "yaml"), list(whole_commands()))
def test_a_command_parses(program, rest, yaml, tmp_path, monkeypatch):
    arguments = arguments_in(rest)
    if "--config" in arguments:
        monkeypatch.chdir(tmp_path)
        (tmp_path / arguments[arguments.index("--config") + 1]).write_text(yaml)
    parse(program, arguments)


@pytest.mark.parametrize(("program", "rest"), list(mentions()))
def test_a_mention_names_real_flags(program, rest):
    assert set(re.findall(r"(?<![\w-])--[\w-]+", rest)) <= flags_of(program)


def test_commands_of_every_kind_are_found():
    found = {each.values[0] for each in whole_commands()}
    assert found >= {"baton", "launch_server", "baton.launch_router", "sglang_router.launch_router", "baton.compare"}


def test_the_page_of_flags_is_current():
    script = runpy.run_path(str(ROOT / "docs/write_flags.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `make docs`"


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def exists(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not exists(*link)] == []
