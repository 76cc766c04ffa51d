import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from baton.errors import StartupError
from baton.models.weights import fill_dummy, load_weights, tensor_names, weights_digest
from support.checkpoints import FAMILIES, build_checkpoint

A, B = torch.arange(12.0).view(3, 4), -torch.arange(8.0).view(2, 4)
BOTH = {"a": A, "b": B}
SHARDS = {"model-1.safetensors": {"a": A}, "model-2.safetensors": {"b": B}}
INDEX = {"a": "model-1.safetensors", "b": "model-2.safetensors"}


def write(folder, files, index=None):
    folder.mkdir(exist_ok=True)
    for name, tensors in files.items():
        save_file(tensors, folder / name)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def load_fused(folder, **options):
    fused = torch.nn.Parameter(torch.zeros(5, 4, dtype=torch.bfloat16))
    load_weights(folder, {"a": fused[:3], "b": fused[3:]}, **options)
    assert torch.equal(fused.float(), torch.cat((A, B)))


def assert_refused(folder, named):
    slots = {"a": torch.zeros(3, 4), "b": torch.zeros(2, 4)}
    with pytest.raises(StartupError) as caught:
        load_weights(folder, slots)
    assert named in str(caught.value).replace(str(folder), "")
    assert "\n" not in str(caught.value)
    assert not any(slot.any() for slot in slots.values()), "faults are found before anything is copied"


@pytest.mark.parametrize("family", FAMILIES)
def test_loads_what_transformers_loads(tmp_path, family):
    single = build_checkpoint(tmp_path / "single", family, dtype="bfloat16")
    model = transformers.AutoModelForCausalLM.from_pretrained(single)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    expected = {name: parameter.float() for name, parameter in model.named_parameters()}
    for folder in (single, tmp_path / "sharded"):
        assert tensor_names(folder) == set(expected)
        slots = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        load_weights(folder, slots)
        torch.testing.assert_close(slots, expected, atol=0, rtol=0)
    assert weights_digest(single) == weights_digest(tmp_path / "sharded")


@pytest.mark.parametrize(
    ("files", "index"),
    [
        pytest.param(SHARDS | {"consolidated.safetensors": BOTH, "old.safetensors": BOTH}, INDEX, id="strays"),
        pytest.param(SHARDS | {"consolidated.safetensors": BOTH}, None, id="no index"),
        pytest.param(SHARDS, {"a": INDEX["b"], "b": INDEX["a"]}, id="index mixed up"),
        pytest.param({"model.safetensors": BOTH}, INDEX, id="index left over"),
        pytest.param({"model.safetensors": BOTH, "old.safetensors": BOTH}, None, id="stray beside one file"),
        pytest.param({"consolidated-1.safetensors": {"a": A}, "consolidated-2.safetensors": {"b": B}}, None),
        pytest.param({"model.safetensors": BOTH | {"layers.0.rotary_emb.inv_freq": torch.ones(2)}}, None),
    ],
)
def test_untidy_folders_load(tmp_path, files, index):
    load_fused(write(tmp_path, files, index))


@pytest.mark.parametrize(
    ("files", "index", "named"),
    [
        ({"model-1.safetensors": {"a": A}}, INDEX, "lacks model-2.safetensors"),
        ({}, INDEX, "lacks model-1.safetensors"),
        (SHARDS | {"old.safetensors": {"b": B}}, None, "b is in both"),
        ({"model.safetensors": {"a": A}}, None, "lacks the tensor b"),
        ({"model.safetensors": BOTH | {"a.bias": torch.ones(3)}}, None, "a.bias"),
        ({"model.safetensors": {"a": A, "b": B[:1]}}, None, "[1, 4], not [2, 4]"),
        ({"model.safetensors": {"a": A, "b": B.to(torch.int8)}}, None, "I8"),
        ({"pytorch_model.bin": BOTH}, None, "save as safetensors"),
        ({"adapter_model.safetensors": BOTH, "adapter_config.json": {}}, None, "only an adapter"),
        ({}, None, "--load-format dummy"),
    ],
)
def test_faults_are_named(tmp_path, files, index, named):
    assert_refused(write(tmp_path, files, index), named)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: data[:20], lambda _: b"", lambda _: b"version https://git-lfs.github.com"],
)
def test_a_damaged_shard_is_named(tmp_path, damage):
    shard = write(tmp_path, SHARDS, INDEX) / "model-2.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    assert_refused(tmp_path, shard.name)


def test_links_as_in_the_hub_cache(tmp_path):
    blobs, snapshot = write(tmp_path / "blobs", {"0a1b": BOTH}), write(tmp_path / "snapshot", {})
    (snapshot / "model.safetensors").symlink_to("../blobs/0a1b")
    load_fused(snapshot)
    (blobs / "0a1b").unlink()
    assert_refused(snapshot, "model.safetensors")


def test_a_redundant_tensor_is_skipped_and_may_be_absent(tmp_path):
    load_fused(write(tmp_path, {"model.safetensors": BOTH | {"head": A.clone()}}), redundant={"head", "other"})


def test_no_bar_is_drawn_into_a_log_file(tmp_path, capsys):
    load_fused(write(tmp_path, SHARDS))
    assert "\r" not in capsys.readouterr().err


def test_the_digest_sees_values_names_shapes_and_types(tmp_path):
    base = torch.zeros(64, 64, dtype=torch.float16)
    variants = [{"w": base}, {"v": base}, {"w": base.view(32, 128)}, {"w": base.bfloat16()}]
    variants += [{"w": base.index_fill(0, torch.tensor(row), 1)} for row in (0, 32, 63)]
    digests = {weights_digest(write(tmp_path, {"model.safetensors": tensors})) for tensors in variants}
    assert len(digests) == len(variants)


def test_dummy_weights_are_the_same_in_another_process():
    code = (
        "import torch; from baton.models.weights import fill_dummy;"
        "slot = torch.empty(4); fill_dummy({'w': slot}); print(slot.tolist())"
    )
    slots = {"earlier": torch.empty(9), "w": torch.empty(4)}
    fill_dummy(slots)
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == slots["w"].tolist()


def test_dummy_weights_fill_large_views_with_distinct_rows():
    fused, experts = torch.full((3000, 1024), torch.nan), torch.full((2, 1100, 1024), torch.nan)
    fill_dummy({"left": fused[:, :512], "right": fused[:, 512:], "experts": experts})
    rows = torch.cat((fused[:, :4], fused[:, 512:516]))
    assert len(rows.unique(dim=0)) > 0.99 * len(rows)
    assert 0.015 < fused.std() < 0.025
    assert 0.015 < experts.std() < 0.025


def test_dummy_weights_keep_a_deep_half_precision_model_finite():
    config = transformers.Qwen2Config(vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=32)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).requires_grad_(False)
    fill_dummy({name: parameter.fill_(torch.nan) for name, parameter in model.named_parameters()})
    logits = model(torch.arange(4)[None]).logits
    assert logits.isfinite().all()
    assert logits.std() > 0.05
