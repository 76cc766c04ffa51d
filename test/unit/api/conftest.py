from contextlib import closing

import openai
import pytest

from unit.api.actor import Stage
from unit.api.scripted import ScriptedFrontend, serving


@pytest.fixture(scope="session")
def shared_stage():
    stage = Stage()
    with closing(stage.frontend), serving(stage.frontend, stage.relay) as server, stage.open_to(server):
        yield stage


@pytest.fixture(scope="session")
def shared_api_server():
    with serving(ScriptedFrontend()) as server:
        yield server


@pytest.fixture
def stage(shared_stage):
    shared_stage.reset()
    return shared_stage


@pytest.fixture
def server(shared_api_server):
    shared_api_server.frontend.reset()
    return shared_api_server


@pytest.fixture
def frontend(server):
    return server.frontend


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client
