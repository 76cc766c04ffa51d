"""A quantization format is one `QuantMethod` and one row of the table."""

from dataclasses import dataclass

import pytest
import torch

from baton.disaggregation.identity import fingerprint
from baton.layers.quantization.base import QuantMethod, choose_quant_method
from baton.layers.quantization.formats import QUANT_FORMATS, QuantFormat
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.updates import Updater
from baton.models.loader.weights import load_model
from baton.models.parameters import Parameters
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from support.draft_rig import CPU, PagedSequence
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, is_quantized, read_tensors, reconfigure, rewrite

PROMPT = random_prompt(9)


@dataclass(frozen=True)
class Int8:
    """Matrices of int8, with a scale for each row."""

    values: torch.Tensor
    scales: torch.Tensor

    @property
    def shape(self):
        return self.values.shape

    def __getitem__(self, index):
        return Int8(self.values[index], self.scales[index])

    def dequantize(self, dtype):
        return (self.values * self.scales).to(dtype)


@dataclass
class Int8Linear:
    """Dequantizes in every call."""

    weight: Int8
    bias: torch.Tensor | None

    def __call__(self, x):
        return torch.nn.functional.linear(x, self.weight.dequantize(x.dtype), self.bias)


class Int8Method(QuantMethod):
    """A format of which Baton knows nothing. It only reads checkpoints, and has no kernels for experts."""

    stored_dtype = "I8"

    def create_weight(self, spec):
        values = torch.empty(spec.shape, dtype=torch.int8, device=spec.device)
        return Int8(values, torch.empty(*spec.shape[:2], 1, dtype=torch.float32, device=spec.device))

    def view_rows(self, matrix, start, count):
        return matrix[start : start + count]

    def stored_shapes(self, shape):
        return {"": shape, "_scale": (*shape[:-1], 1)}

    def assemble(self, tensors):
        return Int8(tensors[""], tensors["_scale"])

    def load_weight(self, target, source, rows, columns, device):
        if not isinstance(source, Int8):
            raise StartupError("it is not quantized, and Baton cannot round it to int8")
        region = Int8(source.values[rows][:, columns or slice(None)], source.scales[rows])
        if isinstance(target, Int8):
            target.values.copy_(region.values)
            target.scales.copy_(region.scales)
        else:
            target.copy_(region.dequantize(target.dtype))

    def dummy_noise(self, unit, peak):
        return Int8((127 * unit).to(torch.int8), torch.tensor(peak / 127))

    def linear(self, weight, bias):
        return Int8Linear(weight, bias)


@pytest.fixture(autouse=True)
def int8_row(monkeypatch):
    row = QuantFormat(method=f"{__name__}:Int8Method", description="int8")
    monkeypatch.setitem(QUANT_FORMATS, "int8", row)


def as_int8(source, target):
    """Returns an int8 checkpoint, and its dequantized twin."""
    stored, twin = read_tensors(source), read_tensors(source)
    for name in filter(is_quantized, twin):
        scales = twin[name].abs().amax(1, keepdim=True) / 127
        stored |= {name: (twin[name] / scales).round().to(torch.int8), f"{name}_scale": scales}
        twin[name] = stored[name] * scales
    quantized = rewrite(source, target / "int8", stored, quantization_config={"quant_method": "int8"})
    return quantized, rewrite(source, target / "twin", twin)


class LoadedModel:
    """A model whose weights stay quantized, as they do on a GPU."""

    def __init__(self, folder, is_dummy=False):
        self.config, kernels, hasher = read_config(folder), load_kernels("torch"), Hasher(Sharing())
        quant = choose_quant_method(self.config.quant_config, kernels=kernels, is_dummy=is_dummy)
        stored = {} if is_dummy else read_checkpoint(folder, self.config)
        self.parameters = Parameters(CPU, torch.float32, stored, quant)
        context = BuildContext(self.config, self.parameters, kernels, context_length=64)
        self.model, self.terms = load_model(context, None if is_dummy else folder, hasher), hasher.finish()
        self.updater = Updater(self.parameters, self.config, Sharing())

    def dtypes(self):
        return {tensor.dtype for tensor in self.parameters.tensors()}

    @torch.inference_mode()
    def logits(self):
        return self.model.logits(self.model.forward(PagedSequence(self.config).batch(PROMPT)))[-1:]

    def assert_equals(self, folder):
        torch.testing.assert_close(self.logits(), oracle_for(folder).logits(PROMPT, [0]), atol=2e-4, rtol=0)


def test_a_new_format_is_served(checkpoint, tmp_path):
    """A CPU dequantizes this format as it loads, so only `LoadedModel` reaches its linear layer."""
    quantized, twin = as_int8(checkpoint(), tmp_path)
    InlineEngine(quantized).check_greedy(oracle_for(twin), [PROMPT], [3])


@pytest.mark.parametrize("source", ["disk", "tensors"])
def test_a_new_format_is_held_hashed_and_updated(checkpoint, tmp_path, source):
    (old, old_twin), (new, new_twin) = (as_int8(checkpoint(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    loaded = LoadedModel(old)
    assert torch.int8 in loaded.dtypes()
    loaded.assert_equals(old_twin)
    updater = loaded.updater
    terms = updater.stage_checkpoint(new, 1) if source == "disk" else updater.stage_tensors(read_tensors(new))
    updater.commit()
    loaded.assert_equals(new_twin)
    assert terms == LoadedModel(new).terms != loaded.terms


def test_experts_are_dequantized_if_their_format_has_no_kernels_for_them(checkpoint, tmp_path):
    quantized, twin = as_int8(checkpoint("qwen3_moe"), tmp_path)
    loaded = LoadedModel(quantized)
    held = [name for name, slot in loaded.parameters.slots.items() if isinstance(slot.parts[0].target, Int8)]
    assert held and not any(".experts." in name for name in held)
    loaded.assert_equals(twin)


def test_a_new_format_refuses_an_update_with_plain_weights(checkpoint, tmp_path):
    quantized, twin = as_int8(checkpoint(), tmp_path)
    with pytest.raises(StartupError, match=r"_proj\.weight cannot be loaded: it is not quantized"):
        LoadedModel(quantized).updater.stage_tensors(read_tensors(twin))


def test_a_new_format_has_dummy_weights(checkpoint, tmp_path):
    loaded = LoadedModel(as_int8(checkpoint(), tmp_path)[0], is_dummy=True)
    assert torch.int8 in loaded.dtypes()
    assert loaded.logits().isfinite().all()


def test_the_fingerprint_tells_formats_and_their_settings_apart(checkpoint, tmp_path):
    fp8 = [as_fp8(checkpoint(), tmp_path / str(size), block=(size, size))[0] for size in (32, 64)]
    folders = checkpoint(), as_int8(checkpoint(), tmp_path)[0], *fp8
    assert len({str(fingerprint(read_config(folder), {})) for folder in folders}) == len(folders)


def test_fp8_tensors_that_no_config_announces_have_the_default_blocks(checkpoint, tmp_path):
    quantized, twin = as_fp8(checkpoint(seed=1), tmp_path, block=(128, 128))
    InlineEngine(reconfigure(quantized, tmp_path / "silent", ["quantization_config"])).check_greedy(
        oracle_for(twin), [PROMPT], [3]
    )
    plain = LoadedModel(checkpoint())
    plain.updater.stage_tensors(read_tensors(quantized))
    plain.updater.commit()
    plain.assert_equals(twin)
