import gzip
import json

import pytest

from support.oracle import random_prompt
from support.servers import Worker, greedy, running, wait_until


def phases(file):
    trace = json.loads(gzip.decompress(file.read_bytes()))
    return [event["name"] for event in trace["traceEvents"] if event.get("name", "").startswith("baton.")]


@pytest.mark.stage("integration")
@pytest.mark.parametrize("stages", [1, 2])
def test_each_rank_writes_a_trace_with_named_phases(checkpoint, tmp_path, stages):
    with running(Worker(checkpoint(), pp=stages)) as worker:
        start = {"output_dir": str(tmp_path / "new"), "profile_id": "whole"}
        assert worker.post("/start_profile", start).ok
        assert "in progress" in worker.post("/start_profile", start).text
        worker.generate(greedy(random_prompt(9), 4))
        assert worker.post("/stop_profile").ok
        files = sorted((tmp_path / "new").iterdir())
        assert len(files) == stages and all(phases(file).count("baton.forward") == 4 for file in files)
        assert set(phases(files[-1])) == {"baton.prepare", "baton.forward", "baton.sample"}

        assert "exists" in worker.post("/start_profile", start).text
        assert worker.post("/start_profile", {"output_dir": str(files[0])}).status_code == 400
        assert worker.post("/start_profile", {"profile_id": "../up"}).status_code == 400
        assert worker.post("/start_profile", {"output_dir": str(tmp_path), "start_step": 1, "num_steps": 2}).ok
        worker.generate(greedy(random_prompt(10), 6))
        wait_until(lambda: len(list(tmp_path.glob("*.gz"))) == stages)
        assert all(phases(file).count("baton.forward") == 2 for file in tmp_path.glob("*.gz"))


@pytest.mark.stage("integration")
def test_a_profile_that_one_rank_refuses_starts_on_none(checkpoint, tmp_path):
    with running(Worker(checkpoint(), dp=2)) as worker:
        assert worker.post("/start_profile", {"output_dir": str(tmp_path), "profile_id": "a", "num_steps": 2}).ok
        worker.generate(greedy(random_prompt(9), 4) | {"routed_dp_rank": 0})
        assert worker.post("/start_profile", {"output_dir": str(tmp_path), "profile_id": "b"}).status_code == 400
        assert worker.post("/stop_profile").ok
    assert [file.name[0] for file in tmp_path.iterdir()] == ["a", "a"]
