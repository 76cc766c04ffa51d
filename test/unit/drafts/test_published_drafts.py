"""Every tensor of a published draft finds a place of its shape, on the meta device."""

import json
import math

import pytest
import torch

from baton.models.config import read_config
from baton.models.decoder.model import Decoder
from baton.models.draft.base import DraftKind
from baton.models.draft.checkpoint import read_draft_checkpoint
from baton.models.draft.loader import build_draft
from baton.models.loader.weights import check_fit
from baton.parallel.topology import Topology
from support.covering import INTEGRATION
from support.draft_rig import context_of, draft_config
from support.drafts import Pair
from support.published import PUBLISHED
from support.published_drafts import PUBLISHED_HEADS
from support.published_recent import RECENT

META = torch.device("meta")
ITEM_BYTES = {"BOOL": 1, "F8_E4M3": 1, "F16": 2, "BF16": 2, "F32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E8M0": 1}


def write_hollow(folder, config, tensors=None):
    """A sparse file of zeros, which takes no room."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, (shape, dtype) in (tensors or {}).items():
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    return folder


def fitted_slots(pair):
    draft = draft_config(pair)
    config = read_config(pair.target)
    target = context_of(
        config, device=META, rank_info=Topology(pp=len(config.stage_starts or config.layer_kinds)).rank_infos[0]
    )
    context = context_of(draft.config, read_draft_checkpoint(draft), META)
    build_draft(draft, context, target, Decoder(target))
    check_fit(draft.folder, context.parameters)
    return draft, context.parameters.slots


@pytest.mark.parametrize("name", PUBLISHED_HEADS)
def test_an_eagle_head(tmp_path, name):
    head = PUBLISHED_HEADS[name]
    folders = write_hollow(tmp_path / "target", head.target), write_hollow(tmp_path / "a", head.config, head.tensors())
    draft, slots = fitted_slots(Pair("eagle", *folders))
    assert (draft.kind.name.lower(), draft.aux_layers) == (head.algorithm, head.aux_layers)
    assert len(slots) == len(head.tensors().keys() - {"embed_tokens.weight", "d2t", "t2d"})


@pytest.mark.parametrize(
    ("name", "prefix", "shared"),
    [
        ("DeepSeek-V3.1", "model.layers.61.", 2),
        *(
            pytest.param(*case, marks=INTEGRATION)
            for case in (
                ("DeepSeek-V3.2", "model.layers.61.", 2),
                ("DeepSeek-V4-Flash", "mtp.", 0),
                ("GLM-4.7", "model.layers.92.", 2),
                ("GLM-5.2-FP8", "model.layers.78.", 0),
                ("GLM-5.2-NVFP4", "model.layers.78.", 0),
            )
        ),
        ("Qwen3-Next-80B-A3B-Instruct-FP8", "mtp.", 0),
        ("Qwen3.5-4B", "mtp.", 0),
        ("Qwen3.5-35B-A3B", "mtp.", 0),
    ],
)
def test_a_multi_token_prediction_layer(tmp_path, name, prefix, shared):
    published = (PUBLISHED | RECENT)[name]
    # Most of the target's own experts would only cost time.
    tensors = {
        name: tensor
        for name, tensor in published.tensors().items()
        if name.startswith(prefix) or ".experts." not in name or ".experts.0." in name
    }
    draft, slots = fitted_slots(Pair("eagle", write_hollow(tmp_path / "model", published.config, tensors)))
    assert draft.kind is DraftKind.NEXTN
    assert (
        len(slots)
        == sum(name.startswith(prefix) and not name.endswith(("_scale_inv", ".scale")) for name in tensors) - shared
    )
