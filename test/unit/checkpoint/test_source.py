"""Finding a model in a folder, on the hub or in the hub's cache."""

import json
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from baton.models.loader.source import locate, read_json
from baton.utils.errors import StartupError

NAME = "acme/tiny"
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}})
SMALL = {
    "config.json",
    "tokenizer.json",
    "tiktoken.model",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
}
WEIGHTS = {"model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"}
UNWANTED = {
    "consolidated.safetensors",
    "pytorch_model.bin",
    "original/config.json",
    "onnx/model.onnx",
    "tokenization_kimi.py",
}


class FakeHub:
    """Stands in for the network, and fills a cache with the real layout."""

    def __init__(self, cache):
        self.cache = cache
        self.commit = "a" * 40
        self.error = None
        self.asked = []

    def model_info(self, name, **_):
        validate_repo_id(name)
        self.asked.append(name)
        if self.error:
            raise self.error
        files = [SimpleNamespace(rfilename=file) for file in SMALL | WEIGHTS | UNWANTED]
        return SimpleNamespace(sha=self.commit, siblings=files)

    def hf_hub_download(self, name, file, **_):
        path = self.cache / "models--acme--tiny" / "snapshots" / self.commit / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(INDEX)
        return str(path)

    def snapshot_download(self, name, *, allow_patterns=None, **options):
        if options.get("local_files_only"):
            return snapshot_download(name, allow_patterns=allow_patterns, **options)
        for file in allow_patterns:
            self.hf_hub_download(name, file)
        repository = self.cache / "models--acme--tiny"
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(self.commit)
        return str(repository / "snapshots" / self.commit)

    def locate(self, name=NAME, **options):
        return locate(name, download_dir=str(self.cache), **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "cache")
    for function in ("model_info", "hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, function, getattr(fake, function))
    monkeypatch.chdir(tmp_path)
    return fake


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def http_error(kind, status):
    return kind("first line\nsecond line", response=SimpleNamespace(status_code=status, headers={}, request=None))


def test_a_folder_wins_over_a_hub_name(hub, tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    assert hub.locate().samefile(tmp_path / NAME)
    assert hub.asked == []


@pytest.mark.parametrize("path", ["/no/such", "./tiny", "../x", "~/no-such", "a/b/c", "a/b/", "tiny", "", "models/x"])
def test_a_missing_path_is_not_sent_to_the_hub(hub, tmp_path, path):
    (tmp_path / "models").mkdir()
    with pytest.raises(StartupError, match="folder"):
        hub.locate(path)
    assert hub.asked == []


def test_a_name_that_the_hub_does_not_allow_is_named(hub):
    with pytest.raises(StartupError, match="nor a valid hub name"):
        hub.locate("acme/ti--ny")


def test_a_file_is_not_a_model(hub, tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartupError, match="is a file"):
        hub.locate("model.gguf")


def test_only_what_will_be_read_is_downloaded(hub):
    assert files_in(hub.locate(weights=False)) == SMALL
    assert files_in(hub.locate()) == SMALL | WEIGHTS


def test_a_new_commit_replaces_the_cached_one(hub):
    hub.locate()
    hub.commit = "b" * 40
    assert hub.locate().name == hub.commit


def test_the_cache_serves_when_the_hub_is_out_of_reach(hub):
    folder = hub.locate()
    hub.error = ConnectionError("no route")
    assert hub.locate() == folder
    (folder / "model-2.safetensors").unlink()
    assert hub.locate(weights=False) == folder
    with pytest.raises(StartupError, match="no route"):
        hub.locate()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (http_error(RepositoryNotFoundError, 401), "spelling"),
        (http_error(GatedRepoError, 403), "accept its terms"),
        (http_error(RevisionNotFoundError, 404), "--revision"),
        (http_error(HfHubHTTPError, 503), "local folder"),
    ],
)
def test_a_refusal_is_one_line_of_advice(hub, error, advice):
    hub.error = error
    with pytest.raises(StartupError, match=advice) as caught:
        hub.locate()
    assert "\n" not in str(caught.value)


def test_json_saved_on_windows(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}\r\n')
    assert read_json(tmp_path / "config.json") == {"a": 1}


@pytest.mark.parametrize("content", [None, b"", b'{"a": 1,}', b"[1]", b"\xff\xfe{\x00}\x00"])
def test_bad_json_names_the_file(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        read_json(tmp_path / "config.json")


@pytest.mark.stage("integration")
def test_two_workers_download_at_once_and_then_start_offline(tmp_path, monkeypatch):
    code = (
        "import sys; from baton.models.loader.source import locate, read_json;"
        "folder = locate('HuggingFaceTB/SmolLM2-135M-Instruct', download_dir=sys.argv[1], weights=False);"
        "print(len(read_json(folder / 'tokenizer.json')['model']['vocab']))"
    )
    command = [sys.executable, "-c", code, str(tmp_path)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [worker.communicate()[0] for worker in workers] == ["49152\n"] * 2
    assert not list(tmp_path.rglob("*.safetensors"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert subprocess.check_output(command, text=True) == "49152\n"
