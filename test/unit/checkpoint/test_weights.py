"""Folders of weights as people have them: each loads right, or stops start-up with one line that names the fault."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from baton.utils.errors import StartupError
from support.checkpoints import FAMILIES, WRAPPERS
from support.covering import covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, as_packed_experts, as_per_expert, as_shards, read_tensors, reconfigure, rewrite

HEAD = "lm_head.weight"
UP, EXPERT = "model.layers.1.mlp.up_proj.weight", "model.layers.2.mlp.experts.7.up_proj.weight"
# A file is given as the parts of the model that it holds: "a" is the head, and "b" all else.
SHARDS = {"model-1.safetensors": "a", "model-2.safetensors": "b"}
INDEX = {"a": "model-1.safetensors", "b": "model-2.safetensors"}


def assert_loads(folder, like, **flags):
    engine = InlineEngine(folder, **flags)
    engine.check_greedy(oracle_for(like), [random_prompt(21)], [3])
    return engine


def assert_refused(folder, named, **flags):
    with pytest.raises(StartupError) as caught:
        InlineEngine(folder, **flags)
    assert named in str(caught.value).replace(str(folder), "")
    assert "\n" not in str(caught.value)


@pytest.fixture
def spread(checkpoint, tmp_path):
    """Writes the Llama checkpoint into the given files. Those that are "stale" have its names, and other values."""
    rest = read_tensors(checkpoint())
    parts = {"a": {HEAD: rest.pop(HEAD)}, "b": rest}
    parts["stale"] = {name: -tensor for name, tensor in (parts["a"] | rest).items()}

    def spread(files, index=None):
        shutil.copy(checkpoint() / "config.json", tmp_path)
        for file, held in files.items():
            save_file({name: tensor for part in held.split() for name, tensor in parts[part].items()}, tmp_path / file)
        if index:
            weight_map = {name: file for part, file in index.items() for name in parts[part]}
            (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return tmp_path

    return spread


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["qwen2", "granitemoe"]))
def test_bf16_shards_as_transformers_writes_them(checkpoint, tmp_path, family):
    single = checkpoint(family, dtype="bfloat16")
    copy.deepcopy(oracle_for(single).model).bfloat16().save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    sharded, whole = (assert_loads(folder, single).worker.terms for folder in (tmp_path, single))
    assert sharded == whole


@pytest.mark.parametrize(
    ("files", "index"),
    [
        pytest.param(SHARDS | {"consolidated.safetensors": "stale", "old.safetensors": "stale"}, INDEX, id="strays"),
        pytest.param(SHARDS | {"consolidated.safetensors": "stale"}, None, id="no index"),
        pytest.param(SHARDS, {"a": INDEX["b"], "b": INDEX["a"]}, id="index mixed up"),
        pytest.param({"model.safetensors": "a b"}, INDEX, id="index left over"),
        pytest.param({"model.safetensors": "a b", "old.safetensors": "stale"}, None, id="stray beside one file"),
        pytest.param({"merged-lora.safetensors": "a b", "flora.bin": "stale"}, None, id="no adapter but in name"),
        pytest.param({"consolidated-1.safetensors": "a", "consolidated-2.safetensors": "b"}, None, id="consolidated"),
    ],
)
def test_untidy_folders_load(checkpoint, spread, files, index):
    assert_loads(spread(files, index), checkpoint())


@pytest.mark.parametrize(
    ("files", "index", "named"),
    [
        ({"model-1.safetensors": "a"}, INDEX, "lacks model-2.safetensors"),
        ({}, INDEX, "lacks model-1.safetensors"),
        (SHARDS | {"old.safetensors": "a"}, None, f"{HEAD} is in both"),
        ({"model.safetensors": "b"}, None, f"lacks the tensor {HEAD}"),
        ({"pytorch_model.bin": "a b"}, None, "save as safetensors"),
        ({"adapter_model.safetensors": "a", "adapter_config.json": ""}, None, "only an adapter"),
        (SHARDS | {"adapter_config.json": ""}, INDEX, "adapter_config.json would be ignored; merge"),
        (SHARDS | {"adapter_model.bin": "a"}, None, "adapter_model.bin would be ignored"),
        ({"model.safetensors": "a b", "adapters.safetensors": "a"}, None, "adapters.safetensors would be ignored"),
        ({"model.safetensors": "a b", "my_LoRA.safetensors": "a"}, None, "my_LoRA.safetensors would be ignored"),
        ({}, None, "--load-format dummy"),
    ],
)
def test_missing_and_doubled_files_are_named(spread, files, index, named):
    assert_refused(spread(files, index), named)


@pytest.mark.parametrize(
    ("last_module", "pooling", "named"),
    [
        ("Normalize", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, None),
        ("Normalize", {"pooling_mode": "lasttoken"}, None),
        ("Normalize", {"pooling_mode_mean_tokens": True}, "pooling by mean_tokens, which would be ignored"),
        ("Normalize", {"pooling_mode": ["lasttoken", "max"]}, "pooling by lasttoken and max"),
        ("Dense", {"pooling_mode": "lasttoken"}, "the Dense module in 2_Dense"),
    ],
)
def test_an_embedding_is_the_one_that_the_folder_asks_for(spread, last_module, pooling, named):
    folder, kinds = spread(SHARDS), enumerate(("Transformer", "Pooling", last_module))
    modules = [{"path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"} for n, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    if named:
        assert_refused(folder, named, is_embedding=True)
    else:
        assert InlineEngine(folder, is_embedding=True).worker.terms.by_tensor


def test_an_adapter_without_a_config_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "only an adapter")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: data.replace(b"F32", b"F16", 1),
        lambda _: b"",
        lambda _: b"version https://git-lfs.github.com",
    ],
)
def test_a_damaged_shard_is_named(spread, damage):
    shard = spread(SHARDS, INDEX) / "model-2.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    assert_refused(shard.parent, shard.name)


def test_a_broken_download_of_an_fp8_checkpoint_is_named(checkpoint, tmp_path):
    folder = as_shards(as_fp8(checkpoint(), tmp_path)[0], tmp_path / "sharded", lambda name: int("scale" in name))
    scales = folder / "model-1.safetensors"
    scales.write_bytes(scales.read_bytes()[:-1])
    assert_refused(folder, scales.name)
    scales.unlink()
    assert_refused(folder, f"lacks {scales.name}")
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "weight_scale_inv")


def test_links_as_in_the_hub_cache(checkpoint, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    for blob, name in enumerate(("config.json", "model.safetensors")):  # and no generation_config.json
        shutil.copy(checkpoint() / name, blobs / str(blob))
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    assert_loads(snapshot, checkpoint())
    (blobs / "1").unlink()
    assert_refused(snapshot, "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model.adapter.weight": torch.ones(2)}, "no use for model.adapter.weight"),
        ("llama", {"model.layers.1.mlp.up_proj.bias": torch.ones(128)}, "up_proj.bias"),
        ("llama", {UP: torch.ones(127, 64)}, "[127, 64], not [128, 64]"),
        ("llama", {UP: torch.ones(128, 64, dtype=torch.int8)}, "I8"),
        ("llama", {UP: torch.ones(128, 64, dtype=torch.float8_e5m2)}, "F8_E5M2"),
        ("llama", {f"{UP}_scale_inv": torch.ones(1, 1)}, f"no use for {UP}_scale_inv"),
        ("llama", {"norm.weight": torch.ones(64)}, "are one tensor"),
        ("llama", {UP: None, "model.w3.weight": torch.ones(128, 64)}, f"{UP}, and holds model.w3.weight"),
        ("qwen3_moe", {EXPERT: None}, f"lacks the tensor {EXPERT};"),
        ("qwen3_moe", {EXPERT.replace("7", "8"): torch.ones(32, 64)}, "no use for model.layers.2.mlp.experts.8."),
        ("granitemoe", {EXPERT.replace("2", "1"): torch.ones(32, 64)}, "no use for model.layers.1.mlp.experts.7."),
        ("qwen3_5_vl", {"model.audio.proj.weight": torch.ones(2)}, "no use for model.audio.proj.weight"),
        ("gemma3_vl", {"mtp.fc.weight": torch.ones(2)}, "no use for mtp.fc.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(checkpoint, tmp_path, family, changes, named):
    tensors = {name: each for name, each in (read_tensors(checkpoint(family)) | changes).items() if each is not None}
    assert_refused(rewrite(checkpoint(family), tmp_path, tensors), named)


def test_a_config_of_other_weights_is_refused(checkpoint, tmp_path):
    assert_refused(reconfigure(checkpoint(), tmp_path, num_hidden_layers=1), "model.layers.1")
    quantized, _ = as_fp8(checkpoint(), tmp_path / "quantized", block=(32, 32))
    other_blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_refused(reconfigure(quantized, tmp_path, quantization_config=other_blocks), "weight_scale_inv")


@pytest.mark.parametrize(
    ("family", "extras"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("qwen3_5_vl", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight", "visual.blocks.9.norm1.bias"]),
        ("qwen3_next", ["mtp.layers.0.mlp.experts.0.up_proj.weight"]),
        ("deepseek_v3", ["model.layers.3.eh_proj.weight", "model.layers.3.embed_tokens.weight"]),
    ],
)
def test_known_extras_are_skipped(checkpoint, tmp_path, family, extras):
    tensors = read_tensors(checkpoint(family)) | {name: torch.ones(2) for name in extras}
    assert_loads(rewrite(checkpoint(family), tmp_path, tensors), checkpoint(family))


def test_a_stored_head_outranks_the_tie_flag(checkpoint, tmp_path):
    assert_loads(reconfigure(checkpoint(), tmp_path, tie_word_embeddings=True), checkpoint())


@pytest.mark.parametrize("has_head", [False, True])
@pytest.mark.parametrize(("outer", "text"), [(False, False), (False, True), (True, False)])
def test_the_tensors_settle_a_wrappers_tie_flags(checkpoint, tmp_path, outer, text, has_head):
    model = checkpoint("qwen3_5_vl", tie_word_embeddings=not has_head)
    assert (HEAD in read_tensors(model)) == has_head
    text_config = json.loads((model / "config.json").read_text())["text_config"] | {"tie_word_embeddings": text}
    folder = reconfigure(model, tmp_path, tie_word_embeddings=outer, text_config=text_config)
    if has_head or outer or text:
        assert_loads(folder, model)
    else:
        assert_refused(folder, f"lacks the tensor {HEAD}")


@pytest.mark.parametrize(
    ("wrapper", "prefix", "keeps_wrapper"),
    covering(
        WRAPPERS,
        ("model.", "model.language_model.", "language_model.model."),
        (False, True),
        quick=[("qwen3_5_vl", "model.language_model.", False), ("gemma3_vl", "model.", True)],
    ),
)
def test_a_text_only_fine_tune_of_a_multimodal_model(checkpoint, tmp_path, wrapper, prefix, keeps_wrapper):
    text = checkpoint(wrapper.removesuffix("_vl"))
    tensors = {re.sub(r"^model\.", prefix, name): tensor for name, tensor in read_tensors(text).items()}
    architectures = json.loads((text / "config.json").read_text())["architectures"]
    source = checkpoint(wrapper) if keeps_wrapper else text
    assert_loads(rewrite(source, tmp_path, tensors, architectures=architectures), text)


@pytest.mark.parametrize(
    "family", covering(("qwen3_moe", "qwen3_next", "qwen3_5_moe", "deepseek_v2", "deepseek_v3"), quick=["qwen3_5_moe"])
)
def test_packed_experts(checkpoint, tmp_path, family):
    assert_loads(as_packed_experts(checkpoint(family), tmp_path), checkpoint(family))


def test_granites_experts_apart(checkpoint, tmp_path):
    assert_loads(as_per_expert(checkpoint("granitemoe"), tmp_path), checkpoint("granitemoe"))


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("family", covering(("qwen2", "qwen3", "qwen3_moe"), quick=["qwen2"]))
def test_use_sliding_window_decides(checkpoint, tmp_path, family, slides):
    stale = ["layer_types"] * (family != "qwen3_moe")
    keys = {"sliding_window": 5, "max_window_layers": 1, "use_sliding_window": slides}
    folder = reconfigure(checkpoint(family), tmp_path, stale, **keys)
    engine = assert_loads(folder, folder if slides else checkpoint(family))
    if slides:
        with pytest.raises(AssertionError):
            engine.check_greedy(oracle_for(checkpoint(family)), [random_prompt(21)], [3])


OLDER_CONFIGS = {
    "qwen2": (["dtype"], {"rope_theta": 1e6, "rope_scaling": None, "torch_dtype": "float32"}),
    "deepseek_v3": (
        ["head_dim", "qk_head_dim", "rope_interleave"],
        {
            "rope_theta": 10000,
            "rope_scaling": {
                "type": "yarn",
                "factor": 8,
                "original_max_position_embeddings": 64,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "gemma3": (
        ["layer_types"],
        {
            "rope_theta": 1e5,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
            "rope_local_base_freq": 1e3,
            "sliding_window_pattern": 3,
        },
    ),
    "qwen3_next": (["layer_types"], {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "full_attention_interval": 4}),
}


@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_a_config_as_transformers_4_wrote_it(checkpoint, tmp_path, family):
    newer, older = OLDER_CONFIGS[family]
    assert_loads(reconfigure(checkpoint(family), tmp_path, ["rope_parameters", *newer], **older), checkpoint(family))


def test_no_bar_is_drawn_into_a_log_file(spread, capsys):
    InlineEngine(spread(SHARDS))
    assert "\r" not in capsys.readouterr().err
