"""Each weight format equals what its own library dequantizes it to, and stays packed."""

import functools
import json
import re
from dataclasses import replace

import pytest
import torch

from baton.layers.quantization.base import choose_quant_method
from baton.layers.quantization.packed import PackedMethod
from baton.layers.quantization.schemes import read_compressed_tensors, read_modelopt
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.decoder.model import Decoder
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.hashing import Sharing
from baton.models.loader.source import FLOAT_DTYPES
from baton.models.loader.updates import Updater
from baton.models.loader.weights import check_fit, fill_dummy, load_weights
from baton.models.parameters import Parameters
from baton.parallel.topology import Topology
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from baton_kernel.cpp.library import library
from baton_kernel.quantized import Quantized
from support.covering import INTEGRATION, covering
from support.digests import digest_of
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.quantized import EXPERT_FORMATS, FORMATS, quantize
from support.rounding import ScaledFp8CacheOracle, greedy_replies
from support.variants import read_tensors, reconfigure, rewrite
from unit.executor.test_gpu_path import triton_engine

CPU = torch.device("cpu")
PROMPTS = [random_prompt(length) for length in (2, 19)]
OWN_FAMILIES = {"mxfp4": "gpt_oss", "fp8-fp4-experts": "deepseek_v4"}
TOPOLOGIES = Topology(), Topology(tp=4), Topology(tp=2, ep=2, pp=2)


@pytest.fixture(scope="session")
def quantized(checkpoint, tmp_path_factory):
    @functools.cache
    def build(format, family=None, seed=0):
        source = checkpoint(family or OWN_FAMILIES.get(format, "qwen3_moe"), seed=seed)
        return quantize(source, tmp_path_factory.mktemp("format"), format)

    return build


def load(folder, rank_info=TOPOLOGIES[0].rank_infos[0], for_cpu=False, is_dummy=False):
    """A rank's parameters, as a GPU or as a CPU holds them before it packs them."""
    config, kernels = read_config(folder), load_kernels("torch")
    quant = choose_quant_method(config.quant_config, None, kernels, is_dummy, library().panel_rows * for_cpu)
    parameters = Parameters(CPU, torch.float32, {} if is_dummy else read_checkpoint(folder, config), quant)
    parameters.unquantized = PackedMethod(kernels=kernels) if for_cpu else parameters.unquantized
    Decoder(BuildContext(config, parameters, kernels, 64, rank_info=rank_info))
    if is_dummy:
        fill_dummy(parameters.slots, CPU)
    else:
        check_fit(folder, parameters)
        load_weights(parameters, None)
    return parameters


def plain(target):
    if isinstance(target, torch.Tensor):
        return target.float()
    return (replace(target, panel_rows=0) if isinstance(target, Quantized) else target).dequantize(torch.float32)


def assert_stays_packed(parameters):
    stored = {name for name in parameters.slots if parameters.stored[name].dtype not in FLOAT_DTYPES}
    held = {name for name, slot in parameters.slots.items() if slot.parts and not torch.is_tensor(slot.parts[0].target)}
    assert held == {name for name in stored if not re.search("kv_b_proj|tid2eid", name)} and held


@pytest.mark.parametrize("format", covering(FORMATS, quick=["ct-int4-asymmetric", "ct-nvfp4", "mxfp4"]))
def test_every_rank_of_every_topology_holds_the_librarys_numbers(quantized, format):
    folder, twin = quantized(format)
    for rank_info in (rank_info for topology in TOPOLOGIES for rank_info in topology.rank_infos[-2:]):
        expected = load(twin, rank_info).slots
        is_too_narrow = re.search("fp8|mixed", format) and not re.search("channel|tensor", format)
        is_too_narrow = is_too_narrow and rank_info.topology.tp > (1 if format in OWN_FAMILIES else 2)
        for for_cpu in (True,) if is_too_narrow else (True, False):  # a GPU needs 32 columns of FP8 on a rank
            parameters = load(folder, rank_info, for_cpu)
            assert_stays_packed(parameters)
            for name, slot in parameters.slots.items():
                for part, other in zip(slot.parts, expected[name].parts, strict=True):
                    torch.testing.assert_close(plain(part.target), plain(other.target), rtol=1e-6, atol=0, msg=name)


@pytest.mark.parametrize("format", covering(FORMATS))
def test_the_digest_is_the_same_in_every_topology(quantized, format):
    assert len({digest_of(quantized(format)[0], topology, 1) for topology in TOPOLOGIES}) == 1


@pytest.mark.parametrize("format", covering([name for name in FORMATS if "nvfp4" in name], quick=["ct-nvfp4"]))
def test_only_a_checkpoint_that_was_calibrated_for_them_takes_fp4_tokens(quantized, format):
    targets = (part.target for slot in load(quantized(format)[0]).slots.values() for part in slot.parts)
    assert {each.takes_fp4_tokens for each in targets if isinstance(each, Quantized)} == {"weight-only" not in format}


