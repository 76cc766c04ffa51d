"""The oracle for weight formats: its twins are the source rounded once, and what transformers loads from the files."""

import pytest
import torch
import transformers

from support.checkpoints import build_checkpoint
from support.quantized import FORMATS, quantize
from support.stages import in_integration
from support.variants import read_tensors

QUICK = ("ct-int4", "fp8-tensor-static")
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_experts=2)


@pytest.fixture
def source(format, experts, tmp_path):
    return build_checkpoint(tmp_path / "source", "mistral", **GPT_OSS) if format == "mxfp4" else experts


@pytest.mark.parametrize("format", [*QUICK, *in_integration(*(name for name in FORMATS if name not in QUICK))])
def test_a_twin_differs_from_its_source_by_the_rounding_of_the_packed_weights(source, format, tmp_path):
    stored, twin = map(read_tensors, quantize(source, tmp_path, format))
    original = read_tensors(source)
    assert {name: tensor.shape for name, tensor in twin.items()} == {
        name: tensor.shape for name, tensor in original.items()
    }
    plain = {name for name in original if name in stored and stored[name].dtype == torch.float32}
    assert any(".experts." in name for name in set(original) - plain)
    for name, tensor in original.items():
        if name in plain:
            assert stored[name].equal(tensor) and twin[name].equal(tensor), name
        else:
            in_fp8 = name in stored and stored[name].dtype == torch.float8_e4m3fn
            least, most = (0.02, 0.03) if in_fp8 else (0.06, 0.13)
            assert least < (twin[name] - tensor).norm() / tensor.norm() < most, name


@pytest.mark.stage("integration")
@pytest.mark.parametrize("format", ["ct-int4", "ct-int4-asymmetric", "ct-fp8-block", "ct-mxfp4"])
def test_transformers_reads_a_checkpoint_of_compressed_tensors_as_its_twin(format, tmp_path):
    folder, twin = quantize(build_checkpoint(tmp_path / "source"), tmp_path, format)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).state_dict()
    for name, tensor in read_tensors(twin).items():
        assert loaded[name].float().equal(tensor), name
