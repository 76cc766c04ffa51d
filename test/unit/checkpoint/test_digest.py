"""The digest covers every byte of the weights, and nothing else."""

import random

import pytest
import torch

from baton.models.config import read_config
from baton.models.loader import hashing
from baton.models.loader.digest import tensor_hashes, weights_digest
from baton.models.loader.hashing import Hasher, Share, Sharing
from baton.parallel.topology import Topology
from baton.utils.errors import StartupError
from support.checkpoints import FAMILIES
from support.covering import covering
from support.digests import digest_of, load_rank
from support.variants import as_fp8, as_packed_experts, as_shards, read_tensors, rewrite

TOPOLOGIES = [
    (Topology(tp=2), 1),
    (Topology(tp=2), 2),
    (Topology(pp=2, replicas=2), 1),
    (Topology(tp=4, dp=2, ep=2), 1),
    (Topology(tp=4, dp=4, ep=4), 2),
    (Topology(tp=2, pp=2, ep=2, replicas=3), 2),  # a node ends in the middle of a replica
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny tensors have several, and a ragged last one."""
    monkeypatch.setattr(hashing, "_PIECE_BYTES", 1000)


@pytest.fixture(params=["tied, with biases", "experts", "packed FP8 experts"])
def model(request, checkpoint, tmp_path):
    if request.param == "tied, with biases":
        return checkpoint(tie_word_embeddings=True, attention_bias=True)
    if request.param == "experts":
        return checkpoint("qwen3_moe")
    return as_fp8(as_packed_experts(checkpoint("qwen3_moe"), tmp_path / "packed"), tmp_path)[0]


def with_a_flipped_bit(model, target, name, generator):
    tensors = read_tensors(model)
    content = tensors[name].view(-1).view(torch.uint8)
    content[generator.randrange(len(content))] ^= 1
    return rewrite(model, target, tensors)


def test_neither_topology_nor_files_matter(model, tmp_path):
    sharded = as_shards(model, tmp_path / "sharded", lambda name: len(name) % 3)
    assert {digest_of(sharded, *each) for each in TOPOLOGIES} == {digest_of(model)}


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["gpt_oss"]))
def test_topology_matters_in_no_family(checkpoint, family):
    model = checkpoint(family)
    topology = Topology(tp=2, pp=2, ep=2 if read_config(model).moe else 1)
    assert digest_of(model, topology, 1) == digest_of(model)


def test_any_flipped_bit_changes_it(model, tmp_path):
    generator, names = random.Random(0), sorted(read_tensors(model))
    digests = [digest_of(model)]
    for name in generator.sample(names, 12):
        digests.append(digest_of(with_a_flipped_bit(model, tmp_path / "flipped", name, generator)))
    assert len(set(digests)) == len(digests)


def test_the_ranks_of_a_node_hash_each_byte_once_and_about_equally(checkpoint, monkeypatch):
    model, hashed = checkpoint("qwen3_moe"), []

    def counting(content, real=hashing.xxh3_128_digest):
        hashed[-1] += len(content)
        return real(content)

    monkeypatch.setattr(hashing, "xxh3_128_digest", counting)
    for rank_info in Topology(tp=4, dp=2, ep=2).rank_infos:
        hashed.append(0)
        load_rank(model, rank_info)
    assert sum(hashed) == sum(tensor.nbytes for tensor in read_tensors(model).values())
    assert max(hashed) < 1.2 * min(hashed)


def test_a_node_with_another_copy_of_a_tensor_is_found(checkpoint, tmp_path):
    name, (first, second) = "model.layers.1.mlp.down_proj.weight", Topology(tp=2).rank_infos
    other = with_a_flipped_bit(checkpoint(), tmp_path, name, random.Random(0))
    with pytest.raises(StartupError, match=f"Rank 1 has loaded another model.*{name}"):
        tensor_hashes([load_rank(checkpoint(), first, nodes=2)[1], load_rank(other, second, nodes=2)[1]])


def test_it_sees_names_shapes_types_and_the_order_of_pieces():
    def digest(tensors):
        hasher = Hasher(Sharing())
        for name, tensor in tensors.items():
            hasher.add(name, tensor, Share())
        return weights_digest(tensor_hashes([hasher.finish()]))

    zeros = torch.zeros(4, 500, dtype=torch.float16)  # a row is a piece
    marked = [zeros.index_fill(0, torch.tensor(rows), 1) for rows in ([0], [1], [3], [0, 1])]
    variants = [{"w": zeros}, {"v": zeros}, {"w": zeros.view(2, -1)}, {"w": zeros.bfloat16()}]
    variants += [{"w": each} for each in marked] + [{"v": zeros, "w": marked[0]}, {"w": zeros, "v": marked[0]}]
    assert len(set(map(digest, variants))) == len(variants)


def test_dummy_weights_are_one_model_in_every_topology(checkpoint):
    model = checkpoint("qwen3_next")
    whole, terms = load_rank(model, is_dummy=True)
    assert weights_digest(tensor_hashes([terms])) == "dummy"
    for rank_info in Topology(tp=2).rank_infos:
        for name, slot in load_rank(model, rank_info, is_dummy=True)[0].slots.items():
            expected = torch.zeros(slot.shape)
            for part in whole.slots[name].parts:
                expected[part.rows] = part.target.float()
            for part in slot.parts:
                rows = expected[part.rows]
                assert torch.equal(part.target.float(), rows[:, part.columns] if part.columns else rows), name
