"""Agent frameworks and coding agents, unmodified, against a pair of workers: directly, and behind a gateway.

They run in a network that has only the test's own servers.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import agent_model
from support.agent_model import ANSWER, ARGUMENTS, PROOF, write_agent_model
from support.netns import private_network
from support.servers import Gateway, Worker, running
from support.tools import Tool

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

HERE = Path(__file__).parent
CODEX_CONFIG = """
model = "tiny"
model_provider = "baton"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}
model_providers.baton = {{ name = "Baton", base_url = "{url}/v1" }}
"""


@pytest.fixture(scope="module")
def tools():
    """They are installed before the network goes away."""
    return {name: Tool(HERE / "pins" / f"{name}.txt") for name in ("agents", "litellm", "codex", "claude-code")}


@pytest.fixture(scope="module")
def servers(tools, tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("agent"))
    flags = agent_model.FLAGS | {"page_size": 16, "max_total_tokens": 2**17}
    with (
        private_network(),
        running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags)) as (prefill, decode),
        running(Gateway([prefill], [decode])) as gateway,
    ):
        yield prefill, decode, gateway


@pytest.fixture(params=["direct", "gateway"])
def fleet(request, servers):
    """`extra` has the fields with which a client asks a decode worker for a hand-off."""
    prefill, decode, gateway = servers
    assert gateway.post("/flush_cache?timeout=5").ok
    server, moved_bytes = gateway if request.param == "gateway" else decode, decode.metric("baton:handoff_bytes_total")
    yield SimpleNamespace(
        server=server,
        url=server.url,
        extra=json.dumps(prefill.address(1) if server is decode else {}),
        has_handed_off=lambda: decode.metric("baton:handoff_bytes_total") > moved_bytes,
        is_direct=server is decode,
    )
    assert decode.fallbacks() == 0
    prefill.assert_clean()
    decode.assert_clean()


def last_line(output):
    return json.loads(output.splitlines()[-1])


def test_the_openai_agents_sdk_runs_a_tool_loop(tools, fleet, tmp_path):
    env = {"OPENAI_BASE_URL": f"{fleet.url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    output = tools["agents"].run("python", HERE / "programs/agents_loop.py", fleet.extra, home=tmp_path, env=env)
    assert last_line(output) == {"cities": ["Oslo"] * 2, "answers": [ANSWER] * 2} and fleet.has_handed_off()


def test_litellm_gets_a_call_through_each_api(tools, fleet, tmp_path):
    program, env = HERE / "programs/litellm_calls.py", {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    output = tools["litellm"].run("python", program, fleet.url, fleet.extra, home=tmp_path, env=env)
    assert last_line(output) == [["weather", ARGUMENTS["weather"]]] * 6 and fleet.has_handed_off()


def bundled(tool, pattern):
    (program,) = (path for path in tool.packages.glob(pattern) if path.is_file())
    return program


def test_codex_runs_a_command_and_answers(tools, fleet, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=fleet.url))
    flags = "--skip-git-repo-check", "--sandbox", "workspace-write", "--output-last-message", tmp_path / "last"
    tools["codex"].run(bundled(tools["codex"], "codex_cli_bin/**/codex"), "exec", *flags, "Go.", home=tmp_path)
    assert ((tmp_path / PROOF).read_text(), (tmp_path / "last").read_text()) == ("Codex\n", ANSWER)
    assert fleet.is_direct or fleet.has_handed_off()  # it cannot add fields to a request


def test_claude_code_runs_a_command_and_answers_from_the_cache(tools, fleet, tmp_path):
    env = {"ANTHROPIC_BASE_URL": fleet.url, "ANTHROPIC_API_KEY": "none", "CLAUDE_CODE_EXTRA_BODY": fleet.extra}
    env |= dict.fromkeys(("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY"), "1")
    flags = "--print", "Go.", "--model", "tiny", "--output-format", "json", "--allowedTools", "Bash"
    program = bundled(tools["claude-code"], "claude_agent_sdk/_bundled/claude")
    result = last_line(tools["claude-code"].run(program, *flags, home=tmp_path, env=env))
    assert ((tmp_path / PROOF).read_text(), result["result"]) == ("Claude\n", ANSWER) and fleet.has_handed_off()
    assert result["usage"]["cache_read_input_tokens"] > 0.9 * result["usage"]["input_tokens"]