@pytest.mark.parametrize("is_mixed", [False, True])
def test_one_layer_of_w4a16_keeps_all_tokens_in_16_bits(is_mixed):
    fp4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    groups = {"a": {"weights": fp4, "input_activations": fp4}}
    groups["b"] = {"weights": fp4, "input_activations": None if is_mixed else fp4}
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "W4A16_NVFP4" if is_mixed else "NVFP4"}}
    schemes = read_compressed_tensors({"config_groups": groups})
    schemes += read_modelopt({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert {scheme.settings["takes_fp4_tokens"] for scheme in schemes} == {not is_mixed}


SERVED = [
    *((format, None) for format in FORMATS),
    *((format, "deepseek_v32") for format in ("ct-int4-experts", "modelopt-nvfp4", "awq", "ct-mixed")),
]


@pytest.mark.parametrize(
    ("format", "family"),
    [
        pytest.param(*case, marks=() if case[0] in ("ct-int4", "ct-fp8-channel", "mxfp4") else INTEGRATION)
        for case in SERVED
    ],
)
def test_a_cpu_serves_the_librarys_model(quantized, format, family, request):
    if (format, family) == ("awq", "deepseek_v32"):
        reason = "INT4's inputs of 16 bits miss fp32's tolerance on some processors, with 2.2e-4 against 2e-4"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=False))
    folder, twin = quantized(format, family)
    engine = InlineEngine(folder)
    engine.check_greedy(oracle_for(twin), PROMPTS, [6, 3])
    kernel = "run_experts" if format in EXPERT_FORMATS else "quantized_linear"
    assert engine.worker.kernels[kernel].implementation == "cpp"


@INTEGRATION
@pytest.mark.parametrize("format", ["ct-int4-asymmetric", "gptq-desc-act", "modelopt-nvfp4", "mxfp4"])
def test_tritons_kernels_serve_the_librarys_model(quantized, format):
    folder, twin = quantized(format)
    engine = triton_engine(folder)
    engine.check_greedy(oracle_for(twin), [random_prompt(5)], [2])
    assert engine.executor.graph_steps


@pytest.mark.parametrize(
    ("format", "family"),
    [
        ("ct-fp8-kv", "llama"),
        *(
            pytest.param(*case, marks=INTEGRATION)
            for case in (("modelopt-fp8-kv", "qwen3"), ("fp8-tensor-kv", "deepseek_v3"), ("ct-fp8-kv", "deepseek_v32"))
        ),
    ],
)
def test_an_fp8_cache_holds_keys_and_values_divided_by_their_scales(quantized, format, family):
    folder, twin = quantized(format, family)
    stored = read_tensors(folder)
    scales = {name: tensor for name, tensor in stored.items() if re.search(r"\.[kv]+_scale$", name)}
    prompts = [random_prompt(length) for length in range(3, 8)]  # within the top-k, so no rounded index key matters
    replies = greedy_replies(InlineEngine(folder, kv_cache_dtype="fp8_e4m3"), prompts, [2] * len(prompts))
    ScaledFp8CacheOracle(twin, scales).check_replies(replies)


@pytest.mark.parametrize("part", "kv")
def test_half_of_a_layers_kv_scales_is_refused(quantized, tmp_path, part):
    stored = read_tensors(folder := quantized("ct-fp8-kv", "llama")[0])
    del stored[name := f"model.layers.1.self_attn.{part}_scale"]
    with pytest.raises(StartupError, match=f"lacks the tensor {name}"):
        InlineEngine(rewrite(folder, tmp_path, stored), kv_cache_dtype="fp8_e4m3")


@pytest.mark.parametrize("format", covering(["ct-int4", "ct-nvfp4", "gptq-desc-act", "mxfp4"], quick=["ct-int4"]))
@pytest.mark.parametrize("source", ["disk", "tensors"])
def test_an_update_replaces_packed_weights(quantized, format, source):
    (old, _), (new, _) = quantized(format), quantized(format, seed=1)
    parameters, expected = load(old, for_cpu=True), load(new, for_cpu=True)
    parameters.seal()
    updater = Updater(parameters, read_config(old), Sharing())
    updater.stage_checkpoint(new, 1) if source == "disk" else updater.stage_tensors(read_tensors(new))
    updater.commit()
    expected.seal()
    assert all(map(torch.equal, parameters.tensors(), expected.tensors()))


def test_an_update_cannot_change_a_weights_format(quantized):
    folder, twin = quantized("ct-int4")
    updater = Updater(load(folder), read_config(folder), Sharing())
    with pytest.raises(StartupError, match=r"_proj\.weight cannot be loaded: it is not quantized"):
        updater.stage_checkpoint(twin, 1)


