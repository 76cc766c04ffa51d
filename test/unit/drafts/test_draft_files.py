"""Finding a draft, telling it from others, and refusing one that does not fit."""

import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from baton.models.draft.base import DraftKind
from baton.models.draft.checkpoint import hash_tensors, read_draft_checkpoint
from baton.models.draft.loader import draft_digest
from baton.models.loader.digest import tensor_hashes
from baton.models.loader.hashing import Share
from baton.models.loader.source import locate, locate_draft
from baton.parallel.topology import Shard
from baton.utils.errors import StartupError
from support.draft_rig import DraftRig, draft_config
from support.drafts import Pair, build_eagle, build_eagle3, export_nextn, with_mtp
from support.variants import read_tensors, rewrite

PICKLE = "pytorch_model.bin"


def digest(*pair, is_dummy=False):
    draft = draft_config(Pair(*pair))
    ranks = (
        [] if is_dummy else [hash_tensors(read_draft_checkpoint(draft), Share(Shard(index, 3))) for index in range(3)]
    )
    return draft_digest(draft, tensor_hashes(ranks))


def refusal(*pair):
    with pytest.raises(StartupError) as error:
        DraftRig(Pair(*pair))
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("asked", ["eagle", "eagle3", "nextn", "standalone"])
def test_the_checkpoint_outranks_the_flag(checkpoint, tmp_path, asked):
    for build, kind in ((build_eagle, DraftKind.EAGLE), (build_eagle3, DraftKind.EAGLE3)):
        assert draft_config(Pair(asked, checkpoint(), build(checkpoint(), tmp_path / kind.name))).kind is kind


def test_the_digest_sees_weights_and_settings_and_not_files(checkpoint, tmp_path):
    def of(name, **options):
        return digest("eagle3", checkpoint(), build_eagle3(checkpoint(), tmp_path / name, **options))

    assert of("a") == of("b", file=PICKLE, architectures=["LlamaForCausalLMEagle3"])
    others = of("c", seed=1), of("d", rope_theta=50.0), of("e", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    assert len({of("a"), *others, digest("eagle3", checkpoint(), tmp_path / "a", is_dummy=True)}) == 5


def test_the_digest_sees_one_number(checkpoint, tmp_path):
    tensors = read_tensors(checkpoint())
    tensors["model.embed_tokens.weight"][70, 1] += 1
    edited = rewrite(checkpoint(), tmp_path, tensors)
    assert digest("standalone", checkpoint(), edited) != digest("standalone", checkpoint(), checkpoint())


def test_a_predictor_is_the_same_draft_wherever_it_is_kept(checkpoint, tmp_path):
    model, other = (with_mtp(checkpoint("deepseek_v3"), tmp_path / str(seed), seed) for seed in (0, 1))
    exported = export_nextn(model, tmp_path / "nextn")
    assert digest("nextn", model) == digest("eagle", model, model) == digest("eagle", model, exported)
    assert digest("nextn", model) != digest("nextn", other) == digest("nextn", model, other)


@pytest.mark.parametrize(("embedding", "own"), [(None, 0), ("copy", 0), ("own", 1)])
def test_a_copy_of_the_embedding_takes_no_memory(checkpoint, tmp_path, monkeypatch, embedding, own):
    tensors = read_tensors(build_eagle3(checkpoint(), tmp_path / "wide", embedding=embedding))
    halved = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    draft, slots = rewrite(tmp_path / "wide", tmp_path / "half", halved), []
    monkeypatch.setattr("baton.models.draft.loader.fill", lambda parameters, folder: slots.extend(parameters.slots))
    DraftRig(Pair("eagle3", checkpoint(), draft))
    assert slots.count("model.embed_tokens.weight") == own


def test_a_model_with_no_predictor_is_refused(checkpoint):
    assert "has no multi-token-prediction layer" in refusal("eagle", checkpoint())
    assert "saved without its multi-token-prediction layer" in refusal("nextn", checkpoint("deepseek_v3"))


def test_a_whole_model_that_cannot_draft_is_refused(checkpoint):
    assert "STANDALONE" in refusal("eagle", checkpoint(), checkpoint("qwen2"))
    assert "recurrent" in refusal("standalone", checkpoint(), checkpoint("qwen3_5"))
    assert "does not fit" in refusal("nextn", checkpoint("qwen3_5"), checkpoint("deepseek_v3"))


@pytest.mark.parametrize(
    ("build", "keys", "named"),
    [
        (build_eagle, {"hidden_size": 32}, "hidden states of size 32"),
        (build_eagle, {"vocab_size": 32000}, "tokenizer"),
        (build_eagle3, {"target_hidden_size": 128}, "hidden states of size 128"),
        (build_eagle3, {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, "layers [2, 16, 29]"),
        (build_eagle3, {"eagle_aux_hidden_state_layer_ids": [0, 1]}, "fc.weight"),
        (build_eagle3, {"vocab_size": 400}, "d2t"),
        (build_eagle3, {"norm_output": True}, "norm_output"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(checkpoint, tmp_path, build, keys, named):
    assert named in refusal("eagle", checkpoint(), build(checkpoint(), tmp_path, **keys))


def test_a_pickle_may_hold_only_tensors(checkpoint, tmp_path):
    class MakesFolder:
        """An object whose unpickling makes a folder."""

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    draft = build_eagle(checkpoint(), tmp_path / "draft", file=PICKLE)
    whole = (draft / PICKLE).read_bytes()
    for content in ({"fc.weight": MakesFolder()}, {"step": 3}, [torch.ones(1)]):
        torch.save(content, draft / PICKLE)
        assert PICKLE in refusal("eagle", checkpoint(), draft)
    for content in (whole[: len(whole) // 2], b""):
        (draft / PICKLE).write_bytes(content)
        assert PICKLE in refusal("eagle", checkpoint(), draft)
    assert not (tmp_path / "made").exists()


def test_only_a_draft_may_be_a_pickle(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(read_tensors(checkpoint()), model / PICKLE)
    DraftRig(Pair("standalone", checkpoint(), model))
    assert "save as safetensors" in refusal("standalone", model, checkpoint())


@pytest.mark.parametrize("weights", [[PICKLE], ["model.safetensors", PICKLE]])
def test_a_pickle_is_downloaded_only_if_there_is_nothing_else(tmp_path, monkeypatch, weights):
    files, asked = ["config.json", "training_args.bin", *weights], []
    listing = SimpleNamespace(sha="a" * 40, siblings=[SimpleNamespace(rfilename=file) for file in files])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda name, **_: listing)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, allow_patterns, **_: asked.append(allow_patterns) or tmp_path
    )
    locate_draft("acme/head", str(tmp_path))
    locate_draft("acme/head", str(tmp_path), weights=False)
    assert asked == [["config.json", weights[0]], ["config.json"]]
    if weights == [PICKLE]:
        with pytest.raises(StartupError, match="save as safetensors"):
            locate("acme/head", download_dir=str(tmp_path))