@pytest.mark.parametrize(
    "format",
    covering(["ct-int4-experts", "ct-nvfp4", "ct-mixed", "gptq-desc-act", *OWN_FAMILIES], quick=["ct-int4-experts"]),
)
def test_dummy_weights_have_the_checkpoints_formats_and_are_the_same_in_any_topology(quantized, format):
    folder, _ = quantized(format)
    whole, real = load(folder, is_dummy=True).slots, load(folder).slots

    def codes(slots):
        names = {
            name.replace("gate_up", "0.up").replace("experts.down", "experts.0.down").removesuffix(".weight"): name
            for name in slots
        }
        return {
            key: getattr(slots[name].parts[0].target, "code", None)
            for key, name in names.items()
            if re.search(r"\.(0\.up|0\.down|o|o_b)_proj", key)
        }

    assert codes(whole) == codes(real)
    for name, slot in load(folder, Topology(tp=2, ep=2).rank_infos[1], for_cpu=True, is_dummy=True).slots.items():
        for part in slot.parts[: len(whole[name].parts) == 1]:
            expected = plain(whole[name].parts[0].target)[part.rows]
            assert torch.equal(plain(part.target), expected if part.columns is None else expected[:, part.columns]), (
                name
            )
            assert expected.any() and expected.isfinite().all()


def start(folder):
    with pytest.raises(StartupError) as refusal:
        load(folder).seal()
    assert "\n" not in str(refusal.value)
    return str(refusal.value)


@pytest.mark.parametrize("format", covering(FORMATS, quick=["ct-int4-asymmetric", "ct-nvfp4", "mxfp4"]))
def test_a_missing_or_misshapen_scale_is_named(quantized, tmp_path, format):
    folder, _ = quantized(format)
    stored = read_tensors(folder)
    kinds = {
        name.rpartition(".")[2]: name
        for name in stored
        if re.search(r"(weight|proj)_(\w+_)?(scale|zero_point)|\.(scales?|qzeros)$", name)
    }
    assert kinds
    for kind, name in kinds.items():
        if kind in ("scale", "weight_scale_inv") or stored[name].any():  # a symmetric format needs no zero points
            others = {other: tensor for other, tensor in stored.items() if other != name}
            assert re.search(
                rf"lacks the tensor \S+{kind.removesuffix('_inv')}", start(rewrite(folder, tmp_path, others))
            )
            longer = stored[name].reshape(-1).repeat(3)
            assert f"{name} in {tmp_path}/model.safetensors has the shape" in start(
                rewrite(folder, tmp_path, others | {name: longer})
            )


def _compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "MXFP8"}}}, "quant_algo 'MXFP8'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 12}, "group_size 12"),
        ({"quant_method": "gptq", "bits": 8}, "bits 8"),
        ({"quant_method": "gptq", "bits": "four"}, r"\$\.bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 3}}}, "bits 3"),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, "expert_dtype 'int4'"),
        (_compressed(num_bits=8, strategy="channel"), '"type": "int", "num_bits": 8.* in group_0'),
        (_compressed(num_bits=4, group_size=32) | {"transform_config": {"config_groups": 1}}, "transform_config"),
        (_compressed(num_bits=4, group_size=32) | {"ignore": ["re:("]}, "pattern in ignore"),
    ],
)
def test_an_unknown_scheme_is_named(checkpoint, tmp_path, stated, named):
    assert re.search(
        f"quantization_config in .* has .*{named}",
        start(reconfigure(checkpoint(), tmp_path, quantization_config=stated)),
    )


def test_modelopts_own_file_is_named_too(checkpoint, tmp_path):
    (reconfigure(checkpoint(), tmp_path) / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "W8A16"}})
    )
    assert "hf_quant_config.json has the quant_algo 'W8A16'" in start(tmp_path)


@INTEGRATION
def test_groups_that_do_not_fit_are_refused(quantized, tmp_path):
    name = "model.layers.0.self_attn.k_proj.g_idx"
    for format, change, fault in [
        ("gptq", lambda groups: groups.flip(0), "does not set desc_act"),
        ("gptq-desc-act", lambda groups: groups + 1, "a group that has no scale"),
        ("gptq-desc-act", lambda groups: 1 - groups, "differs from that of a projection with the same input"),
    ]:
        stored = read_tensors(folder := quantized(format)[0])
        assert fault in start(rewrite(folder, tmp_path, stored | {name: change(stored[name])}))


@INTEGRATION
def test_a_zero_point_of_0_has_borrowed_from_its_neighbour_in_gptqs_first_version(quantized, tmp_path):
    name, (folder, _) = "model.layers.0.self_attn.k_proj", quantized("gptq-asymmetric")
    stored = read_tensors(folder)
    stored[f"{name}.qzeros"][:] = 0x76543210 - 0x11111111
    zeros = load(rewrite(folder, tmp_path, stored)).slots[f"{name}.weight"].parts[0].target.zeros
    assert zeros[:8, 0].tolist() == list(range(8))


def test_a_flag_cannot_round_to_four_bits(checkpoint):
    with pytest.raises(StartupError, match="--quantization awq needs a checkpoint in that format"):
        InlineEngine(checkpoint(), quantization="awq")
